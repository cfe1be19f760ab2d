"""Fits a head to the remembered features. `docs/model_folder.md` explains how."""

import numpy as np
import scipy

from ocl_jax.learner.classifier import candidates, clusters
from ocl_jax.learner.classifier.grouping import Grouping, group
from ocl_jax.learner.classifier.head import SHARPNESS, Head

_MOST_LANDMARKS = 2000
_RIDGE = 0.3


def fit(labeled: np.ndarray, labels: np.ndarray, unlabeled: np.ndarray, classes: int) -> Head:
    """Fits a head for this many classes. The arguments are those of `group`."""
    found = group(labeled, labels, unlabeled, classes)
    proxies, weights = found.proxies, np.minimum(found.weights, 1)
    nearest = np.pad(weights, [(0, 0), (0, 1)]).argmax(1)  # There may be no proxy at all.
    landmarks = found.points[clusters.evenly(nearest, _MOST_LANDMARKS)]
    # Without one convincing group, they are likely all parts of known classes.
    trusted = candidates.any_convinces(candidates.candidates(found, labels, classes))
    return Head(
        centre=found.centre.astype(np.float32),
        metric=found.metric,
        proxies=proxies[:classes],
        novel=proxies[classes:],
        trusted=np.full(len(proxies) - classes, trusted),
        landmarks=landmarks,
        weights=_kernel_regression(found, landmarks).astype(np.float32),
    )


def _kernel_regression(found: Grouping, landmarks: np.ndarray) -> np.ndarray:
    """Ridge regression from the kernel at the landmarks to each image's shares (Nystrom's)."""

    def kernel(points: np.ndarray) -> np.ndarray:
        return np.exp(SHARPNESS * (points @ landmarks.T - 1), dtype=np.float64)

    gram = _RIDGE * kernel(landmarks) + 1e-4 * np.eye(len(landmarks))
    sums = np.zeros((len(landmarks), found.weights.shape[1]))
    for start in range(0, len(found.points), _MOST_LANDMARKS):
        values = kernel(found.points[start : start + _MOST_LANDMARKS])
        weights = found.weights[start : start + _MOST_LANDMARKS]
        scaled = values * np.sqrt(weights.sum(1, keepdims=True))
        gram += scaled.T @ scaled
        sums += values.T @ weights
    return scipy.linalg.cho_solve(scipy.linalg.cho_factor(gram), sums)
