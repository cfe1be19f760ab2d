"""The 8x8 handwritten digits that come with scikit-learn."""

import numpy as np

from ocl_jax.data.labels.naming import numerals
from ocl_jax.data.sources.origin import Origin
from ocl_jax.data.sources.source import Pixels, Source


def read() -> Source:
    """Returns the digits, with every fifth image of each class as the test part."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    grey = np.rint(digits.images * 255 / 16).astype(np.uint8)
    images, labels = np.repeat(grey[..., None], 3, axis=-1), digits.target
    is_test = np.zeros(len(labels), bool)
    for label in range(10):
        is_test[np.flatnonzero(labels == label)[4::5]] = True
    train, test = ([Pixels("digits", images[rows], labels[rows])] for rows in (~is_test, is_test))
    return Source(numerals(10), train, test, Origin("scikit-learn's copy"))
