"""The steps of a prediction, for NumPy's arrays and for JAX's.

A model folder is fitted and predicts in NumPy, so that nothing has to compile. An export traces the
same code with JAX.
"""

from typing import Any

import jax
import numpy as np

Array = Any


def unit(x: Array) -> Array:
    """Scales each row to length 1. A zero row stays zero."""
    xp = x.__array_namespace__()
    return x / xp.sqrt(xp.maximum((x * x).sum(-1, keepdims=True), 1e-18))


def largest(x: Array, count: int) -> tuple[Array, Array]:
    """The `count` largest entries of each row of `[N, M]` in descending order, and their places."""
    if not isinstance(x, np.ndarray):
        return jax.lax.top_k(x, count)
    places = np.argsort(-x, axis=1, kind="stable")[:, :count]
    return np.take_along_axis(x, places, 1), places


def sums_by_label(points: np.ndarray, labels: np.ndarray, classes: int) -> np.ndarray:
    """`[classes, d]`, the sum of each class's rows of `[N, d]`."""
    sums = np.zeros((classes, points.shape[1]), points.dtype)
    np.add.at(sums, labels, points)
    return sums
