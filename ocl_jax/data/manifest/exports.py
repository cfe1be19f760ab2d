"""Chooses the tables of a folder, knowing how Hugging Face, Kaggle and Roboflow name theirs.

Beside class folders, a table may repeat them by name or by number. A table that says more wins if
it is Hugging Face's or Roboflow's, or if its name has a part's word, `label`, `annotation` or
`metadata`. Any other is refused. Submissions, solutions, predictions, read-me files and licences
are never read as labels.
"""

import re
from collections.abc import Callable, Collection, Iterator, Sequence

from ocl_jax.data import parts
from ocl_jax.data.files import File
from ocl_jax.data.images import is_image_name
from ocl_jax.data.manifest import tables
from ocl_jax.data.manifest.columns import ROBOFLOW, Columns
from ocl_jax.data.manifest.finder import Finder
from ocl_jax.data.manifest.grids import Grid, grids, is_table_name
from ocl_jax.data.manifest.layout import Layout
from ocl_jax.data.manifest.tables import Table
from ocl_jax.errors import UserError

_EXPORTED = ("metadata.csv", "metadata.jsonl", "metadata.parquet", ROBOFLOW)
_UNREAD = (".mat", ".yaml", ".yml", ".toml", ".xml", ".pkl", ".pickle", ".npy", ".npz")
_NAMED_AS_LABELS = re.compile("label|annotation|metadata|truth|^project-", re.IGNORECASE)
# Answers, a competition's or ours, and credits.
_NEVER_LABELS = re.compile(
    r"prediction|submission|(?<![a-z])solution|^(readme|licen[cs]e|credit|attribution)", re.I
)


def is_exported(name: str) -> bool:
    """Returns whether a table is Hugging Face's or Roboflow's, which outranks any folders."""
    return name.rpartition("/")[2].lower() in _EXPORTED


def is_named_as_labels(table: Table) -> bool:
    """Returns whether a table's name and its header both say that it is meant as labels."""
    base = table.name.rpartition("/")[2]
    return (
        bool(parts.role_of(base) or _NAMED_AS_LABELS.search(base)) and not table.columns.candidates
    )


def tables_among(files: Sequence[File], layout: Layout, has_classes: bool) -> list[Table]:
    """Returns the tables and lists that name some of a folder's images.

    Args:
        files: All files below the folder.
        layout: The user's options.
        has_classes: Whether the images are in class folders.

    Raises:
        UserError: If a file names images, and cannot be understood.
    """
    finder, target = Finder(lambda: files, layout), tables.target_of(files)
    root = parts.shared_folder([file.name for file in files])
    found: list[tuple[File, Columns]] = []
    opaque = []
    for file in _candidates(files, layout, is_table_name):
        try:
            readings = grids(file)
            for columns in tables.columns_of(readings, finder, file.folder, layout, target):
                cells = (cells[columns.image] for _, cells in columns.lines)
                if any(finder.names_image(cell, file.folder) for cell in cells):
                    found.append((file, columns))
        except UserError as error:
            raise _with_advice(error, layout, file.name) from None
        if not (found and found[-1][0] == file) and _mentions(readings, finder, file):
            opaque.append(file.name)
    if opaque:
        cause = (
            f"{opaque[0]} names images in a scheme of its own; write their labels into a table "
            "with the columns path and label, and their parts into train.txt and test.txt"
        )
        raise _with_advice(UserError(cause), layout, *opaque[:20])
    if layout.table and not found:
        raise UserError(f"No table here called {layout.table} names any of the images.")
    if not layout.table and (has_classes or not all(_is_legend(*pair) for pair in found)):
        found = [pair for pair in found if not _is_legend(*pair)]
    read = []
    for file, columns in found:
        try:
            read.append(tables.read(columns, finder, layout, file.folder, root))
        except UserError as error:
            raise _with_advice(error, layout, file.name) from None
    return read


