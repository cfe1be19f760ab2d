"""Downsampled ImageNet (Chrabaszcz et al., 2017), as pickles or as `.npz` batches.

The official files are `train_data_batch_*`, of which any will do, and `val_data`, which is the
test part. The label is the official number less one.
"""

import re
from collections.abc import Iterator, Sequence

import numpy as np

from ocl_jax.data.files import File, find_one
from ocl_jax.data.naming import numerals
from ocl_jax.data.readers.pickles import read_pickle
from ocl_jax.data.readers.planar import from_planes
from ocl_jax.data.source import OFFICIAL_FILES, Pixels, Source, reading
from ocl_jax.errors import UserError

_BATCH = re.compile(r"train_data_batch_(\d+)(\.npz)?")
_BATCHES = 10
_LABELS = range(1, 1001)


def matches(files: Sequence[File]) -> bool:
    """Returns whether a training or validation batch is there."""
    return any(_BATCH.fullmatch(file.base) or file.base == "val_data" for file in files)


def read(files: Sequence[File]) -> Source:
    """Reads the training batches that are there, and the validation images as the test part."""
    batches = {int(found[1]): file for file in files if (found := _BATCH.fullmatch(file.base))}
    if not batches:
        raise UserError("ImageNet-32 is incomplete: no train_data_batch_* file found.")
    origin = OFFICIAL_FILES
    if len(batches) < _BATCHES:
        origin = origin.with_warnings(f"only {len(batches)} of the {_BATCHES} training batches")
    test = find_one(files, "val_data.npz") or find_one(files, "val_data")
    train = [batches[number] for number in sorted(batches)]
    return Source(numerals(len(_LABELS)), _images(train), _images([test] if test else []), origin)


def _images(files: Sequence[File]) -> Iterator[Pixels]:
    for file in files:
        with reading(file.name):
            yield _batch(file)


def _batch(file: File) -> Pixels:
    if not file.name.endswith(".npz"):
        batch = read_pickle(file)
        return from_planes(file.name, batch["data"], batch["labels"], _LABELS)
    with file.open() as stream, np.lib.npyio.NpzFile(stream, allow_pickle=False) as arrays:
        return from_planes(file.name, arrays["data"], arrays["labels"], _LABELS)
