"""The `predict` verb."""

import collections
import contextlib
import logging
import sys
from collections.abc import Sequence

from ocl_jax._files import path_of
from ocl_jax._text import printable
from ocl_jax.cli import layout
from ocl_jax.cli.parser import Parser
from ocl_jax.errors import UserError, reporting_os_errors
from ocl_jax.learner import Learner
from ocl_jax.learner.writing import csv_files, destinations, predictions_file

_DESCRIPTION = """\
Writes a CSV row for each image: its path, the likeliest class, a score from 0 to 1, whether it is
unknown, the error if it cannot be read, its novelty from 0 to 1, and the next classes.
"""
_log = logging.getLogger(__name__)


def main(arguments: Sequence[str]) -> None:
    """Writes the predictions, and says how many images were unknown or unreadable."""
    parser = Parser("predict", _DESCRIPTION)
    parser.add_argument("model", metavar="MODEL", help="the model's folder")
    parser.add_argument("images", nargs="+", metavar="DIR_OR_FILE")
    parser.add_argument("--out", metavar="FILE", help="the CSV file (the standard output)")
    parser.add_argument("--top", type=int, default=3, metavar="K", help="classes an image (3)")
    layout.add_flags(parser, ("ignore",))
    given = parser.parse_intermixed_args(arguments)
    predictions = Learner(given.model).predict(
        given.images, top=given.top, **layout.given_flags(given)
    )
    counts: collections.Counter[str] = collections.Counter()
    with reporting_os_errors(given.out or "the standard output"), contextlib.ExitStack() as stack:
        if given.out:
            out = path_of(given.out)
            destinations.require_outside(out, path_of(given.model))
            write = stack.enter_context(predictions_file.writing(out, given.top))
        else:
            write = csv_files.writer(sys.stdout, predictions_file.columns(given.top))
        for p in predictions:
            counts.update(["all", "error" if p.error else f"unknown={p.unknown}"])
            if p.error:
                _log.warning("Cannot read %s", printable(f"{p.path}: {p.error}"))
            write(predictions_file.row(p, given.top))
    totals = counts["all"], counts["unknown=True"], counts["error"]
    _log.info("Images: %d; unknown: %d; unreadable: %d.", *totals)
    if counts["error"] == counts["all"]:
        raise UserError("none of the images can be read")
