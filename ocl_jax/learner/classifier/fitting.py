"""Fits a head to the remembered features. `docs/own_images.md` explains and measures it.

As in OpenACL, classes and novel groups both have proxies, and k-means moves them. The unlabeled
images then count towards their class's proxy, and show which directions vary within a class.
"""

import math

import numpy as np

from ocl_jax.learner.classifier import clusters
from ocl_jax.learner.classifier.clusters import unit
from ocl_jax.learner.classifier.head import Head

_LABEL_WEIGHT = 6.0  # In unlabeled images.
_SHRINKAGE = 1.0
_PASSES = 3
_CENTRE_PRIOR = 10  # Keeps the centre of a few images from being one of their classes.


def fit(labeled: np.ndarray, labels: np.ndarray, unlabeled: np.ndarray, classes: int) -> Head:
    """Fits a head for this many classes to features `[N, d]`, their labels, and `[M, d]`."""
    features, count = unit(np.concatenate([labeled, unlabeled])), len(labeled)
    centre = features.sum(0) / (len(features) + _CENTRE_PRIOR)
    denoising = _denoising(features - centre)
    features = (features - centre) @ denoising
    known = np.eye(classes, dtype=np.float32)[labels] * _LABEL_WEIGHT
    metric = _local_metric(features)
    for _ in range(_PASSES):
        points = unit(features @ metric)
        points = clusters.smoothed(points) if len(unlabeled) else points
        anchors = known.T @ points[:count]
        # With the labeled points too, since a class may have several dense places.
        taken = np.concatenate([unit(anchors), points[:count]])
        novel = clusters.find_novel(points[count:], taken)
        shares = clusters.shares(points[count:], anchors, np.concatenate([unit(anchors), novel]))
        weights = np.concatenate([np.pad(known, [(0, 0), (0, len(novel))]), shares])
        metric = _within_groups_metric(features, weights)
    proxies = unit(weights.T @ unit(features @ metric)).astype(np.float32)
    return Head(centre.astype(np.float32), denoising @ metric, proxies[:classes], proxies[classes:])


def threshold(scores: np.ndarray, false_alarm_rate: float) -> tuple[float, float | None]:
    """The score below which an image is unknown, from held-out images' scores, and its true rate.

    A new image of a known class falls below the k-th lowest of n scores with a chance of
    k / (n + 1). Too few scores cannot give a rate as low as the one asked for.

    >>> threshold(np.array([0.7, 0.5, 0.8]), 0.05)
    (0.49995, 0.25)
    """
    if not len(scores) or not false_alarm_rate:
        return 0.0, None
    rank = max(1, math.floor(false_alarm_rate * (len(scores) + 1) + 1e-9))
    # A little lower, so that rounding cannot decide about the held-out image itself.
    return 0.9999 * float(np.sort(scores)[rank - 1]), rank / (len(scores) + 1)


def _denoising(features: np.ndarray) -> np.ndarray:
    """Plays down the directions in which the images hardly vary at all."""
    values, vectors = _spectrum(features.T @ features, len(features))
    return (vectors * values / (values + _SHRINKAGE)).astype(np.float32)


def _local_metric(features: np.ndarray) -> np.ndarray:
    """Plays down the directions in which neighbours differ."""
    if len(features) <= 3 * clusters.NEIGHBORS:
        return np.eye(features.shape[1], dtype=np.float32)
    offsets = features - clusters.neighbors(unit(features)) @ features / clusters.NEIGHBORS
    return _whitening(offsets.T @ offsets, len(features))


def _within_groups_metric(features: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Plays down the directions in which a proxy's images differ, as a linear discriminant does."""
    sums = weights.T @ features
    between = sums.T @ (sums / np.maximum(weights.sum(0), 1e-6)[:, None])
    return _whitening((features.T * weights.sum(1)) @ features - between, len(features))


def _whitening(scatter: np.ndarray, count: int) -> np.ndarray:
    values, vectors = _spectrum(scatter, count)
    return (vectors / np.sqrt(values + _SHRINKAGE)).astype(np.float32)


def _spectrum(scatter: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Eigenvalues, as multiples of their mean, and vectors. Fewer images give more equal values."""
    values, vectors = np.linalg.eigh(scatter.astype(np.float64))
    return np.maximum(values, 0) / max(values.mean(), 1e-4) + len(values) / count, vectors
