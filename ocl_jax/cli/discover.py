"""The `discover` verb."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from ocl_jax._text import printable
from ocl_jax.cli.parser import Parser
from ocl_jax.learner import Learner
from ocl_jax.learner.reviews import PAGE_FILE
from ocl_jax.reporting.tables import aligned

_COLUMNS = ("Group", "Images", "Coherence", "Novelty", "Nearest class")
_DESCRIPTION = """\
Finds groups of images that are like no known class, single images that are worth a label, and
stored labels that may be wrong. It writes a page to review them on, and does not change the model.
"""


def main(arguments: Sequence[str]) -> None:
    """Writes the review of a pile of images, and lists its groups."""
    parser = Parser("discover", _DESCRIPTION)
    parser.add_argument("model", metavar="MODEL", help="the model's folder")
    parser.add_argument("images", nargs="+", metavar="DIR_OR_FILE")
    parser.add_argument("--out", default="review", metavar="DIR", help="where to write (review)")
    parser.add_argument(
        "--fineness", type=float, default=1.0, metavar="X", help="above 1 for smaller groups (1)"
    )
    given = parser.parse_intermixed_args(arguments)
    found = Learner(given.model).discover(given.images, given.out, fineness=given.fineness)
    print(f"Images: {found.images:,}; unreadable: {len(found.skipped):,}.")
    rows = [
        [number, len(g.paths), f"{g.coherence:.2f}", f"{g.novelty:.2f}", g.nearest_class]
        for number, g in enumerate(found.groups, 1)
    ]
    if rows:
        print("", *aligned([_COLUMNS, *rows], left=(4,)), "", sep="\n")
    elif found.many_flagged:
        print("Many are flagged as unknown, but they form no group; a lower --fineness may help.")
    else:
        print("Nothing new: no group of them stands apart from the known classes.")
    others = {
        "Flagged as unknown, in no group": found.flagged,
        "Single images worth a label": found.worth_labeling,
        "Stored labels that may be wrong": found.suspects,
    }
    for name, images in others.items():
        if images:
            print(f"{name}: {len(images):,}.")
    if rows or any(others.values()):
        page = printable(str(Path(given.out, PAGE_FILE)))
        print(f"Open {page} in a browser, save its table, move that download beside it, and run:")
        print(
            printable("  " + shlex.join(["ocl-jax", "update", given.model, "--labeled", given.out]))
        )
