"""What the rows of a label table mean: each one's image, class and part."""

import collections
import dataclasses
import re
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path

from ocl_jax.data import naming, parts, text
from ocl_jax.data.files import File
from ocl_jax.data.labels import folder_tree, predictions, table_files
from ocl_jax.data.labels.image_finder import DiskImageFinder, ImageFinder
from ocl_jax.data.labels.label_columns import Columns, find_columns
from ocl_jax.data.labels.labeling import Labeling
from ocl_jax.data.labels.table_files import Grid, TableError

# A spreadsheet saves a truth value in its own language.
_TRUE = "TRUE 1 YES VRAI WAHR VERDADERO VERDADEIRO VERO WAAR SANT SAND SANN TOSI PRAWDA ИСТИНА"
_FALSE = "FALSE 0 NO FAUX FALSCH FALSO ONWAAR FALSKT FALSK USANN EPÄTOSI FAŁSZ ЛОЖЬ"
_TRUTH = dict.fromkeys([*_TRUE.split(), "Y"], True) | dict.fromkeys(
    [*_FALSE.split(), "N", ""], False
)
FAILED_FORMULA = re.compile(r"#(N/?[ABDV]|Н/Д|\S{2,}[!?])")  # In any language.  # noqa: RUF001
_SUBMISSION = re.compile(r"sample.?submission", re.IGNORECASE)
_FILE_NUMBER = re.compile(r"[-_. ]?\d+(-of-\d+)?$")  # A part may have several tables.
_NO_CLASS = "unlabeled"  # Roboflow's column for images that have none.


@dataclasses.dataclass(frozen=True)
class Table:
    """The labeled rows of a table.

    Attributes:
        name: What messages call it.
        rows: Each one's part, or "" if the table does not tell; its image; and its class.
        labels: Where the labels came from, in words.
        is_guess: Whether no header said that these are the labels.
        missing: How many of the images were not found.
        warnings: What the user should check.
    """

    name: str
    rows: list[tuple[str, File, str]]
    labels: str
    is_guess: bool
    missing: int
    warnings: list[str]


def read_alone(path: Path, exclude: Path, grids: Sequence[Grid] = ()) -> Labeling:
    """Reads a table that the user has named.

    Args:
        path: The table. Its images are looked for beside it, in the working folder, and below it.
        exclude: A folder not to look in.
        grids: The file's readings, if the caller has them already.
    """
    if is_submission(path.name):
        raise TableError(f"{path} holds placeholder labels; give the training table instead")

    finder = DiskImageFinder(path, exclude)
    beside = (File(one.name, str(one)) for one in path.parent.glob("[Ss]ample*") if one.is_file())
    tables = read(grids or table_files.grids(File.at(path)), finder, target_of(beside))
    if not tables:
        raise TableError(f"{path} needs a header row with the columns path and label")
    if not any(table.rows for table in tables):
        raise TableError(f"{path} labels no image; fill in its label column")
    return combine(tables, "a label table")


def read(
    grids: Sequence[Grid],
    finder: ImageFinder,
    target: Sequence[str],
    folder: str = "",
    root: str = "",
) -> list[Table]:
    """Returns the tables of images and labels in one file: none, one, or a sheet for each part.

    Args:
        grids: The ways to read the file.
        finder: Where the images are.
        target: The key of the column of labels, if a sample submission tells it.
        folder: The table's folder among the finder's files.
        root: The leading folders of all those files, whose names mean nothing.
    """
    sheets = collections.defaultdict(list)
    for grid in grids:
        sheets[grid.sheet].append(grid)
    found = [c for c in (find_columns(s, finder.names_image, target) for s in sheets.values()) if c]
    found = [c for c in found if not c.is_guess or parts.role_of(c.grid.sheet)] or found
    if len(found) > 1 and not all(parts.role_of(columns.grid.sheet) for columns in found):
        raise TableError(
            f"{grids[0].name} has labels on the sheets {found[0].grid.sheet} and "
            f"{found[1].grid.sheet}; keep one, or call them train and test"
        )
    return [_table(columns, finder, folder, root) for columns in found]


