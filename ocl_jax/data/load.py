"""Loads a data set by its name or from a path."""

import contextlib
import dataclasses
import hashlib
import os
import re
from pathlib import Path

import numpy as np

from ocl_jax.data import cache, catalog, download
from ocl_jax.data.dataset import Dataset, Split
from ocl_jax.data.decode import MAX_SIDE, TEST, TRAIN, decode
from ocl_jax.data.files import list_files, stamp_of
from ocl_jax.data.manifest import importers
from ocl_jax.data.manifest.grids import is_table_name
from ocl_jax.data.manifest.layout import Layout, options_of
from ocl_jax.data.naming import lookalike_warnings
from ocl_jax.data.readers import digits, features, layouts
from ocl_jax.data.source import NO_LABEL, Origin, reading
from ocl_jax.errors import MissingDataError, UserError

__all__ = ["load_dataset"]

_LABEL_ADVICE = (
    "put each image in a folder named after its class, or add a table with the columns path and "
    "label"
)


def load_dataset(
    name: str,
    path: str = "",
    *,
    image_size: int = 0,
    need_labels: bool = True,
    keep_copy: bool = True,
    **layout: str,
) -> Dataset:
    """Returns a data set, decoding it into the cache the first time.

    Each call logs one line with the layout, the parts, the classes and the counts that it found.

    Args:
        name: `digits`, `cifar10`, `cifar100`, `tiny_imagenet`, `svhn`, `stanford_cars`,
            `imagenet32`, `tfds:NAME`, `custom` for any images at `path`, or `features` for
            NumPy files there with a row of features in place of each image.
        path: A file or folder in any supported layout. Without it, the set is downloaded once.
        image_size: The side of the square to stretch the images to. With 0 they keep their size,
            which must then be the same for all; `stanford_cars` takes 224.
        need_labels: Whether to refuse images that have no label. Otherwise their label is -1.
        keep_copy: Whether the decoded copy of `custom` images stays in the cache. Otherwise it
            lasts only as long as this process uses it.
        **layout: For files that could be read in several ways, any of `table`, `image_column`,
            `label_column`, `part_column`, `train_part`, `test_part`, `ignore`, `allow_classes` and
            `no_label`. A refusal names the one that it needs.

    Raises:
        UserError: If the data is missing, damaged, or not what `name` says.

    Examples:
        >>> digits = load_dataset("digits")
        >>> digits.train.images.shape, digits.test.images.shape
        ((1442, 8, 8, 3), (355, 8, 8, 3))
    """
    entry, options = catalog.look_up(name), Layout(**{k: str(v) for k, v in layout.items()})
    if not 0 <= image_size <= MAX_SIDE:
        raise UserError(f"--config.data.image_size must be 0 to {MAX_SIDE}, not {image_size}.")
    size = image_size or entry.default_size
    # Asking for the size that the images have anyway must not make a second copy.
    size = 0 if size == entry.native_size else size
    if name == "digits" and not path:
        dataset, origin = _load_digits(size)
    elif name == features.NAME:
        if size:
            raise UserError("Features cannot be resized; leave --config.data.image_size out.")
        files, _ = list_files(_locate(name, path), cache.cache_dir())
        dataset, origin = features.read([f for f in files if not options.ignores(f.name)])
    else:
        location, keep_copy = _locate(name, path), keep_copy or name != "custom"
        dataset, origin = _load_files(name, location, size, need_labels, options, keep_copy)
    if need_labels:
        for part, split in (("training", dataset.train), ("test", dataset.test)):
            if count := np.count_nonzero(split.labels == NO_LABEL):
                raise UserError(
                    f"{count} of the {len(split.labels)} {part} images in {path or name} have no "
                    f"label; {_LABEL_ADVICE}, or leave them out with "
                    f"{options.flag('ignore', 'NAME')}."
                )
    if name in ("custom", features.NAME):
        origin = origin.with_warnings(*lookalike_warnings(dataset.class_names))
    counts = len(dataset.train.labels), len(dataset.test.labels)
    origin.announce(os.fspath(path) or name, dataset.class_names, *counts)
    return dataset


def _locate(name: str, path: str) -> Path:
    if not path:
        if name in ("custom", features.NAME):
            raise MissingDataError(f"The data set {name} has no images of its own;")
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


def _load_files(
    name: str, location: Path, size: int, need_labels: bool, layout: Layout, keep_copy: bool
) -> tuple[Dataset, Origin]:
    files, stamp = list_files(location, exclude=cache.cache_dir())
    pool, listed = name == "custom" and not need_labels, None
    entry = cache.entry_path(name, location, size, pool, options_of(layout))
    if name != "custom":  # A published set's classes are beyond doubt.
        layout = dataclasses.replace(layout, allow_classes=f"*,{layout.allow_classes}")
    if location.is_file() and is_table_name(location.name):
        listed = importers.of_table(location, layout, cache.cache_dir()).divided(layout)
        stamp += stamp_of(row.file for row in (*listed.train, *listed.test))
    with contextlib.ExitStack() as stack:

        def build() -> cache.Decoded:
            if listed:
                source = listed.source()
            else:
                source = layouts.read(name, location, files, stack, entry.parent, layout, pool)
            source = catalog.conform(name, source)
            if need_labels and not source.class_names:
                raise UserError(f"The images in {location} have no labels; {_LABEL_ADVICE}.")
            native = catalog.look_up(name).native_size
            blocks = decode(source, name, size, native, entry.with_suffix(".damaged.txt"))
            blocks = stack.enter_context(contextlib.closing(blocks))
            return source.class_names, source.origin, blocks

        loaded = cache.load_or_build(entry, name, stamp, build)
    if not keep_copy:  # Its mapping outlasts its name.
        with cache.writing(entry):
            entry.unlink(missing_ok=True)
    return loaded


def _load_digits(size: int) -> tuple[Dataset, Origin]:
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
    return Dataset("digits", source.class_names, train, test, fingerprint), source.origin
