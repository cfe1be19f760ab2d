"""Finds a label table's header, and its columns of images, labels, parts and flags."""

import dataclasses
import itertools
import re
from collections.abc import Callable, Sequence

from ocl_jax.data.images import is_image_name
from ocl_jax.data.labels.table_files import Grid, Row, TableError, header_with, keys_of, place_of
from ocl_jax.data.parts import is_divided, role_of

PATH = ("path", "filepath", "imagepath", "file", "filename", "image", "imagename")
LABEL = (
    *("label", "class", "classname", "category", "labels", "labelname", "choice", "target"),
    *("species", "breed", "diagnosis", "classid", "categoryid", "labelid"),
)
ROBOFLOW = "_classes.csv"  # Its classes may be called anything, such as `target` or `file`.
ID = ("imageid", "imgid", "img", "imgname", "imagefilename", "idcode", "id")
_PART = ("split", "set", "subset", "partition", "dataset", "usage", "part")
_IS_PART = re.compile("(is)?(train|training|test|testing|val|valid|validation)(?:image|set)?")
# What pandas and Label Studio add to a table.
_BOOKKEEPING = (
    *("", "unnamed:0", "index", "id", "annotator", "annotationid", "createdat", "updatedat"),
    *("leadtime", "agreement"),
)
_NO_LABELS = (
    *(*_BOOKKEEPING, "score", "unknown", "novelty", "error", "group", "text", "caption", "prompt"),
    *("description", "note", "notes", "comment", "url", "width", "height", "date"),
)
_MOST_PARTS = 5
_ZERO_OR_ONE = re.compile(r"[01]([.,]0+)?(e\+?0+)?|true|false", re.IGNORECASE)


@dataclasses.dataclass(frozen=True)
class Columns:
    """A table's rows, and what its columns hold. A column is given by its place.

    Attributes:
        grid: The reading of the file that has the table.
        header: The columns' names; blank if the table has no header.
        rows: The rows below the header.
        image: The column of paths or ids.
        labels: The column of labels, or a column of 0 and 1 for each of several classes.
        is_guess: Whether only its being the one other column made it the column of labels.
        part: The column of parts, if there is one.
        part_if_true: The part that a true cell stands for, if that column holds truth values.
        unknown: The column of `predict`'s flags, if there is one.
    """

    grid: Grid
    header: list[str]
    rows: list[Row]
    image: int
    labels: list[int]
    is_guess: bool
    part: int | None
    part_if_true: str
    unknown: int | None


def find_columns(
    grids: Sequence[Grid], names_image: Callable[[str], bool], target: Sequence[str] = ()
) -> Columns | None:
    """Returns the columns in the first reading that has images and labels.

    Args:
        grids: The ways to read one table.
        names_image: Says whether a cell is the id of an image.
        target: The key of the column of labels, if another file tells it.
    """
    label_keys = (*LABEL[:4], *target, *LABEL[4:])
    starts = itertools.chain(
        (header_with(grids, keys, label_keys) for keys in (PATH, ID)),
        (_by_content(grid, test) for test in (is_image_name, names_image) for grid in grids),
    )
    start = next(filter(None, starts), None)
    return _columns(*start, label_keys, names_image) if start else None


# A reading, the line of its header, and the header.
_Start = tuple[Grid, int, list[str]]


def _by_content(grid: Grid, names_image: Callable[[str], bool]) -> _Start | None:
    """Finds the first row with an image. The row before is the header, unless it is a title."""
    above: list[Row] = []
    for line, cells in grid.top():
        if len(cells) > 1 and any(map(names_image, cells)):
            named = [row for row in above if set(keys_of(row[1])) & {*PATH, *ID}]
            wide = [row for row in above if sum(map(bool, row[1])) > 1]
            if header := named[-1:] or wide[-1:]:
                return (grid, *header[0]) if len(header[0][1]) > 1 else None
            return grid, line - 1, [""] * len(cells)
        above.append((line, cells))
    return None


