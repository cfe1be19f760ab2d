"""Turns a CSV file, a list, a workbook or a file of records into lines of cells."""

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
from typing import Any

from ocl_jax._text import as_written
from ocl_jax.data.files import File, encoding_of
from ocl_jax.data.images import is_image_name
from ocl_jax.data.manifest import workbooks
from ocl_jax.data.source import reading
from ocl_jax.errors import UserError

_WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods")
_SUFFIXES = (".csv", ".tsv", ".txt", ".lst", ".json", ".jsonl", "metadata.parquet", *_WORKBOOKS)
_DELIMITERS = ",;\t|"
_END = "\uffff"  # Not a character, so no text ends with it.
_TITLE_ROWS = 20
_MOST_KEYS = 2000
_LARGEST_BYTES = 256 * 2**20

# A line's number in its file, and its cells without the space around them.
Line = tuple[int, list[str]]


@dataclasses.dataclass(frozen=True)
class Grid:
    """One way to read a file as lines: a sheet of a workbook, or text cut at one delimiter.

    Attributes:
        name: What messages call the file.
        lines: Yields the lines that are not blank, anew at each call.
        sheet: The name of the sheet, if it is one.
        encoding: The encoding that was taken for the text.
        is_loose: Whether this reads a plain list, whose lines are whole or cut at their spaces.
        is_opaque: Whether the lines are just the strings of a JSON file whose scheme is unknown.
    """

    name: str
    lines: Callable[[], Iterator[Line]]
    sheet: str = ""
    encoding: str = "utf-8"
    is_loose: bool = False
    is_opaque: bool = False

    @functools.cached_property
    def top(self) -> list[Line]:
        """The first lines, among which a header would be."""
        found: list[Line] = []
        with contextlib.suppress(csv.Error):  # As with the wrong delimiter after a quote.
            for line in itertools.islice(self.lines(), _TITLE_ROWS):
                found.append(line)
        return found

    def below(self, start: int, header: Sequence[str]) -> Iterator[Line]:
        """Yields the lines after the one with this number, each as wide as the header."""
        keys = keys_of(header)
        try:
            for number, cells in itertools.dropwhile(lambda line: line[0] <= start, self.lines()):
                if any(cells[len(header) :]):
                    raise UserError(
                        f"line {number} of {self.name} has more cells than the header; put quotes "
                        "around text that contains the delimiter"
                    )
                cells = cells[: len(header)] + [""] * (len(header) - len(cells))
                if keys_of(cells) != keys:  # The header recurs where files were joined.
                    yield number, [as_written(cell) for cell in cells]
        except csv.Error as error:
            raise UserError(
                f"{self.name} is not valid CSV: {error}; is a quote left open?"
            ) from error


def is_table_name(name: str) -> bool:
    """Returns whether a file's name ends as that of a table, a list or a JSON file does."""
    return name.lower().endswith(_SUFFIXES)


def keys_of(header: Iterable[str]) -> list[str]:
    """Returns a header's names without the differences that do not matter.

    >>> keys_of(["File Name", "image_id"])
    ['filename', 'imageid']
    """
    return [re.sub(r"[\s_\-\ufeff]+", "", cell).casefold() for cell in header]


def grids(file: File) -> list[Grid]:
    """Returns the ways to read a table; none if it is neither text nor named as another format."""
    with reading(file.name), file.open() as stream:
        if stream.seek(0, os.SEEK_END) > _LARGEST_BYTES:
            raise UserError(f"{file.name} is larger than {_LARGEST_BYTES >> 20} MB; split it")
    content, name = file.read(), file.name.lower()
    with reading(file.name):
        if name.endswith(_WORKBOOKS):
            sheets = workbooks.sheets(content, is_ods=name.endswith(".ods"))
            return [_grid(file.name, rows, 1, sheet=title) for title, rows in sheets]
        if name.endswith(".parquet"):
            import pyarrow.parquet as pq

            table = pq.ParquetFile(io.BytesIO(content)).read(use_threads=False)
            return [_records(file.name, table.to_pylist())]
        encoding = encoding_of(content)
        text = content.decode(encoding, "surrogateescape").lstrip("\ufeff").rstrip("\x1a")
        if "\0" in text:
            return []
        if name.endswith((".json", ".jsonl")):
            return [dataclasses.replace(grid, encoding=encoding) for grid in _json(file.name, text)]
    cuts = [functools.partial(_delimited, text, delimiter) for delimiter in _DELIMITERS]
    loose = [functools.partial(_listed, text, split) for split in (_whole, _at_spaces)]
    return [Grid(file.name, cut, "", encoding, cut in loose) for cut in (*cuts, *loose)]


