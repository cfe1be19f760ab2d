"""Image files, labeled by the folders that they are in or by tables among them."""

import collections
import contextlib
import dataclasses
import re
from collections.abc import Iterable, Sequence

from ocl_jax._text import counted
from ocl_jax.data import naming, parts
from ocl_jax.data.files import File
from ocl_jax.data.images import is_image_name
from ocl_jax.data.labels import folder_tree, label_tables, table_files
from ocl_jax.data.labels.image_finder import ImageFinder
from ocl_jax.data.labels.label_columns import ROBOFLOW
from ocl_jax.data.labels.label_tables import Table
from ocl_jax.data.labels.labeling import Labeling
from ocl_jax.data.labels.table_files import TableError
from ocl_jax.data.source import Source
from ocl_jax.errors import UserError

# Hugging Face's and Roboflow's tables, which are the labels whatever the folders are called.
_DECLARED = ("metadata.csv", "metadata.jsonl", "metadata.parquet", ROBOFLOW)
_NAMED_AS_LABELS = re.compile("label|annotation|metadata|truth|^project-", re.IGNORECASE)
_LABEL_STUDIO = re.compile(r"project-.*\.json")
# Answers, a competition's or ours.
_NEVER_LABELS = re.compile(
    r"prediction|submission|(?<![a-z])solution|^(to_label|members)\.csv$", re.I
)
_LISTS = (".txt", ".lst", ".csv", ".json")


def matches(files: Sequence[File]) -> bool:
    """Returns whether there is any image file."""
    return any(is_image_name(file.name) for file in files)


def read(files: Sequence[File]) -> Source:
    """Reads the images that have labels, or all of them if none has."""
    return labeling_of(files).source()


def read_pool(files: Sequence[File]) -> Source:
    """Reads all training images, with such labels as can be understood."""
    plain = _by_folders(files, None)
    if not label_tables_among(files):
        return plain.source()
    try:
        found = labeling_of(files)
        listed = {file for file, _ in (*found.train, *found.test)}
        present = set(files)
        train = [example for example in found.train if example[0] in present]
        train += [(file, "") for file, _ in plain.train if file not in listed]
        test = [example for example in found.test if example[0] in present]
        return dataclasses.replace(found, train=train, test=test).source()
    except UserError as error:
        return plain.with_warnings(f"no table was read: {error}").source()


def label_tables_among(files: Sequence[File]) -> list[File]:
    """Returns the files that may be label tables."""
    return [
        file
        for file in files
        if file.base.lower() in _DECLARED
        or _LABEL_STUDIO.fullmatch(file.base)
        or (table_files.is_table_name(file.name) and not _NEVER_LABELS.search(file.base))
    ]


def labeling_of(files: Sequence[File], known: Sequence[str] | None = None) -> Labeling:
    """Returns each image's class and part.

    Args:
        files: All files below a folder.
        known: For a delivery to a model, the model's classes.
    """
    candidates = label_tables_among(files)
    declared = [file for file in candidates if file.base.lower() in _DECLARED]
    if tables := [table for table in _read_tables(declared, files) if not table.is_guess]:
        return _by_tables(tables, files)
    plain = _by_folders(files, known)
    if len({name for _, name in plain.train} - {""}) < 2:  # As in `images/` beside `train.csv`.
        tables = _read_tables(candidates, files)
        tables = [table for table in tables if not table.is_guess] or tables
        if tables:
            return _by_tables(tables, files)
        return plain.with_warnings(*(f"{file.name} gives no labels" for file in candidates[:1]))
    named = [f for f in candidates if parts.role_of(f.base) or _NAMED_AS_LABELS.search(f.base)]
    try:
        tables = [table for table in _read_tables(named, files) if not table.is_guess]
    except UserError as error:
        return plain.with_warnings(f"no table was read: {error}")
    if tables:
        found = _by_tables(tables, files)
        return plain if _agree(found, plain) else found
    unread = [f"{file.name} gives no labels, so the folders do" for file in named[:1]]
    others = (file for file in candidates if file not in named)
    return plain.with_warnings(*unread, *_contradictions(others, files, plain))


def _contradictions(tables: Iterable[File], files: Sequence[File], plain: Labeling) -> list[str]:
    """Returns a warning if one of these tables has other labels or parts than the folders."""
    for file in tables:
        with contextlib.suppress(UserError):  # Nothing says that it is meant as labels.
            found = [table for table in _read_tables([file], files) if not table.is_guess]
            if found and not _agree(_by_tables(found, files), plain):
                return [f"{file.name} has other labels or parts; to use those, give its path"]
    return []


