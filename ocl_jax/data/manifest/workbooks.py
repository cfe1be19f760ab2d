"""Reads the cells of an Excel or OpenDocument workbook."""

import io
import zipfile
from collections.abc import Iterator
from typing import Any
from xml.etree import ElementTree

_TABLE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"

# The row and the column of a merged range's first cell, and of its last.
_Range = tuple[tuple[int, int], tuple[int, int]]


def sheets(content: bytes, *, is_ods: bool) -> Iterator[tuple[str, list[list[Any]]]]:
    """Yields each visible sheet's name and rows. A cell merged over rows stands in each of them."""
    import python_calamine as calamine

    with calamine.load_workbook(io.BytesIO(content)) as book:
        ods = _ods_sheets(content) if is_ods else {}
        for about in book.sheets_metadata:
            is_visible = about.visible == calamine.SheetVisibleEnum.Visible
            if about.typ != calamine.SheetTypeEnum.WorkSheet or not is_visible:
                continue
            sheet = book.get_sheet_by_name(about.name, load_merged_cells=not is_ods)
            rows = sheet.to_python(False)
            merges = _ods_merges(ods[about.name]) if is_ods else sheet.merged_cell_ranges
            for (first, column), (last, _) in merges:
                for row in rows[first + 1 : last + 1]:
                    row[column : column + 1] = rows[first][column : column + 1]
            yield about.name, rows


def _ods_sheets(content: bytes) -> dict[str | None, ElementTree.Element]:
    root = ElementTree.fromstring(zipfile.ZipFile(io.BytesIO(content)).read("content.xml"))
    return {sheet.get(f"{_TABLE}name"): sheet for sheet in root.iter(f"{_TABLE}table")}


def _ods_merges(sheet: ElementTree.Element) -> Iterator[_Range]:
    """Yields the first column of each range that a sheet merges over rows, which calamine omits."""
    first = 0
    for row in sheet.iter(f"{_TABLE}table-row"):
        column = 0
        for cell in row:
            if (span := int(cell.get(f"{_TABLE}number-rows-spanned", 1))) > 1:
                yield (first, column), (first + span - 1, column)
            column += int(cell.get(f"{_TABLE}number-columns-repeated", 1))
        first += int(row.get(f"{_TABLE}number-rows-repeated", 1))