def _delimited(text: str, delimiter: str) -> Iterator[Line]:
    # The reader's strict mode would notice an open quote, but also refuse a space after a quote.
    lines = itertools.chain(io.StringIO(text, newline=""), [_END])
    reader, start = csv.reader(lines, delimiter=delimiter, skipinitialspace=True), 1
    for cells in reader:
        if cells and cells[-1].endswith(_END):
            if cells != [_END]:
                raise csv.Error(f"line {start} never ends")
        elif any(cell.strip() for cell in cells):
            yield reader.line_num, [cell.strip() for cell in cells]
        start = reader.line_num + 1


def _listed(text: str, split: Callable[[str], list[str]]) -> Iterator[Line]:
    lines = enumerate(map(str.strip, io.StringIO(text, newline="")), 1)
    return ((number, split(line)) for number, line in lines if line)


def _whole(line: str) -> list[str]:
    return [line.strip('"')]


def _at_spaces(line: str) -> list[str]:
    """Cuts a line into words, but keeps together a path that begins it and does not end it.

    >>> _at_spaces("grey heron/1.jpg 7"), _at_spaces("7 heron/1.jpg")
    (['grey heron/1.jpg', '7'], ['7', 'heron/1.jpg'])
    """
    words = line.split()
    end = next((i for i, word in enumerate(words[:-1], 1) if is_image_name(word)), 1)
    return [" ".join(words[:end]), *words[end:]] if not words[0].isdecimal() else words


def _json(name: str, text: str) -> Iterator[Grid]:
    """Yields any table of records, of names or of each image's label, and then all the strings."""
    values: Any = None
    if name.lower().endswith(".jsonl") and not text.lstrip().startswith("["):
        values = []
        for number, line in _listed(text, lambda line: [line]):
            with reading(f"line {number} of {name}"):
                values.append(json.loads(line[0]))
    else:
        with contextlib.suppress(ValueError, RecursionError):
            values = json.loads(text)
    if isinstance(values, list) and all(isinstance(value, dict) for value in values):
        yield _records(name, values)
    elif isinstance(values, list) and all(isinstance(value, str) for value in values):
        yield _grid(name, ([value] for value in values), 1, is_loose=True)
    elif isinstance(values, dict) and all(
        is_image_name(key) and not isinstance(value, dict) for key, value in values.items()
    ):
        yield _grid(name, values.items(), 1)
    strings = dict.fromkeys(re.findall(r'"((?:[^"\\]|\\.)*+)"', text))
    yield _grid(name, ([re.sub(r"\\[\\/]", "/", s)] for s in strings), 1, is_opaque=True)


def _records(name: str, records: list[dict[str, Any]]) -> Grid:
    """Lays records out under a header. A record's line is its number, from 1."""
    header = list(dict.fromkeys(key for record in records for key in record))
    if len(header) > _MOST_KEYS:
        raise UserError(f"{name} has more than {_MOST_KEYS:,} keys; is it a table of labels?")
    return _grid(name, [header, *([one.get(key) for key in header] for one in records)], 0)


def _grid(name: str, values: Iterable[Iterable[Any]], first_line: int, **facts: Any) -> Grid:
    numbered = enumerate(([_as_text(value) for value in row] for row in values), first_line)
    return Grid(name, [(n, cells) for n, cells in numbered if any(cells)].__iter__, **facts)


def _as_text(value: Any) -> str:
    """Returns a typed cell as a spreadsheet would write it into a CSV file."""
    if value is None or value != value:
        return ""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if isinstance(value, list) and len(value) == 1 and not isinstance(value[0], dict):
        return _as_text(value[0])
    return json.dumps(value, default=str) if isinstance(value, dict | list) else str(value).strip()
