"""The importer of tables and lists: the image, the part and the label that each line gives."""

import ast
import collections
import contextlib
import dataclasses
import re
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import PurePosixPath
from typing import NamedTuple

from ocl_jax.data import naming, parts
from ocl_jax.data.files import File
from ocl_jax.data.manifest import predictions
from ocl_jax.data.manifest.columns import Columns, find_columns
from ocl_jax.data.manifest.finder import Finder
from ocl_jax.data.manifest.grids import Grid, keys_of
from ocl_jax.data.manifest.layout import NONE, Layout
from ocl_jax.errors import UserError

_FILE_NUMBER = re.compile(r"[-_. ]?\d+(-of-\d+)?$")  # A part may have several tables.
SUBMISSION = re.compile(r"sample.?submission", re.IGNORECASE)


class Entry(NamedTuple):
    """A line of a table: its number, its cells, its image, and its part or ""."""

    number: int
    cells: list[str]
    file: File
    part: str


@dataclasses.dataclass(frozen=True)
class Table:
    """A table or a list whose images have been looked for.

    Attributes:
        columns: Its cells, and what its columns hold.
        entries: The lines that name an image.
        missing: The stand-ins for the images that were not found.
        tells_parts: Whether a column, or the name of the file or the sheet, gives the parts.
    """

    columns: Columns
    entries: list[Entry]
    missing: set[File]
    tells_parts: bool

    @property
    def name(self) -> str:
        """What messages call the table."""
        return self.columns.grid.name

    def guessed(self, layout: Layout) -> "Table":
        """Returns the table with the only column that can hold labels as its column of labels."""
        candidates = self.columns.candidates
        if len(candidates) > 1:
            raise UserError(
                f"The labels of {self.name} may be in the column "
                f"{' or '.join(map(self.columns.describe, candidates[:6]))}; choose with "
                f"{layout.flag('label_column', self.columns.name(candidates[0]))}, or say "
                f"{layout.flag('label_column', NONE)} to take them from the folders."
            )
        columns = dataclasses.replace(self.columns, labels=self.columns.labels or candidates)
        return dataclasses.replace(self, columns=columns)

    def labels(self, layout: Layout, left_out: dict[str, list[str]]) -> list[tuple[File, str]]:
        """Returns the images that have a label, with it, and adds the others to `left_out`."""
        columns, keys, found = self.columns, keys_of(self.columns.header), []
        are_predictions = len(columns.labels) == 1 and predictions.are_predictions(keys)
        for entry in self.entries:
            where = f"line {entry.number} of {self.name}"
            label = _label(columns, entry.cells, where, layout)
            cells = dict(zip(keys, entry.cells, strict=True)) if len(columns.labels) == 1 else {}
            doubt = _doubt(label, cells, are_predictions, where)
            if doubt or not label:
                why = f"rows of {self.name} {doubt or 'without a label'}"
                left_out.setdefault(why, []).append(f"line {entry.number}")
            elif not entry.cells[columns.image]:
                raise UserError(f"{where} has no path")
            elif not layout.ignores(entry.file.name):
                found.append((entry, label))
        if are_predictions and not found:
            raise predictions.NothingCheckedError(self.name)
        # Competitions give every image of their test part the label -1.
        real = {entry.part for entry, label in found if not naming.may_mean_no_label(label)}
        return [
            (e.file, x)
            for e, x in found
            if e.part in real or parts.role_of(e.part) not in parts.HELD_OUT
        ]

    def labels_in_words(self) -> str:
        """Returns where the labels come from."""
        if len(self.columns.labels) > 1:
            return "a column for each class"
        name = self.columns.header[self.columns.labels[0]]
        return f"the column {name}" if name else "no header"


def columns_of(
    grids: Sequence[Grid], finder: Finder, folder: str, layout: Layout, target: Sequence[str]
) -> list[Columns]:
    """Returns the columns of each table in one file: none, one, or a sheet for each part.

    Args:
        grids: The ways to read the file.
        finder: Where the images are.
        folder: The file's folder among the finder's files.
        layout: The user's options.
        target: The key of the column of labels, if a sample submission tells it.
    """
    sheets = collections.defaultdict(list)
    for grid in (grid for grid in grids if not grid.is_opaque):
        sheets[grid.sheet].append(grid)
    each = (
        find_columns(sheet, lambda cell: finder.names_image(cell, folder), layout, target)
        for sheet in sheets.values()
    )
    found = [columns for columns in each if columns]
    found = [c for c in found if c.labels or parts.role_of(c.grid.sheet)] or found
    if len(found) > 1 and not all(parts.role_of(columns.grid.sheet) for columns in found):
        raise UserError(
            f"{grids[0].name} has labels on the sheets {found[0].grid.sheet} and "
            f"{found[1].grid.sheet}; keep one, or call them train and test"
        )
    return found