def _by_folders(files: Sequence[File], known: Sequence[str] | None) -> Labeling:
    images = [file for file in files if is_image_name(file.name)]
    places = folder_tree.places({file.folder for file in images}, known)
    names = {folder: naming.class_name(place.name) for folder, place in places.items()}
    rows, left_out = [], collections.defaultdict(list)
    for file in files:
        place = places.get(file.folder)
        if place is None:
            continue
        if not is_image_name(file.name):
            left_out["files not named as images"].append(file)
        elif place.part is None:
            left_out["images outside every part"].append(file)
        elif place.name.strip() and not names[file.folder]:
            left_out[f"images in a folder called {naming.IGNORE}"].append(file)
        else:
            rows.append((place.part, file, names[file.folder]))
    if not rows:
        raise UserError(f"Every image is in a folder called {naming.IGNORE}.")
    warnings = [_left_out(what, found) for what, found in left_out.items()]
    warnings += _doubts(places)
    layout = "class folders" if any(name for _, _, name in rows) else "images without labels"
    found = Labeling.of(rows, layout, warnings)
    lists = (f.name for f in files if f.name.lower().endswith(_LISTS) and f.folder not in places)
    if not found.origin.train and (name := next(filter(_names_a_test_part, lists), None)):
        return found.with_warnings(f"{name} is not read, so any image that it lists is trained on")
    return found


def _names_a_test_part(name: str) -> bool:
    return parts.role_of(name.rpartition("/")[2]) in parts.HELD_OUT


def _doubts(places: dict[str, folder_tree.Place]) -> list[str]:
    """Returns a warning for each class's folder that may have been meant as something else."""
    names = sorted({place.name for place in places.values() if place.name})
    if len(names) == 1 and len(places) > 1 and not any(f.endswith(f"{names[0]}/") for f in places):
        return [f"{names[0]} is one class; if the folders in it are the classes, give its path"]
    if names == ["images"]:
        return ["images is the only class, so a label table may be missing"]
    inside = collections.defaultdict(set)
    for folder, place in places.items():
        below = f"/{folder}".partition(f"/{place.name}/")[2].split("/")
        if place.name and place.part is not None:
            inside[place.name].add(tuple(name for name in below if not parts.role_of(name)))
    first, *rest = inside.values() or [set()]
    if rest and len(first) > 1 and all(folders == first for folders in rest):
        return [f"{names[0]} and {names[1]} are classes, though they hold the same folders"]
    as_parts = (name for name in names if parts.ROLE_OF_WORD.get(name.lower(), "train") != "train")
    return [f"the folder {name} is a class, not a part" for name in as_parts]


def _read_tables(candidates: Sequence[File], files: Sequence[File]) -> list[Table]:
    """Reads the tables that label some of these images."""
    if not candidates:
        return []
    root = parts.shared_folder([file.name for file in files])
    finder, target = ImageFinder(lambda: files), label_tables.target_of(files)
    return [
        table
        for file in candidates
        for table in label_tables.read(table_files.grids(file), finder, target, file.folder, root)
        if table.missing < len(table.rows)
    ]


def _by_tables(tables: Sequence[Table], files: Sequence[File]) -> Labeling:
    labelers: dict[tuple[str, File], str] = {}
    for table in tables:
        for part, file, _ in table.rows:
            if (other := labelers.setdefault((part, file), table.name)) != table.name:
                raise TableError(
                    f"Both {other} and {table.name} label {file.name}; give the path of one."
                )
    names = list(dict.fromkeys(table.name for table in tables))
    more = f" and {counted(len(names) - 1, 'other table')}" if len(names) > 1 else ""
    found = label_tables.combine(tables, f"labels from {names[0]}{more},")
    listed = {file for _, file in labelers}
    unlisted = [file for file in files if is_image_name(file.name) and file not in listed]
    root = parts.shared_folder([file.name for file in files])
    roles = {file: parts.role_of(file.folder.removeprefix(root)) for file in unlisted}
    if unexpected := [file for file in unlisted if roles[file] not in parts.HELD_OUT]:
        return found.with_warnings(_left_out("images that no table labels", unexpected))
    if unlisted:
        held_out = f"{counted(len(unlisted), 'held-out image')} without labels"
        origin = dataclasses.replace(found.origin, unused=(*found.origin.unused, held_out))
        return dataclasses.replace(found, origin=origin)
    return found


def _agree(tables: Labeling, folders: Labeling) -> bool:
    """Returns whether tables only repeat the folders, by their names or by a number for each."""
    train = dict(folders.train)
    if any(file in train for file, _ in tables.test):
        return False
    pairs = {(name, train[file]) for file, name in tables.train if file in train}
    is_one_to_one = len(pairs) == len(dict(pairs)) == len({folder for _, folder in pairs})
    return is_one_to_one and all(name == folder or name.isdecimal() for name, folder in pairs)


def _left_out(what: str, files: Sequence[File]) -> str:
    return f"{what}, left out: {len(files):,}, such as {files[0].name}"
