"""Tells which reader a list of files needs."""

import contextlib
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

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
from ocl_jax.data.readers.files import File, open_archives
from ocl_jax.data.readers.source import Source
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
    name: str, path: Path, files: Sequence[File], stack: contextlib.ExitStack, scratch: Path
) -> Source:
    """Detects the layout of `files` and reads it.

    Archives are opened only when the loose files do not suffice.

    Args:
        name: The data set that the user asked for. It chooses among several in one folder.
        path: Where the files are, for error messages.
        files: The files on disk.
        stack: Keeps archives open while the result is in use.
        scratch: The folder for temporary files.
    """
    files = tfds.narrow(files, name.removeprefix("tfds:"))
    unpacked = functools.cache(lambda: open_archives(files, stack, scratch))
    own = _OFFICIAL.get(name)
    if own and own.matches(files):
        with contextlib.suppress(UserError):  # What is missing may still be packed.
            return own.read(files)
    if own and own.matches(unpacked()):
        return own.read(unpacked())
    for view in (lambda: files, unpacked):
        found = [other for other, reader in _OFFICIAL.items() if reader.matches(view())]
        if found and (own or len(found) > 1):
            remedy = f", not {name}." if own else "; name the one to read."
            raise UserError(f"{path} holds the files of {' and '.join(found)}{remedy}")
        for reader in (*(_OFFICIAL[other] for other in found), *_GENERAL):
            if reader.matches(view()):
                return reader.read(view())
    raise UserError(
        f"{path} holds no data set: expected official files, folders of images, .npz, Parquet or "
        "a prepared TFDS folder."
    )