def combine(tables: Sequence[Table], layout: str) -> Labeling:
    """Joins tables. Rows whose table tells no part take that of their image's folder."""
    rows = [row for table in tables for row in table.rows]
    if not all(part for part, _, _ in rows):
        by_folder = _parts_of_folders([(file, name) for _, file, name in rows])
        rows = [(part or by_folder[file.folder], file, name) for part, file, name in rows]
    warnings = [warning for table in tables for warning in table.warnings]
    return Labeling.of(rows, f"{layout} with {tables[0].labels}", warnings)


def is_submission(name: str) -> bool:
    """Returns whether a file is named as a competition's example of an answer."""
    return bool(_SUBMISSION.match(name))


def target_of(files: Iterable[File]) -> list[str]:
    """Returns the key of the column that a sample submission among the files asks for, if any."""
    for file in files:
        if is_submission(file.base) and file.base.lower().endswith(".csv"):
            with file.open() as stream:
                header = stream.readline(1000).decode(errors="replace").replace('"', "").split(",")
            return table_files.keys_of(header[1:]) if len(header) == 2 else []
    return []


def label_of(cell: str, where: str) -> str:
    """Returns the class that a cell names; "" if it is blank or says to ignore its row."""
    if text.is_undecodable(cell):
        raise TableError(f'{where} is not in UTF-8; save the table as "CSV UTF-8"')
    if "\n" in cell or "\r" in cell:
        raise TableError(f"the class name from {where} has a line break; is a quote left open?")
    if cell.startswith('{"choices"'):
        raise TableError(f"{where} gives an image several classes; it can have only one")
    if cell.startswith('[{"'):
        raise TableError(f"{where} has boxes or a taxonomy for a label; give each image one class")
    if FAILED_FORMULA.fullmatch(cell):
        raise TableError(f"{where} has a spreadsheet's error, {cell}, for a label; type the class")
    return naming.class_name(cell)


def encoding_warnings(grid: Grid) -> list[str]:
    """Returns a warning if a table was not UTF-8, since its encoding is then a guess."""
    if text.is_utf8(grid.encoding):
        return []
    return [
        f'{grid.name} was read as {grid.encoding}, so if names look wrong, save it as "CSV UTF-8"'
    ]


def _table(columns: Columns, finder: ImageFinder, folder: str, root: str) -> Table:
    grid, rows = columns.grid, []
    own_part = _part_of_table(grid, folder.removeprefix(root))
    left_out, missing = collections.defaultdict(list), []
    # Where paths lead to the images, a namesake elsewhere must not stand in for a missing one.
    anywhere = not any(finder.exactly(cells[columns.image], folder) for _, cells in columns.rows)
    keys = table_files.keys_of(columns.header)
    are_predictions = len(columns.labels) == 1 and predictions.are_predictions(keys)
    for line, cells in columns.rows:
        where = f"line {line} of {grid.name}"
        if doubt := _doubt(columns, keys if are_predictions else [], cells, where):
            left_out[doubt].append(line)
        elif not (name := _label(columns, cells, where)):
            left_out["without a label or with the label ignore"].append(line)
        elif not (cell := cells[columns.image]):
            raise TableError(f"{where} has no path")
        else:
            part = _part(columns, cells, where) or own_part
            role = parts.role_of(part)
            try:
                file = finder.find(cell, folder, role, anywhere)
            except TableError as error:
                raise TableError(f"{where}: {error}") from None
            missing += [] if file else [cell]
            rows.append((part, file or finder.missing(cell, folder), name))
    warnings = encoding_warnings(grid) + [
        f"rows of {grid.name} {why}, left out: {len(lines)}, such as line {lines[0]}"
        for why, lines in left_out.items()
    ]
    if missing:
        warnings.append(f"images of {grid.name} not found: {len(missing)}, such as {missing[0]}")
    if are_predictions and not rows:
        raise predictions.NothingCheckedError(grid.name)
    return Table(
        grid.name,
        _without_hidden_labels(rows),
        _in_words(columns),
        columns.is_guess,
        len(missing),
        warnings,
    )


