"""Tells which reader a list of files needs."""

import contextlib
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from ocl_jax.data import parts
from ocl_jax.data.files import File, is_archive_name, open_archives
from ocl_jax.data.images import is_image_name
from ocl_jax.data.manifest import importers, rules
from ocl_jax.data.manifest.layout import Layout, options_of
from ocl_jax.data.readers import (
    cifar,
    imagenet32,
    npz,
    parquet,
    stanford_cars,
    svhn,
    tfds,
    tiny_imagenet,
)
from ocl_jax.data.source import OtherDataError, Source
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
# The layouts that can hold any data set, in the order in which they are tried before image files.
_GENERAL: tuple[_Reader, ...] = (tfds, parquet, npz)


def read(
    name: str,
    path: Path,
    files: Sequence[File],
    stack: contextlib.ExitStack,
    scratch: Path,
    layout: Layout,
    pool: bool,
) -> Source:
    """Detects the layout of `files` and reads it.

    Args:
        name: The data set that the user asked for. It chooses among several in one folder.
        path: Where the files are, for error messages.
        files: The files on disk.
        stack: Keeps archives open while the result is in use.
        scratch: The folder for temporary files.
        layout: The user's options.
        pool: Whether image files without a label are wanted too.
    """
    files = tfds.narrow(files, name.removeprefix("tfds:"))
    kept = [file for file in files if is_image_name(file.name) or not layout.ignores(file.name)]
    reader, files = _detect(name, path, kept, stack, scratch, bool(layout.table))
    if reader is None:
        found = (
            importers.of_pool(files) if pool else importers.of_folder(files, layout).divided(layout)
        )
        return found.source()
    source = reader.read([file for file in files if not layout.ignores(file.name)])
    if options := options_of(layout).keys() - {"ignore", "allow_classes", "no_label"}:
        raise UserError(
            f"{layout.prefix}{min(options)} is for image files, but {path} holds "
            f"{source.origin.layout}."
        )
    return rules.labeled_only(source, layout) if name == "custom" and not pool else source


def _detect(
    name: str,
    path: Path,
    files: Sequence[File],
    stack: contextlib.ExitStack,
    scratch: Path,
    has_table: bool,
) -> tuple[_Reader | None, Sequence[File]]:
    """Returns the reader, or None for image files, and its files.

    Archives are opened only if loose files do not suffice.
    """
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
            raise OtherDataError(f"{path} holds the files of {' and '.join(found)}{remedy}")
        for reader in (*(_OFFICIAL[other] for other in found), *_GENERAL):
            if reader.matches(view()) and not has_table:
                return reader, view()
        if any(is_image_name(file.name) for file in view()):
            return None, view()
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
        and not any(reader.matches(files) for reader in _GENERAL)
        and all(parts.role_of(file.name.partition("/")[0]) in parts.HELD_OUT for file in loose)
    )
