"""The `export` verb."""

from collections.abc import Sequence

from ocl_jax._text import printable
from ocl_jax.cli.parser import Parser
from ocl_jax.learner import Learner

_DESCRIPTION = """\
Writes a folder that gives the model's predictions with only pillow, and jax and flatbuffers or else
onnxruntime. It holds no image. Without --onnx it needs this JAX, or one of the next six months.
"""


def main(arguments: Sequence[str]) -> None:
    """Exports the model folder that the arguments name."""
    parser = Parser("export", _DESCRIPTION)
    parser.add_argument("model", metavar="MODEL", help="the model's folder")
    parser.add_argument("--out", default="deploy", metavar="DIR", help="(deploy)")
    parser.add_argument(
        "--onnx", action="store_true", help="for ONNX Runtime; needs the extra onnx"
    )
    parser.add_argument("--top", type=int, default=3, metavar="K", help="classes an image (3)")
    given = parser.parse_args(arguments)
    Learner(given.model).export(given.out, onnx=given.onnx, top=given.top)
    print(printable(f"Saved in {given.out}; its serve.py shows how to use it."))
