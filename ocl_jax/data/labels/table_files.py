"""Turns a CSV file, a workbook or a file of records into rows of text."""

import contextlib
import csv
import dataclasses
import functools
import io
import itertools
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from ocl_jax._text import as_written
from ocl_jax.data import text
from ocl_jax.data.files import File
from ocl_jax.data.source import reading
from ocl_jax.errors import UserError

_WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods")
_DELIMITERS = ",;\t|"
_END = "\uffff"  # Not a character, so no text ends with it.
_TITLE_ROWS = 20
_MOST_KEYS = 2000
_LARGEST_BYTES = 256 * 2**20
_QUOTED_BYTES = re.compile('"([^"\n\udc80-\udcff]*+[\udc80-\udcff][^"\n]*+)"')

# A row's line in its file, and its cells without the space around them.
Row = tuple[int, list[str]]


class TableError(UserError):
    """A table cannot be understood, or allows several readings."""


@dataclasses.dataclass(frozen=True)
class Grid:
    """One way to read a file as rows: a sheet of a workbook, or text cut at one delimiter.

    Attributes:
        name: What messages call the file.
        rows: Yields the rows that are not blank, anew at each call.
        sheet: The name of the sheet, if it is one.
        encoding: The encoding that was taken for the text.
    """

    name: str
    rows: Callable[[], Iterator[Row]]
    sheet: str = ""
    encoding: str = text.UTF8

    def top(self) -> list[Row]:
        """Returns the first rows, among which a header would be."""
        found: list[Row] = []
        with contextlib.suppress(csv.Error):  # As with the wrong delimiter after a quote.
            for row in itertools.islice(self.rows(), _TITLE_ROWS):
                found.append(row)
        return found

    def below(self, line: int, header: Sequence[str]) -> Iterator[Row]:
        """Yields the rows after a line, each as wide as the header."""
        keys = keys_of(header)
        try:
            for number, cells in itertools.dropwhile(lambda row: row[0] <= line, self.rows()):
                if any(cells[len(header) :]):
                    raise TableError(
                        f"line {number} of {self.name} has more cells than the header; put quotes "
                        "around text that contains the delimiter"
                    )
                cells = cells[: len(header)] + [""] * (len(header) - len(cells))
                if keys_of(cells) != keys:  # The header recurs where files were joined.
                    yield number, [as_written(cell) for cell in cells]
        except csv.Error as error:
            raise TableError(
                f"{self.name} is not valid CSV: {error}; is a quote left open?"
            ) from error


def is_table_name(name: str) -> bool:
    """Returns whether a file's name ends as that of a CSV file or a workbook does."""
    return name.lower().endswith((".csv", ".tsv", ".jsonl", *_WORKBOOKS))


def keys_of(header: Iterable[str]) -> list[str]:
    """Returns a header's names without the differences that do not matter.

    >>> keys_of(["File Name", "image_id"])
    ['filename', 'imageid']
    """
    return [re.sub(r"[\s_\-\ufeff]+", "", cell).casefold() for cell in header]


def place_of(keys: list[str], names: Iterable[str], table: str) -> int | None:
    """Returns the column of the first of these names that a header has."""
    name = next((name for name in names if name in keys), None)
    if name and keys.count(name) > 1:
        raise TableError(f"{table} has two columns called {name}; keep one")
    return keys.index(name) if name else None


def grids(file: File) -> list[Grid]:
    """Returns the ways to read a table. Whatever is not named as another format is text."""
    with reading(file.name), file.open() as stream:
        if stream.seek(0, os.SEEK_END) > _LARGEST_BYTES:
            raise TableError(f"{file.name} is larger than {_LARGEST_BYTES >> 20} MB; split it")
    content, name = file.read(), file.name.lower()
    if name.endswith(_WORKBOOKS):
        return _sheets(file.name, content)
    if name.endswith(".parquet"):
        import pyarrow.parquet as pq

        with reading(file.name):
            table = pq.ParquetFile(io.BytesIO(content)).read(use_threads=False)
            return [_records(file.name, table.to_pylist())]
    encoding = text.UTF8 if _names_raw_files(file, content) else text.encoding_of(content)
    with reading(file.name):
        decoded = content.decode(encoding, "surrogateescape").lstrip("\ufeff").rstrip("\x1a")
    if "\0" in decoded:
        raise TableError(f"{file.name} is neither text nor named as a workbook; save it as CSV")
    if name.endswith((".json", ".jsonl")):
        grid = _records(file.name, _json_values(file.name, decoded))
        return [dataclasses.replace(grid, encoding=encoding)]
    return [
        Grid(file.name, functools.partial(_delimited, decoded, delimiter), encoding=encoding)
        for delimiter in _DELIMITERS
    ]


