"""Makes the manifest of a folder or a table, and checks it by the rules."""

import contextlib
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from ocl_jax.data import naming, parts
from ocl_jax.data.files import File, walk
from ocl_jax.data.images import is_image_name
from ocl_jax.data.manifest import exports, folders, rules, tables
from ocl_jax.data.manifest.finder import Finder
from ocl_jax.data.manifest.folders import Place
from ocl_jax.data.manifest.grids import grids
from ocl_jax.data.manifest.joining import Told, join, places_for_tables
from ocl_jax.data.manifest.layout import Layout
from ocl_jax.data.manifest.manifest import Division, Manifest, Row
from ocl_jax.errors import UserError


def of_table(path: Path, layout: Layout, exclude: Path, known: Collection[str] = ()) -> Manifest:
    """Returns the manifest of a table that the user has named.

    Args:
        path: The table. Its images are looked for beside it, in the working folder, and below it.
        layout: The user's options.
        exclude: A folder not to look in.
        known: The classes that a model has already.
    """
    if tables.SUBMISSION.match(path.name):
        raise UserError(f"{path} holds placeholder labels; give the training table instead")
    if not (readings := grids(File.at(path))):
        raise UserError(f"{path} is neither text nor named as a workbook; save it as CSV")
    if readings[0].is_opaque:
        raise UserError(f"{path} is not valid JSON, or no list with a record for each image")
    below = walk(path.parent, exclude, skip_closed=True)
    finder = Finder(lambda: (File(name, at) for name, at, _ in below), layout, path.parent)
    beside = (File(one.name, str(one)) for one in path.parent.glob("[Ss]ample*") if one.is_file())
    found = tables.columns_of(readings, finder, "", layout, tables.target_of(beside))
    told = Told.by([tables.read(c, finder, layout).guessed(layout) for c in found], layout)
    if not told.labelers:
        raise UserError(
            f"{path} needs a header row with the columns path and label, or "
            f"{layout.flag('label_column', 'NAME')}; if folders give the classes, give the folder "
            "that holds them and the list"
        )
    if not told.labels:
        raise UserError(f"{path} labels no image; fill in its label column")
    rules.check_labels(told.labels.values(), layout, known, are_cells=True)
    places = places_for_tables(told, [], {}, layout, is_explicit=True)
    return join(f"a label table with {told.labelers[0].labels_in_words()}", told, [], places)


def of_folder(
    files: Sequence[File], layout: Layout, known: Sequence[str] | None = None, *, pool: bool = False
) -> Manifest:
    """Returns the manifest of a folder, from its class folders, its tables and its lists.

    Args:
        files: All files below the folder.
        layout: The user's options.
        known: For a delivery to a model, the model's classes.
        pool: Whether images without a label are wanted too, and doubtful classes do no harm.
    """
    files_in_use = [file for file in files if not layout.ignores(file.name)]
    images = [file for file in files_in_use if is_image_name(file.name)]
    places, ambiguity = {}, None
    try:
        classed = {f for f in {file.folder for file in images} if _may_be_class(f, layout, pool)}
        places = folders.places(classed, layout, known)
    except UserError as error:  # It does not matter if tables give the labels.
        ambiguity = error
    trained = (p.label for p in places.values() if parts.role_of(p.part) not in parts.HELD_OUT)
    classes = places if len(set(trained) - {""}) > 1 else {}
    found = exports.tables_among(files, layout, bool(classes))
    told = Told.by(exports.with_guesses(found, classes, layout), layout)
    if by_tables := _tables_give_the_labels(told, classes, layout):
        places = places_for_tables(told, images, places, layout, bool(layout.table))
        importer = f"labels from {told.names()}, with {told.labelers[0].labels_in_words()}"
    elif ambiguity:
        raise ambiguity
    else:
        told = told.spelled_as(places, layout)
        has_labels = told.labels or any(place.label for place in places.values())
        importer = "class folders" if has_labels else "images without labels"
        importer += f", with {told.names()}" if told.tables else ""
        read = {table.name for table in found} | {file.name for file in images}
        others = [file for file in files_in_use if file.name not in read]
        told.left_out["files not named as images"] = [f.name for f in others if f.folder in places]
    manifest = join(importer, told, images, places, pool=pool)
    if not manifest.rows:
        raise UserError("Every image is ignored, or in a folder whose name means no label.")
    if pool:
        return manifest
    chosen = manifest.divided(layout)
    in_use = [*chosen.train, *chosen.test]
    exports.require_used(told.tables, {row.file for row in in_use}, layout)
    if not by_tables:
        rules.check_folders(in_use, places, layout, known or ())
    if not (chosen.test or layout.table or chosen.origin.train) and (by_tables or has_labels):
        exports.require_no_test_list(files, found, layout)
    rules.check_labels((row.label for row in in_use), layout, known or (), are_cells=by_tables)
    return manifest


def of_pool(files: Sequence[File]) -> Division:
    """Returns all images that may be trained on, with their labels if those can be understood."""
    tested = held_out_among(files, Layout())
    images = [file for file in files if is_image_name(file.name)]
    for some in (files, images):  # Without the tables, if those cannot be understood.
        with contextlib.suppress(UserError):
            found = of_folder(some, Layout(), pool=True).divided(Layout())
            if found.source() and not any(row.file in tested for row in found.train):
                return found
    rows = [Row(file, "", "") for file in images if file not in tested]
    return Manifest("images without labels", rows).divided(Layout())


def held_out_among(files: Sequence[File], layout: Layout) -> dict[File, str]:
    """Returns the part of each image that folders or tables keep from training."""
    images, told = [file for file in files if is_image_name(file.name)], Told()
    with contextlib.suppress(UserError):  # An unlabeled folder needs no table.
        told = Told.by(exports.tables_among(files, layout, False), layout, with_labels=False)
    by_folder = folders.parts_of({file.folder for file in images}, layout)
    places = {folder: Place(part, "") for folder, part in by_folder.items()}
    return join("", told, images, places).held_out(layout)


def _may_be_class(folder: str, layout: Layout, pool: bool) -> bool:
    """Returns whether no folder of a path means no label. A pool lacks only what is ignored."""
    names = [naming.tidy(name) for name in folder.split("/")[:-1]]
    return not any(
        n.casefold() == naming.IGNORE if pool else layout.means_no_label(n) for n in names
    )


def _tables_give_the_labels(told: Told, classes: Mapping[str, Place], layout: Layout) -> bool:
    """Returns whether tables outrank the folders, given the meaning of any class folders."""
    tested = {
        f for f in told.labels if any(parts.role_of(p) in parts.HELD_OUT for p in told.parts[f])
    }
    if not classes or len(tested) == len(told.labels):
        return bool(told.labelers) and not classes
    if layout.table or any(exports.is_exported(table.name) for table in told.labelers):
        return True
    are_meant = layout.label_column or all(map(exports.is_named_as_labels, told.labelers))
    of_folders = {parts.role_of(classes[f.folder].part) for f in tested if f.folder in classes}
    say_more = told.aliases(classes) is None or not of_folders <= set(parts.HELD_OUT)
    return bool(are_meant and say_more)
