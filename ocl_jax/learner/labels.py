"""An update's labeled images: from a folder or a label table."""

import contextlib
import dataclasses
from collections.abc import Sequence
from pathlib import Path

from ocl_jax._text import counted, printable
from ocl_jax.data.files import File, is_archive_name, list_files
from ocl_jax.data.images import is_image_name
from ocl_jax.data.manifest import importers
from ocl_jax.data.manifest.layout import Layout
from ocl_jax.data.manifest.manifest import Division, Row
from ocl_jax.data.manifest.predictions import NothingCheckedError
from ocl_jax.data.naming import among_classes, is_undecodable, sort_names, unify_spellings
from ocl_jax.data.parts import LONE_PART
from ocl_jax.data.source import Origin
from ocl_jax.errors import UserError
from ocl_jax.learner import listing

_LONGEST_NAME = 255


def read(
    source: Path,
    model: Path,
    known: Sequence[str] = (),
    layout: Layout = listing.USUAL,
    *,
    test: bool = False,
) -> list[tuple[str, str]]:
    """Returns the path and the class name of each training image, and logs what it found.

    Args:
        source: A folder or a table.
        model: The model's folder, whose own images are left out.
        known: The model's classes.
        layout: The user's options.
        test: Take the test part instead, if there is one.
    """
    found, chosen = _rows(source, model, known, layout, test)
    meant = among_classes({row.label for row in chosen}, known if test else ())
    rows = [(row.file, meant[row.label]) for row in chosen]
    names = sort_names(unify_spellings((name for _, name in rows), known).values())
    for name in names:
        check_class_name(name, str(source))
    if test:
        part = f" in {found.origin.test}" if found.test else ""
        warnings = [line for line in found.origin.warnings if not line.endswith(LONE_PART)]
        origin = Origin(found.origin.layout, warnings=warnings)
        origin.log(str(source), f"{counted(len(rows), 'test image')}{part}")
    else:
        # The model holds out a share of the training images instead of taking a test part.
        unused = sorted(filter(None, (found.origin.test, *found.origin.unused)))
        dataclasses.replace(found.origin, unused=unused).announce(str(source), names, len(rows), 0)
    return [(_path(file, source), name) for file, name in rows]


def test_images(source: Path, model: Path, known: Sequence[str], layout: Layout) -> list[str]:
    """Returns the paths that `read` gives with `test`, and logs nothing."""
    return [_path(row.file, source) for row in _rows(source, model, known, layout, True)[1]]


def held_out(source: Path, model: Path, known: Sequence[str], layout: Layout) -> list[str]:
    """Returns the paths of the images that a folder or a table keeps from training."""
    if source.is_dir():
        return list(listing.held_out(source, model, layout))
    with contextlib.suppress(NothingCheckedError):
        found = importers.of_table(source, layout, model, known).held_out(layout)
        return [_path(file, source) for file in found]
    return []


def _rows(
    source: Path, model: Path, known: Sequence[str], layout: Layout, test: bool
) -> tuple[Division, list[Row]]:
    if test:  # Images that are labeled unknown are what the flag is tested on.
        layout = dataclasses.replace(layout, allow_classes=layout.allow_classes or "unknown")
    found = (_from_folder if source.is_dir() else _from_table)(source, model, known, layout)
    return found, [row for row in found.test if row.label] if test and found.test else found.train


def _from_folder(folder: Path, model: Path, known: Sequence[str], layout: Layout) -> Division:
    files, _ = list_files(folder, exclude=model)
    if not any(is_image_name(file.name) for file in files):
        raise listing.no_images(folder, _path(files[0], folder) if files else "")
    found = importers.of_folder(files, layout, known).divided(layout)
    if loose := [row.file for row in found.train if not row.label]:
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
        if child.is_dir() and child.name not in used and child.name[0] not in "._@#"
    ]
    return dataclasses.replace(found, origin=found.origin.with_warnings(*empty))


def _from_table(table: Path, model: Path, known: Sequence[str], layout: Layout) -> Division:
    if is_archive_name(table.name):
        raise UserError(f"{table} is an archive; unpack it, and give its folder")
    if is_image_name(table.name) or not table.is_file():
        raise UserError(f"{table} is neither a table nor a folder with a folder for each class")
    return importers.of_table(table, layout, model, known).divided(layout)


def _path(file: File, source: Path) -> str:
    """Returns a file's path, or the path at which a table says that a missing file is."""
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