def header_with(
    found: Iterable[Grid], *wanted: Sequence[str]
) -> tuple[Grid, int, list[str]] | None:
    """Returns the first reading, line and header that has one of the keys of each wanted column."""
    for grid in found:
        for line, header in grid.top():
            if all(set(keys) & set(keys_of(header)) for keys in wanted):
                return grid, line, header
    return None


def columns(
    found: Iterable[Grid], **wanted: Sequence[str]
) -> list[tuple[int, dict[str, str]]] | None:
    """Returns the line and the wanted cells of each row, or None if no header has them all.

    Args:
        found: The ways to read the table.
        **wanted: Each column's possible keys, the preferred one first.
    """
    start = header_with(found, *wanted.values())
    if start is None:
        return None
    grid, line, header = start
    at = {name: place_of(keys_of(header), keys, grid.name) or 0 for name, keys in wanted.items()}
    return [(n, {name: cells[at[name]] for name in at}) for n, cells in grid.below(line, header)]


def _names_raw_files(file: File, content: bytes) -> bool:
    """Whether this is a UTF-8 table of ours, with a file's name that is not UTF-8 copied in."""
    folder = Path(file.location).parent if isinstance(file.location, str) else Path()
    paths = _QUOTED_BYTES.findall(content.decode(text.UTF8, "surrogateescape"))
    return any(os.path.lexists(path) or os.path.lexists(folder / path) for path in paths)


def _delimited(content: str, delimiter: str) -> Iterator[Row]:
    # The reader's strict mode would notice an open quote, but also refuse a space after a quote.
    lines = itertools.chain(io.StringIO(content, newline=""), [_END])
    reader, start = csv.reader(lines, delimiter=delimiter, skipinitialspace=True), 1
    for cells in reader:
        if cells and cells[-1].endswith(_END):
            if cells != [_END]:
                raise csv.Error(f"line {start} never ends")
        elif any(cell.strip() for cell in cells):
            yield reader.line_num, [cell.strip() for cell in cells]
        start = reader.line_num + 1


def _sheets(name: str, content: bytes) -> list[Grid]:
    import python_calamine as calamine

    with reading(name), calamine.load_workbook(io.BytesIO(content)) as book:
        return [
            _grid(name, book.get_sheet_by_name(sheet.name).to_python(False), 1, sheet.name)
            for sheet in book.sheets_metadata
            if sheet.typ == calamine.SheetTypeEnum.WorkSheet
            and sheet.visible == calamine.SheetVisibleEnum.Visible
        ]


def _json_values(name: str, content: str) -> list[Any]:
    """Reads a JSON list, or a value on each line."""
    if content.lstrip().startswith("["):
        with reading(name):
            return json.loads(content)
    values = []
    for number, line in enumerate(content.split("\n"), 1):
        with reading(f"line {number} of {name}"):
            values += [json.loads(line)] if line.strip() else []
    return values


def _records(name: str, records: list[Any]) -> Grid:
    """Lays records out under a header. A record's line is its number, from 1."""
    if not all(isinstance(record, dict) for record in records):
        raise TableError(f"{name} must hold one JSON object for each image")
    header = list(dict.fromkeys(key for record in records for key in record))
    if len(header) > _MOST_KEYS:
        raise TableError(f"{name} has more than {_MOST_KEYS:,} keys; is it a table of labels?")
    with reading(name):
        return _grid(name, [header, *([one.get(key) for key in header] for one in records)], 0)


def _grid(name: str, values: Iterable[Iterable[Any]], first_line: int, sheet: str = "") -> Grid:
    numbered = enumerate(([_as_text(value) for value in row] for row in values), first_line)
    rows = [(line, cells) for line, cells in numbered if any(cells)]
    return Grid(name, functools.partial(iter, rows), sheet)


def _as_text(value: Any) -> str:
    """Returns a typed cell as a spreadsheet would write it into a CSV file."""
    if value is None or value != value or value == []:
        return ""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if isinstance(value, list):  # Label Studio spells several choices so.
        return (
            _as_text(value[0]) if len(value) == 1 else json.dumps({"choices": value}, default=str)
        )
    return json.dumps(value, default=str) if isinstance(value, dict) else str(value).strip()
