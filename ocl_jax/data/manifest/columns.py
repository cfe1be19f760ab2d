"""Finds a table's header, and its columns of images, labels and parts.

The images are in a column of `_PATH`, or else in the one that holds images' names, or else in one
of `_ID`. The labels are in a column of `_LABEL`, or else in the only other column. The parts are in
a column of part words, such as those of `_PART`, or of truth values or ticks, such as `is_valid`.
Title rows, blank rows, a total and further columns do no harm.
"""

import dataclasses
import itertools
import re
from collections.abc import Callable, Iterable, Sequence

from ocl_jax._text import shortened
from ocl_jax.data import naming, parts
from ocl_jax.data.images import is_image_name
from ocl_jax.data.manifest.grids import Grid, Line, keys_of
from ocl_jax.data.manifest.layout import NONE, Layout
from ocl_jax.errors import UserError

ROBOFLOW = "_classes.csv"  # Its classes may be called anything, such as `target` or `file`.
_PATH = ("path", "filepath", "imagepath", "file", "filename", "image", "imagename")
_ID = ("imageid", "imgid", "img", "imgname", "imagefilename", "idcode", "id")
_LABEL = (
    *("label", "class", "classname", "category", "labels", "labelname", "choice", "target"),
    *("species", "breed", "diagnosis", "classid", "categoryid", "labelid"),
)
_PART = ("split", "splits", "set", "subset", "partition")
_MAYBE_PART = ("dataset", "usage", "part", "phase", "mode", "stage", "fold")
_IS_PART = re.compile(rf"(is|in|for)?({'|'.join(parts.ROLE_OF_WORD)})(?:image|img|set|data)?\??")
# What pandas and Label Studio add to a table, and other columns that hold no classes.
_BOOKKEEPING = (
    *("", "unnamed:0", "index", "id", "annotator", "annotationid", "createdat", "updatedat"),
    *("leadtime", "agreement"),
)
_NO_LABELS = (
    *(*_BOOKKEEPING, "score", "unknown", "novelty", "error", "group", "text", "caption", "prompt"),
    *("description", "note", "notes", "comment", "url", "width", "height", "date"),
)
_ZERO_OR_ONE = re.compile(r"[01]([.,]0+)?(e\+?0+)?|true|false", re.IGNORECASE)


@dataclasses.dataclass(frozen=True)
class Columns:
    """A table's lines, and what its columns hold. A column is given by its place.

    Attributes:
        grid: The reading of the file that has the table.
        header: The columns' names; blank if the table has no header.
        lines: The lines below the header.
        image: The column of paths or ids.
        labels: The column of labels, or a column of 0 and 1 for each class, or none.
        candidates: The columns that may hold labels, where neither a name nor the user tells.
        footer: The numbers of the last lines, if those name no image, as a total does not.
        part: The column of parts, if there is one.
        part_if_true: The part that a true cell stands for, if that column holds truth values.
    """

    grid: Grid
    header: list[str]
    lines: list[Line]
    image: int
    labels: list[int]
    candidates: list[int]
    footer: Sequence[int] = ()
    part: int | None = None
    part_if_true: str = ""

    def name(self, place: int) -> str:
        """Returns what an option calls a column."""
        return self.header[place] or str(place + 1)

    def has(self, name: str) -> bool:
        """Returns whether an option's value names one of the columns."""
        numbers = map(str, range(1, len(self.header) + 1))
        return keys_of([name])[0] in (*keys_of(self.header), *numbers)

    def describe(self, place: int) -> str:
        """Returns a column's name with the number of its values and an example."""
        values = list(dict.fromkeys(cells[place] for _, cells in self.lines))
        return f"{self.name(place)} ({len(values):,} values, such as {shortened(values[0], 20)})"


def find_columns(
    grids: Sequence[Grid], names_image: Callable[[str], bool], layout: Layout, target: Sequence[str]
) -> Columns | None:
    """Returns the columns in the reading of a table that shows its images, if any does.

    Args:
        grids: The ways to read one table.
        names_image: Says whether a cell means one of the data set's images.
        layout: The user's options.
        target: The key of the column of labels, if another file tells it.
    """
    label_keys = (*_LABEL[:4], *target, *_LABEL[4:])
    start = _by_names(grids, layout, label_keys) or _by_content(grids, names_image, layout)
    if start is None:
        return None
    grid, number, header = start
    keys, lines = keys_of(header), list(grid.below(number, header))
    values = _values(lines, header)

    def named(option: str, usual: Iterable[str]) -> int | None:
        """Returns the column that an option names or, without the option, a usual name's."""
        said = getattr(layout, option)
        key = next((k for k in (keys_of([said]) if said else usual) if k in keys), None)
        if key and keys.count(key) > 1:
            raise UserError(f"{grid.name} has two columns called {key}; keep one")
        if key is None and said.isdecimal() and 0 < int(said[:9]) <= len(keys):
            return int(said) - 1
        return None if key is None or said == NONE else keys.index(key)

    is_roboflow = grid.name.lower().endswith(ROBOFLOW) and keys[0] == "filename"
    image = 0 if is_roboflow else named("image_column", _PATH)
    if image is None:
        image = _image_column(grid, keys, values, names_image, layout)
    footer: list[int] = []
    while len(lines) > 1 and not (
        names_image(last := lines[-1][1][image]) or re.search(r"[\d/]|\.\w", last)
    ):
        footer.insert(0, lines.pop()[0])
    values = _values(lines, header)
    marks = [p for p, cells in enumerate(values) if all(map(_ZERO_OR_ONE.fullmatch, cells))]
    if is_roboflow and keys[2:] and marks == list(range(1, len(keys))):
        return Columns(grid, header, lines, image, marks, [], footer)
    label = named("label_column", (key for key in label_keys if key != keys[image]))
    label = None if label == image else label
    free = [place for place in range(len(keys)) if place not in (image, label)]
    part = named("part_column", ())
    if not layout.part_column:
        part = _part_column(keys, values, free, label is not None)
    truth = None if part is None or layout.train_part else _IS_PART.fullmatch(keys[part])
    found = Columns(grid, header, lines, image, [] if label is None else [label], [], footer, part)
    if part is not None and truth and not any(map(parts.role_of, values[part])):
        found = dataclasses.replace(found, part_if_true=truth[2])
    elif part is not None and not (layout.train_part or any(map(parts.role_of, values[part]))):
        raise UserError(
            f"the column {found.describe(part)} of {grid.name} does not say which rows to train "
            f"on; say {layout.flag('train_part', 'VALUE')} and "
            f"{layout.flag('test_part', 'VALUE')}, or {layout.flag('part_column', NONE)}"
        )
    if label is not None or layout.label_column:
        return found
    others = [
        p for p in free if p != part and values[p] and not (any(keys) and keys[p] in _BOOKKEEPING)
    ]
    possible = [place for place in others if not any(keys) or keys[place] not in _NO_LABELS]
    if any(keys) and len(hot := [p for p in others if p in marks]) > 1 and set(hot) & set(possible):
        return dataclasses.replace(found, labels=hot)
    # Classes recur, unlike captions and measurements.
    recurring = [p for p in possible if not any(keys) or len(values[p]) < max(len(lines), 3)]
    return dataclasses.replace(found, candidates=possible if recurring else [])


