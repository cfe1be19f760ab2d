"""Finds the labels that are probably wrong."""

import numpy as np

from ocl_jax.learner.classifier.arrays import unit
from ocl_jax.learner.classifier.clusters import to_the_rest


def suspects(points: np.ndarray, labels: np.ndarray) -> list[tuple[int, int, float]]:
    """The points that are nearer to another class than to the rest of their own, the worst first.

    Returns:
        The row of each, that class, and by how much its cosine is larger.
    """
    if not len(labels):
        return []
    sums, rows = np.eye(labels.max() + 1)[labels].T @ points, np.arange(len(labels))
    cosines = np.where(sums.any(1), points @ unit(sums).T, -1)
    own = cosines[rows, labels] = to_the_rest(points, sums[labels])
    margins = (cosines.max(1) - own) * (np.bincount(labels)[labels] > 1)
    worst = np.argsort(-margins, kind="stable")[: np.sum(margins > 0)]
    return [(int(row), int(cosines[row].argmax()), float(margins[row])) for row in worst]
