"""SVHN's cropped digits, in the official MATLAB files `train_32x32.mat` and `test_32x32.mat`.

The label is the digit, so the stored label 10 becomes 0. `extra_32x32.mat` is not downloaded; to
read it, give that file as the path.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from ocl_jax.data.files import File, find_one
from ocl_jax.data.naming import numerals
from ocl_jax.data.source import Pixels, Source, reading
from ocl_jax.errors import UserError

_TRAIN, _TEST, _EXTRA = (f"{part}_32x32.mat" for part in ("train", "test", "extra"))


def matches(files: Sequence[File]) -> bool:
    """Returns whether any of the three official files is there."""
    return any(file.base in (_TRAIN, _TEST, _EXTRA) for file in files)


def read(files: Sequence[File]) -> Source:
    """Reads the set. The extra images are the training part only when that file is absent."""
    train = find_one(files, _TRAIN) or find_one(files, _EXTRA)
    if train is None:
        raise UserError(f"SVHN is incomplete: {_TRAIN} not found.")
    test = find_one(files, _TEST)
    return Source(numerals(10), _images(train), _images(test) if test else ())


def _images(file: File) -> Iterator[Pixels]:
    import scipy.io

    with reading(file.name), file.open() as stream:
        content = scipy.io.loadmat(stream, variable_names=("X", "y"))
        images, labels = content["X"], content["y"].reshape(-1).astype(np.int64)
        if images.ndim == 3:  # MATLAB drops a last axis of length 1.
            images = images[..., None]
        if images.dtype != np.uint8 or images.shape[2:] != (3, len(labels)):
            raise ValueError(f"{len(labels)} labels for {images.dtype} X of shape {images.shape}")
        if not np.isin(labels, range(11)).all():
            raise ValueError("it has labels outside 1 to 10")
    yield Pixels(file.name, images.transpose(3, 0, 1, 2), labels % 10)  # Digit 0 is stored as 10.
