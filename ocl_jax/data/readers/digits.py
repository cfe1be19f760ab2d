"""The 8x8 handwritten digits that come with scikit-learn.

The label is the digit. Every fifth image of a class is a test image, which leaves 1,442 training
images and 355 test images.
"""

import importlib.metadata

import numpy as np

from ocl_jax.data.naming import numerals
from ocl_jax.data.source import Origin, Pixels, Source

_FILE = "sklearn/datasets/data/digits.csv.gz"


def read() -> Source:
    """Returns the digits, with every fifth image of each class as the test part."""
    # Its loader would import pandas and much of SciPy, which takes seconds.
    file = importlib.metadata.distribution("scikit-learn").locate_file(_FILE)
    table = np.loadtxt(str(file), delimiter=",", dtype=np.int64)
    grey = np.rint(table[:, :-1].reshape(-1, 8, 8) * 255 / 16).astype(np.uint8)
    images, labels = np.repeat(grey[..., None], 3, axis=-1), table[:, -1]
    is_test = np.zeros(len(labels), bool)
    for label in range(10):
        is_test[np.flatnonzero(labels == label)[4::5]] = True
    train, test = ([Pixels("digits", images[rows], labels[rows])] for rows in (~is_test, is_test))
    return Source(numerals(10), train, test, Origin("scikit-learn's copy"))