def _columns(
    grid: Grid,
    line: int,
    header: list[str],
    label_keys: Sequence[str],
    names_image: Callable[[str], bool],
) -> Columns | None:
    keys, rows = keys_of(header), list(grid.below(line, header))
    values = [{cells[place] for _, cells in rows} - {""} for place in range(len(header))]
    are_marks = all(_ZERO_OR_ONE.fullmatch(cell) for cells in values[1:] for cell in cells)
    if grid.name.lower().endswith(ROBOFLOW) and keys[0] == "filename" and are_marks and keys[2:]:
        return Columns(grid, header, rows, 0, list(range(1, len(keys))), False, None, "", None)
    image = _image_column(keys, values, names_image, grid.name)
    label = place_of(keys, (key for key in label_keys if key != keys[image]), grid.name)
    part, part_if_true = _part_column(keys, values, (image, label), grid.name)
    others = [place for place in range(len(keys)) if place not in (image, part)]
    labels = _unnamed_labels(keys, values, others, len(rows)) if label is None else [label]
    if not labels:
        return None
    unknown = place_of(keys, ("unknown",), grid.name) if len(labels) == 1 else None
    is_guess = label is None and len(labels) == 1
    return Columns(grid, header, rows, image, labels, is_guess, part, part_if_true, unknown)


def _image_column(
    keys: list[str], values: list[set[str]], names_image: Callable[[str], bool], table: str
) -> int:
    if (place := place_of(keys, PATH, table)) is not None:
        return place
    named = [place for place, cells in enumerate(values) if any(map(is_image_name, cells))]
    if len(named) > 1:
        raise TableError(f"{table} has several columns of images; call the one to learn from path")
    place = named[0] if named else place_of(keys, ID, table)
    if place is None:  # Labels such as 0 and 1 may be ids too, but fewer.
        return max(range(len(keys)), key=lambda place: sum(map(names_image, values[place])))
    return place


def _part_column(
    keys: list[str], values: list[set[str]], taken: tuple[int, int | None], table: str
) -> tuple[int | None, str]:
    """Returns `Columns.part` and `part_if_true`, given the columns of images and of labels."""
    free = [place for place in range(len(keys)) if place not in taken]
    for place in free:
        key, cells = keys[place], values[place]
        if key in _PART and any(map(role_of, cells)):
            return place, ""
        # Without a column of labels, `train` may be the column of a class.
        are_marks = taken[1] is not None and all(map(_ZERO_OR_ONE.fullmatch, cells))
        if (found := _IS_PART.fullmatch(key)) and (found[1] or (cells and are_marks)):
            return place, found[2]
    for place in free:
        if len(free) > (taken[1] is None) and _are_parts(values[place]):
            return place, ""
        if keys[place] == "split" and len(values[place]) > 1:
            raise TableError(
                f"the column split of {table} does not say which rows to train on; write train "
                "and test in it, or rename it"
            )
    return None, ""


def _are_parts(cells: set[str]) -> bool:
    return len(cells) <= _MOST_PARTS and is_divided(cells) and all(map(role_of, cells))


def _unnamed_labels(
    keys: list[str], values: list[set[str]], places: list[int], rows: int
) -> list[int]:
    """Returns a column of 0 and 1 for each class, or the one column that could be labels."""
    filled = [place for place in places if values[place]]
    if not any(keys):
        return filled if len(filled) == 1 else []
    named = [place for place in filled if keys[place] not in _BOOKKEEPING]
    marks = [place for place in named if all(map(_ZERO_OR_ONE.fullmatch, values[place]))]
    possible = [place for place in filled if keys[place] not in _NO_LABELS]
    if len(marks) > 1 and set(marks) & set(possible):
        return marks
    # Classes recur, unlike captions and measurements.
    return possible if len(possible) == 1 and len(values[possible[0]]) < max(rows, 3) else []
