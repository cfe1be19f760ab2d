"""Reads the tables that the review page saves, whose every row a person has decided."""

import contextlib
import csv
import dataclasses
import datetime
import os
import re
import urllib.parse
from pathlib import Path

from ocl_jax._text import as_written, printable
from ocl_jax.data.naming import class_name
from ocl_jax.errors import UserError, describe

PAGE_FILE = "index.html"
TABLE_FILES = "labels*.csv"
COLUMNS = ("path", "label", "id", "saved")

_PAGE_TITLE = b"<title>Review of new classes</title>"


@dataclasses.dataclass(frozen=True)
class Decision:
    """One row of a review's table.

    Attributes:
        path: The image's file.
        label: Its class, or nothing to take its label back.
        key: The digest of the file that was reviewed. Empty in a row that was added by hand.
        saved: When the table was saved, in seconds since 1970; 0 in such a row.
    """

    path: str
    label: str
    key: bytes
    saved: float


def is_review(folder: Path) -> bool:
    """Returns whether `discover` wrote this folder."""
    with contextlib.suppress(OSError), (folder / PAGE_FILE).open("rb") as page:
        return _PAGE_TITLE in page.read(1000)
    return False


def tables_in(review: Path) -> list[Path]:
    """Returns the saved tables in a review's folder. If there are several, each needs its time."""
    tables = sorted(review.glob(TABLE_FILES))
    if not tables:
        raise UserError(
            f"{review} holds no table yet; open {review / PAGE_FILE}, save its table, and move "
            "that download here"
        )
    if len(tables) > 1 and not all(map(is_table, tables)):
        names = printable(" and ".join(table.name for table in tables))
        raise UserError(f"{review} has labels in {names}; give --labeled the files that you mean")
    return tables


def is_table(path: Path) -> bool:
    """Returns whether a file begins with the header that the page writes."""
    if not path.is_file():
        return False
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        return re.findall(r"\w+", file.readline(100)) == list(COLUMNS)


def read(table: Path) -> list[Decision]:
    """Returns the rows of a file that `is_table`, which a spreadsheet may have saved again."""
    with table.open(encoding="utf-8-sig", newline="") as file:
        try:
            rows = csv.reader(file, delimiter=re.findall(r'[^\w"]', file.readline())[0])
            return [_decision(table, cells) for cells in rows if any(cells)]
        except (csv.Error, ValueError, IndexError) as error:
            raise UserError(
                f"{table} is no longer as the review page saved it ({describe(error)}); save it "
                'again from the page, or from your spreadsheet as "CSV UTF-8"'
            ) from error


def as_cell(path: str) -> str:
    r"""Returns a file's full path, as a URL if the path would not survive in a table.

    >>> as_cell("/a/héron.png"), as_cell(os.fsdecode(b"/a/h\xe9ron.png"))
    ('/a/héron.png', 'file:///a/h%E9ron.png')
    """
    full = os.path.abspath(path)  # noqa: PTH100
    return full if full.isprintable() else Path(full).as_uri()


def _decision(table: Path, cells: list[str]) -> Decision:
    path, label, key, saved = [*map(as_written, cells), "", "", ""][: len(COLUMNS)]
    if path.startswith("file://"):
        path = os.fsdecode(urllib.parse.unquote_to_bytes(path.removeprefix("file://")))
    time = datetime.datetime.fromisoformat(saved).timestamp() if saved else 0
    return Decision(str(table.parent / path), class_name(label), bytes.fromhex(key), time)
