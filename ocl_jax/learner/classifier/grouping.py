"""Shares labeled and unlabeled images among classes and novel groups, in a metric that it learns.

As in OpenACL, classes and novel groups both have proxies, and k-means moves them. The unlabeled
images then count towards their class's proxy, and show which directions vary within a class.
"""

import dataclasses

import numpy as np

from ocl_jax.learner.classifier import clusters
from ocl_jax.learner.classifier.arrays import unit

_LABEL_WEIGHT = 3.0  # In unlabeled images.
_SHRINKAGE = 0.5
_PASSES = 3
_MOST_IN_TREE = 5000  # The tree needs 8 bytes for each pair of points.
_CENTRE_PRIOR = 10  # Keeps the centre of a few images from being one of their classes.


@dataclasses.dataclass(frozen=True)
class Grouping:
    """Labeled and then unlabeled images, shared among the classes and K novel groups.

    Attributes:
        centre: As in `Head`.
        metric: As in `Head`.
        points: `[N, d]`, the images in that metric.
        weights: `[N, C + K]`, what each counts towards each proxy.
    """

    centre: np.ndarray
    metric: np.ndarray
    points: np.ndarray
    weights: np.ndarray

    @property
    def proxies(self) -> np.ndarray:
        """`[C + K, d]`."""
        return unit(self.weights.T @ self.points)


def group(
    labeled: np.ndarray,
    labels: np.ndarray,
    unlabeled: np.ndarray,
    classes: int,
    fineness: float = 1.0,
    scale: float = 30.0,
) -> Grouping:
    """Finds groups and a metric in turn, from features `[N, d]`, their labels and `[M, d]`.

    `fineness` divides the height at which the tree is cut, and `scale` sharpens the shares.
    """
    features, count = unit(np.concatenate([labeled, unlabeled])), len(labeled)
    centre = features.sum(0) / (len(features) + _CENTRE_PRIOR)
    features = features - centre
    weights = known = np.eye(classes, dtype=np.float32)[labels] * _LABEL_WEIGHT
    metric = _local_metric(features) if len(unlabeled) else _within_groups_metric(features, known)
    sample = count + clusters.thinned(unit(features[count:] @ metric), _MOST_IN_TREE)
    for _ in range(_PASSES * bool(len(unlabeled))):
        points = unit(features @ metric)
        novel = clusters.find_novel(points[:count], labels, points[sample], fineness)
        if count < clusters.ENOUGH_LABELS * len(set(labels)):  # With more, it blurs small groups.
            points = clusters.smoothed(points)
        anchors = known.T @ points[:count]
        proxies = unit(np.concatenate([anchors, novel @ points[sample]]))
        shares = clusters.shares(points[count:], anchors, proxies, scale)
        weights = np.concatenate([np.pad(known, [(0, 0), (0, len(novel))]), shares])
        metric = _within_groups_metric(features, weights)
    return Grouping(centre, metric, unit(features @ metric), weights)


def _local_metric(features: np.ndarray) -> np.ndarray:
    """Plays down the directions in which neighbours differ."""
    if len(features) <= 3 * clusters.NEIGHBORS:
        return np.eye(features.shape[1], dtype=np.float32)
    offsets = features - clusters.nearest(unit(features)) @ features / clusters.NEIGHBORS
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
    return np.maximum(values, 0) / max(values.mean(), 1e-4) + len(values) / max(count, 1), vectors
