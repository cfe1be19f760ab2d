"""Writes CSV files so that a spreadsheet computes nothing in them."""

import contextlib
import csv
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from ocl_jax._files import written_whole
from ocl_jax._text import as_text_cell, is_formula
from ocl_jax.data.naming import is_undecodable

# File names that are not UTF-8 survive the round trip.
_ERRORS = "surrogateescape"


@contextlib.contextmanager
def writing(
    path: Path, header: Sequence[str], *, for_spreadsheet: bool = False
) -> Iterator[Callable[[Sequence[Any]], Any]]:
    """Yields a function that writes a row. The file appears only when it is complete."""
    encoding = "utf-8-sig" if for_spreadsheet else "utf-8"  # Excel needs the mark.
    with written_whole(path, "w", encoding=encoding, errors=_ERRORS, newline="") as file:
        yield writer(file, header)


def writer(file: IO[str], header: Sequence[str]) -> Callable[[Sequence[Any]], Any]:
    """Writes the header, and returns a function that writes a row."""
    csv.writer(file).writerow(header)
    # Quoted, so that a semicolon in a name starts no cell where that is the delimiter.
    rows = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
    return lambda cells: rows.writerow(map(as_text_cell, cells))


def as_text_path(path: str) -> str:
    """The same path, spelled so that it is no formula, and as a URL if it is not UTF-8.

    >>> as_text_path("=1+1.png"), as_text_path("a/=1.png")
    ('./=1+1.png', 'a/=1.png')
    """
    if is_undecodable(path):
        return Path(path).absolute().as_uri()
    return f"./{path}" if is_formula(path) else path
