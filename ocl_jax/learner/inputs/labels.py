"""An update's labeled images: from a folder, a label table, or the table of a review's groups."""

import dataclasses
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from ocl_jax._text import counted, printable
from ocl_jax.data.files import File, is_archive_name, list_files
from ocl_jax.data.images import is_image_name
from ocl_jax.data.labels import label_tables, table_files
from ocl_jax.data.labels.image_finder import DiskImageFinder
from ocl_jax.data.labels.label_columns import ID, LABEL, PATH
from ocl_jax.data.labels.labeling import Labeling
from ocl_jax.data.labels.table_files import Grid
from ocl_jax.data.naming import sort_names, unify_spellings
from ocl_jax.data.origin import Origin
from ocl_jax.data.readers import folders
from ocl_jax.data.text import is_undecodable
from ocl_jax.errors import UserError
from ocl_jax.learner.inputs import listing

TABLE_FILE, MEMBERS_FILE, SAVED_FILE = "to_label.csv", "members.csv", "labels.csv"

_GROUP = ("group",)
_LONGEST_NAME = 255

_Rows = list[tuple[int, dict[str, str]]]


def read(
    source: Path, model: Path, known: Sequence[str] = (), *, test: bool = False
) -> list[tuple[str, str]]:
    """The path and the class name of each training image. Logs a line on what it found.

    Args:
        source: A folder or a table.
        model: The model's folder, whose own images are left out.
        known: The model's classes.
        test: Take the test part instead, if there is one.
    """
    if (source / MEMBERS_FILE).is_file() and (source / TABLE_FILE).is_file():
        source = _table_of_review(source)
    found = _from_folder(source, model, known) if source.is_dir() else _from_table(source, model)
    rows = [row for row in found.test if row[1]] if test and found.test else found.train
    names = sort_names(unify_spellings((name for _, name in rows), known).values())
    for name in names:
        check_class_name(name, str(source))
    if test:
        part = f" in {found.origin.test}" if found.test else ""
        origin = Origin(found.origin.layout, warnings=found.origin.warnings)
        origin.log(str(source), f"{counted(len(rows), 'test image')}{part}")
    else:
        # The model holds out a share of the training images instead of taking a test part.
        unused = sorted(filter(None, (found.origin.test, *found.origin.unused)))
        dataclasses.replace(found.origin, unused=unused).announce(str(source), names, len(rows), 0)
    return [(_path(file, source), name) for file, name in rows]


def _table_of_review(review: Path) -> Path:
    """The one table with labels. A browser calls a second download `labels (1).csv`."""
    tables, typed = sorted(review.glob(SAVED_FILE.replace(".", "*."))), review / TABLE_FILE
    if tables:
        rows = table_files.columns(table_files.grids(File.at(typed)), label=LABEL) or []
        tables += [typed] * any(row["label"] for _, row in rows)
    if len(tables) > 1:
        names = printable(" and ".join(table.name for table in tables))
        raise UserError(f"{review} has labels in {names}; give --labeled the files that you mean")
    return tables[0] if tables else typed


def _from_folder(folder: Path, model: Path, known: Sequence[str]) -> Labeling:
    files, _ = list_files(folder, exclude=model)
    if not folders.matches(files):
        raise listing.no_images(folder, _path(files[0], folder) if files else "")
    found = folders.labeling_of(files, known)
    if loose := [file for file, name in found.train if not name]:
        raise UserError(
            f"{folder} needs a folder for each class or a table with the columns path and label, "
            f"but has images outside any: {len(loose)}, "
            f"such as {printable(_path(loose[0], folder))}. If they are one class, put its folder "
            "into another, and give that; `update` takes images without labels as --unlabeled"
        )
    used = {file.name.partition("/")[0] for file in files if is_image_name(file.name)}
    empty = [
        f"{child.name} has no images, so it is no class"
        for child in sorted(folder.iterdir())
        if child.is_dir() and child.name not in used and child.name[0] not in "._@"
    ]
    return found.with_warnings(*empty)


def _from_table(table: Path, model: Path) -> Labeling:
    if table.name == MEMBERS_FILE and table.with_name(TABLE_FILE).is_file():
        raise UserError(f"the groups' names are in {table.with_name(TABLE_FILE)}; give that file")
    if is_archive_name(table.name):
        raise UserError(f"{table} is an archive; unpack it, and give its folder")
    if is_image_name(table.name) or not table.is_file():
        raise UserError(f"{table} is neither a table nor a folder with a folder for each class")
    grids = table_files.grids(File.at(table))
    is_review = table.with_name(MEMBERS_FILE).is_file()
    has_images = table_files.header_with(grids, PATH if is_review else (*PATH, *ID), LABEL)
    groups = None if has_images else table_files.columns(grids, group=_GROUP, label=LABEL)
    if groups is None:
        return label_tables.read_alone(table, model, grids)
    return _from_groups(table, model, grids[0], groups)


def _from_groups(table: Path, model: Path, grid: Grid, groups: _Rows) -> Labeling:
    listed = table.with_name(MEMBERS_FILE)
    if not listed.is_file():
        raise UserError(f"{table} names groups, but their {MEMBERS_FILE} is not beside it")
    grids = table_files.grids(File.at(listed))
    members: dict[str, list[File]] = {}
    for group, file in _members(listed, model, grids):
        members.setdefault(group, []).append(file)
    same = unify_spellings((row["group"] for _, row in groups), list(members))
    examples = []
    for line, row in groups:
        if name := label_tables.label_of(row["label"], f"line {line} of {table}"):
            if same[row["group"]] not in members:
                raise UserError(
                    f"line {line} of {table} names the group {row['group']!r}, which has no "
                    f"images in {MEMBERS_FILE}"
                )
            examples += [(file, name) for file in members[same[row["group"]]]]
    if not examples:
        raise UserError(
            f"{table} labels no image; fill in its label column, or save the page's {SAVED_FILE} "
            "beside it"
        )
    warnings = [*label_tables.encoding_warnings(grid), *label_tables.encoding_warnings(grids[0])]
    return Labeling(examples, [], Origin("the groups of a review", warnings=warnings))


def _members(listed: Path, model: Path, grids: Sequence[Grid]) -> Iterator[tuple[str, File]]:
    """The group and the file of each row of `members.csv`."""
    rows = table_files.columns(grids, group=_GROUP, path=PATH, relative=("relativepath",))
    rows = table_files.columns(grids, group=_GROUP, path=PATH) if rows is None else rows
    if rows is None:
        raise UserError(f"{listed} needs a header row with the columns group and path")
    finder = DiskImageFinder(listed, model)
    for line, row in rows:
        has_moved = row.get("relative") and not os.path.lexists(row["path"])
        cell = row["relative" if has_moved else "path"]
        if not cell:
            raise UserError(f"line {line} of {listed} has no path")
        yield row["group"], finder.exactly(cell, "") or finder.missing(cell, "")


def _path(file: File, source: Path) -> str:
    """Where a file is, or would be if a table did not list it in vain."""
    return file.location if isinstance(file.location, str) else str(source / file.name)


def check_class_name(name: str, source: str) -> None:
    """Refuses a name that a table or a terminal could not show."""
    if is_undecodable(name):
        raise UserError(
            f"the name of the folder {printable(name)} in {source} is not in UTF-8; rename it"
        )
    if len(name) > _LONGEST_NAME or "\n" in name or "\r" in name:
        raise UserError(
            f"the class name {name[:40]!r} in {source} must be one line of at most {_LONGEST_NAME} "
            "characters"
        )
