"""The `discover` verb."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from ocl_jax._text import printable
from ocl_jax.cli.parser import Parser
from ocl_jax.learner import Learner
from ocl_jax.learner.inputs.labels import TABLE_FILE
from ocl_jax.reporting.tables import aligned

_COLUMNS = ("Group", "Images", "Coherence", "Novelty", "Nearest class")
_DESCRIPTION = """\
Finds groups of images that are like no known class, and writes a contact sheet for each and a table
to name them in. It does not change the model.
"""


def main(arguments: Sequence[str]) -> None:
    """Writes the review, and lists its groups."""
    parser = Parser("discover", _DESCRIPTION)
    parser.add_argument("model", metavar="MODEL", help="the model's folder")
    parser.add_argument("images", nargs="+", metavar="DIR_OR_FILE")
    parser.add_argument("--out", default="review", metavar="DIR", help="where to write (review)")
    given = parser.parse_intermixed_args(arguments)
    found = Learner(given.model).discover(given.images, given.out)
    print(f"Images: {found.images:,}; unreadable: {len(found.skipped):,}.")
    if not found.groups:
        print("Nothing new: no group of them stands apart from the known classes.")
        return
    rows = [
        [number, len(g.paths), f"{g.coherence:.2f}", f"{g.novelty:.2f}", g.nearest_class]
        for number, g in enumerate(found.groups, 1)
    ]
    print("", *aligned([_COLUMNS, *rows], left=(4,)), sep="\n")
    table = str(Path(given.out, TABLE_FILE))
    print(f"\nLook at the sheets, name the groups that you want in {printable(table)}, and run:")
    print(printable("  " + shlex.join(["ocl-jax", "update", given.model, "--labeled", table])))