def with_guesses(found: Sequence[Table], classes: Collection[str], layout: Layout) -> list[Table]:
    """Takes a table's labels from a column with no usual name, unless its images need none.

    Args:
        found: The tables.
        classes: The folders that hold images, if those are class folders.
        layout: The user's options.
    """
    labeled = {entry.file for table in found if table.columns.labels for entry in table.entries}

    def needs_labels(table: Table) -> bool:
        if any(entry.file in labeled for entry in table.entries):
            return False
        if classes and not layout.table:
            is_inside = any(entry.file.folder in classes for entry in table.entries)
            return is_inside and not is_exported(table.name)
        return not (labeled and all(parts.role_of(e.part) in parts.HELD_OUT for e in table.entries))

    training_first = sorted(found, key=lambda t: parts.role_of(t.entries[0].part) != parts.TRAIN)
    return [table.guessed(layout) if needs_labels(table) else table for table in training_first]


def require_used(found: Sequence[Table], images: Collection[File], layout: Layout) -> None:
    """Refuses the tables that name some of these images, and gave them neither labels nor parts."""
    unused = [
        table.name
        for table in found
        if not (table.columns.labels or table.tells_parts or is_exported(table.name))
        and any(entry.file in images for entry in table.entries)
    ]
    if unused and not layout.table:
        raise UserError(
            f"{unused[0]} names images, but not what they are for. If it has labels or parts, say "
            f"{layout.flag('label_column', 'NAME')} or {layout.flag('part_column', 'NAME')}; if it "
            f"lists the test images, {layout.flag('test_part', _stem(unused[0]))}; and otherwise "
            f"{layout.flag('ignore', *unused[:20])}."
        )


def require_no_test_list(files: Sequence[File], found: Sequence[Table], layout: Layout) -> None:
    """Refuses an unread file beside undivided images whose name promises their test images."""
    read = {table.name for table in found}
    names = [
        file.name
        for file in _candidates(files, layout, lambda n: is_table_name(n) or n.endswith(_UNREAD))
        if parts.role_of(file.base) in (*parts.HELD_OUT, parts.MIXED)
        or "split" in file.base.lower()
        if file.name not in read
    ]
    if names:
        raise UserError(
            f"{names[0]} may tell the test images, but none could be read from it; list their "
            f"paths in a file test.txt, or say {layout.flag('ignore', *names[:20])}."
        )


def _candidates(
    files: Sequence[File], layout: Layout, has_format: Callable[[str], bool]
) -> Iterator[File]:
    if layout.table:
        return (f for f in files if layout.names_table(f.name) and not is_image_name(f.name))
    stems = {_stem(file.name) for file in files if is_image_name(file.name)}

    def is_caption(base: str) -> bool:
        """`heron.txt` describes `heron.jpg`, but `train.csv` does not describe a plot."""
        is_special = parts.role_of(base) or _NAMED_AS_LABELS.search(base)
        return _stem(base) in stems and not (is_special and not re.search(r"\d", base))

    found = (f for f in files if has_format(f.name) and not layout.ignores(f.name))
    return (f for f in found if not (_NEVER_LABELS.search(f.base) or is_caption(f.base)))


def _mentions(readings: Sequence[Grid], finder: Finder, file: File) -> bool:
    """Returns whether a JSON file has an image's path or id, beyond a word or a small number."""
    lines = (line for grid in readings if grid.is_opaque for line in grid.lines())
    strings = (cells[0] for _, cells in lines if re.search(r"[./]|\d.{3}|.{3}\d", cells[0]))
    return any(finder.names_image(string, file.folder) for string in strings)


def _is_legend(file: File, columns: Columns) -> bool:
    """Returns whether a table gives each number from 0 or 1 a name: of a class, not of an image."""
    values = [set(column) for column in zip(*(cells for _, cells in columns.lines), strict=True)]
    count = len(columns.lines)
    is_count = any(values[columns.image] == {str(i + n) for i in range(count)} for n in (0, 1))
    are_names = all(
        len(values[place]) == count > 1 for place in columns.labels or columns.candidates
    )
    return is_count and are_names and columns.part is None and not parts.role_of(file.base)


def _stem(name: str) -> str:
    return name.rpartition("/")[2].rpartition(".")[0]


def _with_advice(error: UserError, layout: Layout, *names: str) -> UserError:
    advice = "" if layout.table else f" To do without it, say {layout.flag('ignore', *names)}."
    return UserError(f"{str(error).rstrip('.')}.{advice}")
