"""Tiny-ImageNet. Its validation images are the test part, since its test images have no labels.

The official files are `wnids.txt`, `train/`, and `val/` with `val_annotations.txt` or moved into
class folders. The classes are numbered by their sorted WordNet ids.
"""

from collections.abc import Sequence

from ocl_jax.data.files import File, find_one
from ocl_jax.data.images import is_image_name
from ocl_jax.data.source import Source
from ocl_jax.errors import UserError

_WNIDS, _ANNOTATIONS = "wnids.txt", "val_annotations.txt"


def matches(files: Sequence[File]) -> bool:
    """Returns whether the class list or the validation labels are there."""
    return any(file.base in (_WNIDS, _ANNOTATIONS) for file in files)


def read(files: Sequence[File]) -> Source:
    """Reads the set, also when its validation images were moved into class folders."""
    wnids, annotations = find_one(files, _WNIDS), find_one(files, _ANNOTATIONS)
    root = wnids.folder if wnids else annotations.folder.removesuffix("val/") if annotations else ""
    train, validation = (_in_folders(files, f"{root}{part}/") for part in ("train", "val"))
    if not train:
        raise UserError(f"Tiny-ImageNet is incomplete: no images in {root}train/.")
    if annotations:
        validation = _annotated([file for file, _ in validation], annotations)
    elif any(wnid == "images" for _, wnid in validation):
        raise UserError(f"Tiny-ImageNet is incomplete: {root}val/{_ANNOTATIONS} not found.")

    names = tuple(sorted(set(wnids.lines() if wnids else (wnid for _, wnid in train))))
    index = {name: number for number, name in enumerate(names)}
    for file, wnid in (*train, *validation):
        if wnid not in index:
            raise UserError(f"{file.name} is of class {wnid!r}, which Tiny-ImageNet does not list.")
    return Source(
        names,
        (file.as_image(index[wnid]) for file, wnid in train),
        (file.as_image(index[wnid]) for file, wnid in validation),
    )


def _in_folders(files: Sequence[File], folder: str) -> list[tuple[File, str]]:
    return [
        (file, file.name.removeprefix(folder).partition("/")[0])
        for file in files
        if file.name.startswith(folder) and is_image_name(file.name)
    ]


def _annotated(images: Sequence[File], annotations: File) -> list[tuple[File, str]]:
    rows = [line.split() for line in annotations.lines()]
    wnids = {row[0]: row[1] for row in rows if len(row) > 1}
    by_base = {file.base: file for file in images}
    if missing := sorted(wnids.keys() - by_base.keys()):
        raise UserError(
            f"{annotations.name} lists {len(missing)} missing images, such as {missing[0]}."
        )
    if unlisted := sorted(by_base.keys() - wnids.keys()):
        raise UserError(f"{annotations.name} has no line for {unlisted[0]}.")
    return [(by_base[base], wnids[base]) for base in sorted(wnids)]