def read(
    columns: Columns, finder: Finder, layout: Layout, folder: str = "", root: str = ""
) -> Table:
    """Looks for a table's images, and gives each the part that the table tells.

    Args:
        columns: The table.
        finder: Where the images are.
        layout: The user's options.
        folder: The table's folder among the finder's files.
        root: The leading folders of all those files, whose names mean nothing.
    """
    grid, entries, missing = columns.grid, [], set()
    stem = PurePosixPath(grid.name).stem
    said = *layout.train_parts, layout.test_part
    own = (grid.sheet, stem if stem in said else _FILE_NUMBER.sub("", stem))
    names = (
        ()
        if layout.part_column == NONE
        else (*own, *reversed(folder.removeprefix(root).split("/")))
    )
    usual = next((name for name in names if name and (name in said or parts.role_of(name))), "")
    # Where paths lead to the images, a namesake elsewhere must not stand in for a missing one.
    anywhere = not any(finder.exactly(cells[columns.image], folder) for _, cells in columns.lines)
    for number, cells in columns.lines:
        cell, where = cells[columns.image], f"line {number} of {grid.name}"
        part = _part(columns, cells, where) or usual
        try:
            file = finder.find(cell, folder, parts.role_of(part), anywhere) if cell else None
        except UserError as error:
            raise UserError(f"{where}: {error}") from None
        if file is None:
            file = finder.missing(cell, folder)
            missing.update([file] if cell else [])
        entries.append(Entry(number, cells, file, part))
    is_vague = parts.role_of(usual) == parts.MIXED and "test" in usual.lower()
    is_named = bool(usual) and usual in own and not is_vague
    return Table(columns, entries, missing, is_named or columns.part is not None)


def target_of(files: Iterable[File]) -> list[str]:
    """Returns the key of the column that a sample submission among the files asks for, if any."""
    for file in files:
        if SUBMISSION.match(file.base) and file.base.lower().endswith(".csv"):
            with file.open() as stream:
                header = stream.readline(1000).decode(errors="replace").replace('"', "").split(",")
            return keys_of(header[1:]) if len(header) == 2 else []
    return []


def _label(columns: Columns, cells: list[str], where: str, layout: Layout) -> str:
    """Returns the one class that a line gives, or ""."""
    if len(columns.labels) > 1:
        names = [columns.header[p] for p in columns.labels if _is_true(cells[p], where)]
    else:
        names = _listed(cells[columns.labels[0]], where)
    names = [name for name in map(naming.tidy, names) if not layout.means_no_label(name)]
    if len(names) > 1:
        raise UserError(
            f"{where} gives an image several classes, {names[:2]}; it can have only one"
        )
    name = "".join(names)
    if naming.is_undecodable(name):
        raise UserError(f'{where} is not in UTF-8; save the table as "CSV UTF-8"')
    if "\n" in name or "\r" in name:
        raise UserError(f"the class name from {where} has a line break; is a quote left open?")
    return name


def _listed(cell: str, where: str) -> list[str]:
    """Returns the labels in a cell, which JSON, pandas and Label Studio may write as a list."""
    value: object = cell
    if cell.startswith(("[", '{"choices"')) and len(cell) < 100_000:
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            value = ast.literal_eval(cell)
    value = value.get("choices") if isinstance(value, dict) else value
    if re.match(r"\[\s*[\[{]", cell):
        raise UserError(f"{where} has boxes or a taxonomy for a label; give each image one class")
    return [str(name) for name in value] if isinstance(value, list) else [cell]


def _part(columns: Columns, cells: list[str], where: str) -> str:
    if columns.part is None:
        return ""
    if not columns.part_if_true:
        part = unicodedata.normalize("NFKC", cells[columns.part]).rstrip(".")
        return parts.ROLE_OF_WORD.get(part.casefold(), part)
    otherwise = "test" if parts.role_of(columns.part_if_true) == parts.TRAIN else parts.TRAIN
    return columns.part_if_true if _is_true(cells[columns.part], where) else otherwise


def _doubt(label: str, cells: dict[str, str], is_prediction: bool, where: str) -> str:
    """Returns why a row is no label, or "". A prediction is one if a person has checked it."""
    if is_prediction and predictions.is_corrected(label, cells):
        return ""
    if is_prediction and not _is_true(cells.get(predictions.CHECKED, ""), where):
        return "with a prediction that nobody checked"
    return "flagged unknown" if _is_true(cells.get("unknown", ""), where) else ""


def _is_true(cell: str, where: str) -> bool:
    if (truth := naming.truth(cell)) is None:
        raise UserError(f"{where} has {cell!r} where a truth value belongs; write true or false")
    return truth
