"""The `evaluate` verb, for a model folder."""

from collections.abc import Sequence
from pathlib import Path

from ocl_jax._text import printable
from ocl_jax.cli import layout
from ocl_jax.cli.parser import Parser
from ocl_jax.learner import Learner
from ocl_jax.learner.writing.evaluation_files import PLOT

_DESCRIPTION = """\
Scores a model on labeled images that it has not learned from: a folder for each class, or a table.
Of a folder with parts it takes the test part. A class that the model lacks counts as unknown.
"""


def main(arguments: Sequence[str]) -> None:
    """Scores a model folder on test images, prints the figures, and writes any table and plot."""
    parser = Parser("evaluate", _DESCRIPTION)
    parser.add_argument("model", metavar="MODEL", help="the model's folder")
    parser.add_argument("labeled", nargs="+", metavar="DIR_OR_CSV")
    parser.add_argument("--top", type=int, default=3, metavar="K", help="for top-K accuracy (3)")
    parser.add_argument("--out", default="evaluation", metavar="DIR", help="(evaluation)")
    layout.add_flags(parser)
    given = parser.parse_intermixed_args(arguments)
    print(
        Learner(given.model).evaluate(
            given.labeled, given.out, top=given.top, **layout.given_flags(given)
        )
    )
    print(printable(f"The confusion plot is {Path(given.out, PLOT)}."))
