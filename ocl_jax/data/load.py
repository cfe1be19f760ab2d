"""Loads a data set by its name or from a path."""

import contextlib
import hashlib
import os
import re
from pathlib import Path

import numpy as np

from ocl_jax.data import cache, catalog, download
from ocl_jax.data.dataset import Dataset, Split
from ocl_jax.data.decode import MAX_SIDE, TEST, TRAIN, decode
from ocl_jax.data.readers import digits, layouts
from ocl_jax.data.readers.files import list_files
from ocl_jax.data.readers.source import NO_LABEL, reading
from ocl_jax.errors import UserError

__all__ = ["load_dataset"]

_LABEL_ADVICE = "put each image in a folder named after its class, or store a label for it"


def load_dataset(
    name: str, path: str = "", *, image_size: int = 0, need_labels: bool = True
) -> Dataset:
    """Returns a data set, decoding it into the cache the first time.

    Args:
        name: `digits`, `cifar10`, `cifar100`, `tiny_imagenet`, `svhn`, `stanford_cars`,
            `imagenet32`, `tfds:NAME`, or `custom` for any data at `path`.
        path: A file or folder in any supported layout. Without it, the set is downloaded once.
        image_size: The side of the square to stretch the images to. With 0 they keep their size,
            which must then be the same for all; `stanford_cars` takes 224.
        need_labels: Whether to refuse images that have no label. Otherwise their label is -1.

    Raises:
        UserError: If the data is missing, damaged, or not what `name` says.

    Example:
        >>> digits = load_dataset("digits")
        >>> digits.train.images.shape, digits.test.images.shape
        ((1442, 8, 8, 3), (355, 8, 8, 3))
    """
    entry = catalog.look_up(name)
    if not 0 <= image_size <= MAX_SIDE:
        raise UserError(f"--config.data.image_size must be 0 to {MAX_SIDE}, not {image_size}.")
    if name == "digits" and not path:
        return _load_digits(image_size)
    size = image_size or entry.default_size
    # Asking for the size that the images have anyway must not make a second copy.
    size = 0 if size == entry.native_size else size
    dataset = _load_files(name, _locate(name, path), size, need_labels)
    if need_labels:
        for part, split in (("training", dataset.train), ("test", dataset.test)):
            if count := np.count_nonzero(split.labels == NO_LABEL):
                raise UserError(
                    f"{count} of the {len(split.labels)} {part} images in {path or name} have no "
                    f"label; {_LABEL_ADVICE}."
                )
    return dataset


def _locate(name: str, path: str) -> Path:
    if not path:
        if name == "custom":
            raise UserError("The data set custom needs --config.data.path.")
        if name.startswith(catalog.TFDS_PREFIX):
            return download.prepare_tfds(name)
        return download.fetch(name, catalog.look_up(name).downloads)
    if re.match(r"\w{2,}://", os.fspath(path)):
        raise UserError(f"{path} is not a local path; copy the data to this machine first.")
    with reading(path):
        location = Path(path).expanduser().absolute()
        if not location.exists():
            raise UserError(f"The data path {path} does not exist.")
        # A link to a file keeps its own name, which tells the format.
        return (
            location.resolve() if location.is_dir() else location.parent.resolve() / location.name
        )


def _load_files(name: str, location: Path, size: int, need_labels: bool) -> Dataset:
    files, stamp = list_files(location, exclude=cache.cache_dir())
    entry = cache.entry_path(name, location, size)
    with contextlib.ExitStack() as stack:

        def build() -> cache.Decoded:
            source = catalog.conform(name, layouts.read(name, location, files, stack, entry.parent))
            if need_labels and not source.class_names:
                raise UserError(f"The images in {location} have no labels; {_LABEL_ADVICE}.")
            native = catalog.look_up(name).native_size
            blocks = decode(source, name, size, native, entry.with_suffix(".damaged.txt"))
            return source.class_names, stack.enter_context(contextlib.closing(blocks))

        return cache.load_or_build(entry, name, stamp, build)


def _load_digits(size: int) -> Dataset:
    """Builds the digits in memory, so that the first run needs no writable cache."""
    source = digits.read()
    blocks = list(decode(source, "digits", size, native=0, report=Path(os.devnull)))
    train, test = (
        Split(
            np.concatenate([block.images for block in blocks if block.part == part]),
            np.concatenate([block.labels for block in blocks if block.part == part]),
        )
        for part in (TRAIN, TEST)
    )
    pixels = hashlib.sha256(train.images.tobytes() + test.images.tobytes()).digest()
    fingerprint = cache.fingerprint(pixels, train.images.shape[1:], (train.labels, test.labels))
    return Dataset("digits", source.class_names, train, test, fingerprint)
