"""Features that were computed elsewhere, in NumPy files that are laid out like those of images."""

import dataclasses
import hashlib
from collections.abc import Sequence

import numpy as np

from ocl_jax.data import cache, copies
from ocl_jax.data.dataset import Dataset, Split
from ocl_jax.data.files import File
from ocl_jax.data.readers import npz
from ocl_jax.data.source import Origin
from ocl_jax.errors import UserError

NAME = "features"


def read(files: Sequence[File]) -> tuple[Dataset, Origin]:
    """Reads NumPy files of features `[N, d]` whole, as float32."""
    if not npz.matches(files):
        raise UserError("Features are read from .npz or .npy files, and the data path has none.")
    names, arrays, labels, origin = npz.labeled_arrays(files, _count)
    train, *test = (
        Split(_rows(a), x.astype(np.int32)) for a, x in zip(arrays, labels, strict=True)
    )
    splits = train, test[0] if test else Split(train.images[:0], train.labels[:0])
    if len({split.images.shape[1] for split in splits}) > 1:
        raise UserError(f"The rows of {arrays[0].name} and of {arrays[1].name} differ in length.")
    content = hashlib.sha256(b"".join(split.images.data for split in splits)).digest()
    fingerprint = cache.fingerprint(content, train.images.shape[1:], (s.labels for s in splits))
    origin = dataclasses.replace(origin, layout=f"{train.images.shape[1]:,} features an image")
    trained = set(copies.digests(train.images)) - {b""}
    fresh = [digest not in trained for digest in copies.digests(splits[1].images)]
    origin = origin.with_warnings(*copies.warnings_of(fresh.count(False), fresh.count(True)))
    tested = Split(splits[1].images[fresh], splits[1].labels[fresh])
    return Dataset(NAME, names, train, tested, fingerprint), origin


def _count(array: npz.Array) -> int:
    shape, dtype = array.header()
    if len(shape) != 2 or 0 in shape or dtype.kind not in "biuf":
        raise UserError(
            f"{array.name} is {dtype} of shape {shape}; features are numbers of shape (N, d)."
        )
    return shape[0]


def _rows(array: npz.Array) -> np.ndarray:
    with np.errstate(over="ignore"):
        rows = np.ascontiguousarray(array.load(), np.float32)
    if not np.isfinite(rows).all():
        raise UserError(f"{array.name} holds NaN or infinite values.")
    return rows
