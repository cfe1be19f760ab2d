"""Image files in a folder for each class, with or without `train` and `test` folders above."""

import collections
import logging
import unicodedata
from collections.abc import Iterator, Sequence

from ocl_jax.data.images import is_image_name
from ocl_jax.data.readers.files import File
from ocl_jax.data.readers.naming import TEST_PARTS, part_of, sort_names
from ocl_jax.data.readers.source import NO_LABEL, Encoded, Source
from ocl_jax.errors import UserError

# An image, and the folders that lead to it and have not been given a meaning yet.
_Image = tuple[File, tuple[str, ...]]


def matches(files: Sequence[File]) -> bool:
    """Returns whether there is any image file."""
    return any(is_image_name(file.name) for file in files)


def read(files: Sequence[File]) -> Source:
    """Reads the images. Those outside every class folder have no label."""
    # macOS stores accents decomposed, so one class could otherwise have two spellings.
    images = [
        (file, tuple(unicodedata.normalize("NFC", file.name).split("/")[:-1]))
        for file in files
        if is_image_name(file.name)
    ]
    train, test = _train_and_test(_unwrap(images))
    _warn_of_other_files(files, images)
    names = sort_names(folders[0] for _, folders in train if folders)
    index = {name: number for number, name in enumerate(names)}
    if unknown := sort_names(f[0] for _, f in test if f and f[0] not in index):
        raise UserError(
            f"{len(unknown)} test classes have no training folder, such as {unknown[0]!r}."
        )

    def part(members: list[_Image]) -> Iterator[Encoded]:
        return (file.as_image(index[f[0]] if f else NO_LABEL) for file, f in members)

    return Source(names, part(train), part(test))


def _unwrap(images: list[_Image]) -> list[_Image]:
    """Drops the leading folders that all images share, such as an archive's own."""
    while all(folders and folders[0] == images[0][1][0] for _, folders in images):
        images = [(file, folders[1:]) for file, folders in images]
    return images


def _train_and_test(images: list[_Image]) -> tuple[list[_Image], list[_Image]]:
    groups = collections.defaultdict(list)
    for file, folders in images:
        if folders:
            groups[folders[0]].append((file, folders[1:]))
    parts = {name: part_of(name) for name in groups}

    def nested(part: str) -> list[str]:
        return [name for name in groups if parts[name] == part and any(f for _, f in groups[name])]

    # "train" is also a class, of CIFAR-100 for one, so the word alone does not make a part.
    only_parts = "train" in parts.values() and all(parts.values())
    if not (only_parts or (nested("train") and any(map(nested, TEST_PARTS)))):
        return images, []
    train = nested("train") or [name for name in groups if parts[name] == "train"]
    test = next(filter(None, map(nested, TEST_PARTS)), [])
    for names in (train, test):
        if len(names) > 1:
            raise UserError(f"The folders {names[0]} and {names[1]} claim the same part; keep one.")
    if unused := len(images) - sum(len(groups[name]) for name in train + test):
        logging.getLogger(__name__).warning(
            "Left out %d images that are not in %s.", unused, " or ".join(train + test)
        )
    return _unwrap_part(groups, train), _unwrap_part(groups, test)


def _unwrap_part(groups: dict[str, list[_Image]], names: list[str]) -> list[_Image]:
    """Returns the images of the named folder, if any. Unpacking often doubles it: `test/test`."""
    members = groups[names[0]] if names else []
    if all(folders[:1] == (names[0],) for _, folders in members):
        return [(file, folders[1:]) for file, folders in members]
    return members


def _warn_of_other_files(files: Sequence[File], images: list[_Image]) -> None:
    folders = {file.folder for file, _ in images}
    others = [f.name for f in files if f.folder in folders and not is_image_name(f.name)]
    if others:
        logging.getLogger(__name__).warning(
            "Left out %d files that are not named as images, such as %s.", len(others), others[0]
        )