def _values(lines: list[Line], header: list[str]) -> list[set[str]]:
    return [{cells[place] for _, cells in lines} - {""} for place in range(len(header))]


# A reading, the number of its header's line, and the header.
_Start = tuple[Grid, int, list[str]]


def _by_names(grids: Sequence[Grid], layout: Layout, label_keys: Sequence[str]) -> _Start | None:
    images = {*_PATH, *_ID, *keys_of([layout.image_column])} - {""}
    labels = {*label_keys, *keys_of([layout.label_column])} - {""}
    starts = ((grid, *line) for grid in grids if not grid.is_loose for line in grid.top)
    return next(
        (s for s in starts if images & (keys := set(keys_of(s[2]))) and labels & keys), None
    )


def _by_content(
    grids: Sequence[Grid], names_image: Callable[[str], bool], layout: Layout
) -> _Start | None:
    """Finds the first line with an image. The line before is the header, unless it is a title."""
    tests = (lambda cell: is_image_name(cell) and names_image(cell), names_image, is_image_name)
    for test, grid in itertools.product(tests, grids):
        top = [line for line in grid.top if len(line[1]) > 1 or grid.is_loose]
        # Prose has a word that is an image's name now and then, but a list on most lines' ends.
        is_prose = grid.is_loose and any(cells[1:] for _, cells in top)
        ends = {n: [c for c in (s[0], s[-1]) if layout.table or not c.isdecimal()] for n, s in top}
        hits = [n for n, cells in top if any(map(test, ends[n] if is_prose else cells))]
        if hits and (
            2 * len(hits) >= len(top) + grid.is_loose or not (is_prose or test is names_image)
        ):
            first = next(
                i
                for i, (n, cells) in enumerate(top)
                if n == hits[0] or any(map(is_image_name, cells))
            )
            named = [line for line in top[:first] if set(keys_of(line[1])) & {*_PATH, *_ID}]
            wide = [line for line in top[:first] if sum(map(bool, line[1])) > 1 and not is_prose]
            return (grid, *(named or wide or [(top[first][0] - 1, [""] * len(top[first][1]))])[-1])
    return None


def _image_column(
    grid: Grid,
    keys: list[str],
    values: list[set[str]],
    names_image: Callable[[str], bool],
    layout: Layout,
) -> int:
    found = [place for place, cells in enumerate(values) if any(map(is_image_name, cells))]
    if len(found) > 1:
        raise UserError(
            f"{grid.name} has several columns of images; choose with "
            + layout.flag("image_column", keys[found[0]] or str(found[0] + 1))
        )
    found += [keys.index(key) for key in _ID if key in keys]
    # Labels such as 0 and 1 may be ids too, but fewer.
    return (
        found[0] if found else max(range(len(keys)), key=lambda p: sum(map(names_image, values[p])))
    )


def _part_column(
    keys: list[str], values: list[set[str]], free: list[int], has_labels: bool
) -> int | None:
    """Returns the column whose cells name parts, or else the one whose own name promises parts."""
    for place in free:
        roles = set(map(parts.role_of, values[place])) if len(values[place]) <= 10 else {None}
        has_word = keys[place] in (*_PART, *_MAYBE_PART) and roles - {None}
        if has_word or (None not in roles and parts.is_divided(values[place])):
            return place
    for place in free:
        key = keys[place]
        # Without a column of labels, `train` may be the column of a class.
        found = _IS_PART.fullmatch(key)
        is_truth = (
            found
            and parts.role_of(found[2]) != parts.EXTRA
            and (found[1] or (has_labels and None not in map(naming.truth, values[place])))
        )
        is_named = key in _PART or re.search(
            "train.*(val|test)|(val|test).*train|^data.*split$", key
        )
        if (is_truth and values[place]) or (is_named and len(values[place]) > 1):
            return place
    return None