def _doubt(columns: Columns, keys: list[str], cells: list[str], where: str) -> str:
    """Returns why a row is no label, or "". `keys` is the header of a table of predictions."""
    named = dict(zip(keys, cells, strict=False))
    if predictions.is_corrected(naming.class_name(cells[columns.labels[0]]), named):
        return ""
    if keys and not _TRUTH.get(named.get(predictions.CHECKED, "").upper().removesuffix(".0"), True):
        return "with a prediction that nobody checked"
    is_flagged = columns.unknown is not None and _is_true(columns, columns.unknown, cells, where)
    return "flagged unknown" if is_flagged else ""


def _part_of_table(grid: Grid, folder: str) -> str:
    """Returns the name of the table's sheet, file or folder, whichever first names a part."""
    stem = _FILE_NUMBER.sub("", Path(grid.name).stem)
    if len({parts.role_of(word) for word in re.findall("[A-Za-z]+", stem)} - {None}) > 1:
        stem = ""  # Such as `train_and_test.csv`.
    names = (grid.sheet, stem, *reversed(folder.split("/")))
    return next(filter(parts.role_of, names), "")


def _label(columns: Columns, cells: list[str], where: str) -> str:
    if len(columns.labels) == 1:
        return label_of(cells[columns.labels[0]], where)
    names = [columns.header[p] for p in columns.labels if _is_true(columns, p, cells, where)]
    names = [name for name in names if name.casefold() != _NO_CLASS]
    if len(names) > 1:
        raise TableError(f"{where} marks both {names[0]} and {names[1]}; an image has one class")
    return label_of(names[0], where) if names else ""


def _part(columns: Columns, cells: list[str], where: str) -> str:
    if columns.part is None:
        return ""
    if not columns.part_if_true:
        part = unicodedata.normalize("NFKC", cells[columns.part]).rstrip(".")
        return parts.ROLE_OF_WORD.get(part.casefold(), part)
    otherwise = "test" if parts.role_of(columns.part_if_true) == parts.TRAIN else parts.TRAIN
    return columns.part_if_true if _is_true(columns, columns.part, cells, where) else otherwise


def _is_true(columns: Columns, place: int, cells: list[str], where: str) -> bool:
    truth = _TRUTH.get(re.sub(r"(?<=\d)([.,]0+)?(E\+?0+)?$", "", cells[place].upper()))
    if truth is None:
        raise TableError(
            f"{where} has {cells[place]!r} in the column {columns.header[place]}; write true or "
            "false"
        )
    return truth


def _without_hidden_labels(rows: list[tuple[str, File, str]]) -> list[tuple[str, File, str]]:
    """Competitions give every image of their test part the label -1."""
    labeled = {part for part, _, name in rows if name != "-1"}
    hidden = {part for part, _, _ in rows if parts.role_of(part) in parts.HELD_OUT} - labeled
    return [(part, file, "" if part in hidden else name) for part, file, name in rows]


def _in_words(columns: Columns) -> str:
    if len(columns.labels) > 1:
        return "a column for each class"
    name = columns.header[columns.labels[0]]
    return f"the column {name}" if name else "no header"


def _parts_of_folders(examples: Sequence[tuple[File, str]]) -> dict[str, str]:
    """Returns the part of each image's folder, unless the folders are named after the classes."""
    found = folder_tree.parts_of({file.folder for file, _ in examples})
    are_classes = any(found[file.folder] == name != "" for file, name in examples)
    return dict.fromkeys(found, "") if are_classes else found
