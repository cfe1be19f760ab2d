"""The `export` verb."""

from collections.abc import Sequence

from ocl_jax._text import printable
from ocl_jax.cli.parser import Parser
from ocl_jax.learner import Learner

_DESCRIPTION = """\
Writes a folder that gives the model's predictions with only jax, flatbuffers and pillow. It holds
no image. It needs this version of JAX, or one of the next six months.
"""


def main(arguments: Sequence[str]) -> None:
    """Exports the model."""
    parser = Parser("export", _DESCRIPTION)
    parser.add_argument("model", metavar="MODEL", help="the model's folder")
    parser.add_argument("--out", default="deploy", metavar="DIR", help="(deploy)")
    given = parser.parse_args(arguments)
    Learner(given.model).export(given.out)
    print(printable(f"Saved in {given.out}; its serve.py shows how to use it."))
