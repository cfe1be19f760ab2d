"""Tells which reader a list of files needs."""

import contextlib
import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from ocl_jax.data import parts, text
from ocl_jax.data.files import File, is_archive_name, open_archives
from ocl_jax.data.images import is_image_name
from ocl_jax.data.readers import (
    cifar,
    folders,
    imagenet32,
    npz,
    parquet,
    stanford_cars,
    svhn,
    tfds,
    tiny_imagenet,
)
from ocl_jax.data.source import Source
from ocl_jax.errors import UserError


class _Reader(Protocol):
    def matches(self, files: Sequence[File]) -> bool: ...
    def read(self, files: Sequence[File]) -> Source: ...


# The layouts that belong to one data set, by its name.
_OFFICIAL: dict[str, _Reader] = {
    "cifar10": cifar.CIFAR10,
    "cifar100": cifar.CIFAR100,
    "tiny_imagenet": tiny_imagenet,
    "svhn": svhn,
    "stanford_cars": stanford_cars,
    "imagenet32": imagenet32,
}
# The layouts that can hold any data set, in the order in which they are tried.
_GENERAL: tuple[_Reader, ...] = (tfds, parquet, npz, folders)


def read(
    name: str,
    path: Path,
    files: Sequence[File],
    stack: contextlib.ExitStack,
    scratch: Path,
    need_labels: bool,
) -> Source:
    """Detects the layout of `files` and reads it.

    Args:
        name: The data set that the user asked for. It chooses among several in one folder.
        path: Where the files are, for error messages.
        files: The files on disk.
        stack: Keeps archives open while the result is in use.
        scratch: The folder for temporary files.
        need_labels: Whether only the images that a label table lists are wanted.
    """
    reader, files = _detect(
        name, path, tfds.narrow(files, name.removeprefix("tfds:")), stack, scratch
    )
    is_pool = reader is folders and not need_labels
    source = folders.read_pool(files) if is_pool else reader.read(files)
    encodings = sorted({f.name_encoding for f in files if not text.is_utf8(f.name_encoding)})
    warnings = (f"the names in an archive were read as {encoding}" for encoding in encodings)
    return dataclasses.replace(source, origin=source.origin.with_warnings(*warnings))


def _detect(
    name: str, path: Path, files: Sequence[File], stack: contextlib.ExitStack, scratch: Path
) -> tuple[_Reader, Sequence[File]]:
    """Returns the reader and its files. Archives are opened only if loose files do not suffice."""
    unpacked = functools.cache(lambda: open_archives(files, stack, scratch))
    own = _OFFICIAL.get(name)
    if own and own.matches(files):
        with contextlib.suppress(UserError):  # What is missing may still be packed.
            own.read(files)
            return own, files
    if own and own.matches(unpacked()):
        return own, unpacked()
    for view in (unpacked,) if _trains_on_an_archive(files) else (lambda: files, unpacked):
        found = [other for other, reader in _OFFICIAL.items() if reader.matches(view())]
        if found and (own or len(found) > 1):
            remedy = f", not {name}." if own else "; name the one to read."
            raise UserError(f"{path} holds the files of {' and '.join(found)}{remedy}")
        for reader in (*(_OFFICIAL[other] for other in found), *_GENERAL):
            if reader.matches(view()):
                return reader, view()
    raise UserError(
        f"{path} holds no data set: expected official files, folders of images, a label table, "
        ".npz, Parquet or a prepared TFDS folder."
    )


def _trains_on_an_archive(files: Sequence[File]) -> bool:
    """Returns whether `train.zip` lies beside no images but stray ones and a test part."""
    packed = [file for file in files if not file.folder and is_archive_name(file.name)]
    loose = (file for file in files if file.folder and is_image_name(file.name))
    return (
        any(parts.role_of(file.name) == parts.TRAIN for file in packed)
        and not any(reader.matches(files) for reader in _GENERAL if reader is not folders)
        and all(parts.role_of(file.name.partition("/")[0]) in parts.HELD_OUT for file in loose)
    )
