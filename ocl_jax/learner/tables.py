"""CSV files: read as a spreadsheet saves them, and written so that it computes nothing."""

import contextlib
import csv
import io
import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

from ocl_jax._files import written_whole
from ocl_jax._text import inert, is_formula
from ocl_jax.errors import UserError

_DELIMITERS = ",;\t|"
_END = "\uffff"  # Not a character, so no text ends with it.
_TITLE_ROWS = 20
_LARGEST_BYTES = 256 * 2**20
# File names that are not UTF-8 survive the round trip.
_ERRORS = "surrogateescape"

Row = tuple[int, dict[str, str]]


def read(path: Path, *layouts: Mapping[str, Sequence[str]]) -> list[Row]:
    """The line number and the cells of each row below the header, as text, without blank rows.

    Args:
        path: The file.
        *layouts: Each maps the columns that it needs to their headers, the preferred one first.
            The first layout that the header has is read.
    """
    if path.stat().st_size > _LARGEST_BYTES:
        raise UserError(f"{path} is larger than {_LARGEST_BYTES >> 20} MB; split it")
    text = path.read_bytes().decode("utf-8-sig", _ERRORS)
    if "\0" in text:
        raise UserError(f'{path} is not a UTF-8 text file; save it as "CSV UTF-8"')
    needed = min(layouts, key=len)
    for delimiter in _DELIMITERS:
        rows = _rows(text, delimiter)
        with contextlib.suppress(csv.Error):  # As with the wrong delimiter after a quote.
            for _, cells in itertools.islice(rows, _TITLE_ROWS):
                header = _as_header(cells)
                for layout in layouts:
                    if all(set(names) & set(header) for names in layout.values()):
                        return _body(path, rows, header, layout)
    raise UserError(f"{path} needs a header row with the columns {' and '.join(needed)}")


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
    return lambda cells: rows.writerow(map(inert, cells))


def inert_path(path: str) -> str:
    """The same path, spelled so that it is no formula.

    >>> inert_path("=1+1.png"), inert_path("a/=1.png")
    ('./=1+1.png', 'a/=1.png')
    """
    return f"./{path}" if is_formula(path) else path


def _rows(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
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


def _body(
    path: Path,
    rows: Iterator[tuple[int, list[str]]],
    header: list[str],
    layout: Mapping[str, Sequence[str]],
) -> list[Row]:
    places = {}
    for column, names in layout.items():
        name = next(name for name in names if name in header)
        if header.count(name) > 1:
            raise UserError(f"{path} has two columns called {name}; keep one")
        places[column] = header.index(name)
    body = []
    try:
        for line, cells in rows:
            if any(cells[len(header) :]):
                raise UserError(
                    f"line {line} of {path} has more cells than the header; put quotes around "
                    "text that contains the delimiter"
                )
            cells += [""] * (len(header) - len(cells))
            if _as_header(cells) != header:  # It recurs where files were joined.
                body.append((line, {name: _original(cells[i]) for name, i in places.items()}))
    except csv.Error as error:
        raise UserError(f"{path} is not valid CSV: {error}; is a quote left open?") from error
    return body


def _as_header(cells: list[str]) -> list[str]:
    return [re.sub(r"[\s_-]+", "", cell).casefold() for cell in cells]


def _original(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and is_formula(cell[1:]) else cell
