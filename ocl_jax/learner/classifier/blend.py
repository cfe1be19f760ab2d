"""Chooses among a backbone's kinds of feature, by cross-validation on the labeled images.

A ViT gives three: its class token, its patches around the centre, and their layout. A model keeps
all three of every image, so it can choose anew in each update without losing a pile.
"""

import dataclasses

import numpy as np
import scipy

from ocl_jax.learner.classifier.arrays import Array, unit
from ocl_jax.learner.classifier.calibration import looks
from ocl_jax.learner.classifier.clusters import ranks

KINDS = ("the whole image", "the centre", "the centre's layout")

_CHOICES = (range(1), range(2), range(1, 3), range(2, 3))
_MOST_IMAGES, _MOST_OF_A_CLASS = 1000, 20
_RIDGE = 0.1
_SCALES = np.array([0, 2.5, 5, 10, 20, 40])[:, None, None]
_LEAST_GAIN = 2.0  # In the log-likelihood of all labels.


@dataclasses.dataclass(frozen=True)
class Blend:
    """Turns all kinds of feature, side by side, into those that a model's head and flag get.

    Attributes:
        weights: `[K]`, the factor of each kind. Those above 0 are next to each other.
        centres: `[K, d]`, subtracted from each kind at length 1.
    """

    weights: np.ndarray
    centres: np.ndarray

    @classmethod
    def plain(cls, width: int, kinds: int = 1) -> "Blend":
        """The blend that takes the first of so many kinds, from features of this whole width."""
        return cls(np.eye(kinds, dtype=np.float32)[0], np.zeros((kinds, width // kinds), "f4"))

    @classmethod
    def fit(cls, features: np.ndarray, labels: np.ndarray, kinds: int) -> "Blend":
        """Takes the first kind of `[N, K * d]`, unless a blend classifies clearly better."""
        plain, rows = cls.plain(features.shape[1], kinds), _sample(labels)
        if kinds == 1 or len(set(labels[rows])) < 2:
            return plain
        parts = unit(features[rows].reshape(len(rows), kinds, -1))
        parts = parts - (centres := parts.mean(0))
        weights = 1 / np.sqrt(np.maximum((parts**2).sum(2).mean(0), 1e-12))
        chosen = _best(parts * weights[:, None], labels[rows])
        if chosen == _CHOICES[0]:
            return plain
        return cls((weights * np.isin(range(kinds), chosen)).astype(np.float32), centres)

    @property
    def kinds(self) -> tuple[str, ...]:
        """Names the kinds of feature that it takes."""
        return tuple(KINDS[number] for number in np.flatnonzero(self.weights))

    def __call__(self, features: Array) -> Array:
        """Blends features `[N, K * d]`, in NumPy or in JAX."""
        taken, (count, width) = np.flatnonzero(self.weights), self.centres.shape
        span = slice(taken[0], taken[-1] + 1)
        parts = unit(features.reshape(features.shape[0], count, width)[:, span])
        parts = (parts - self.centres[span]) * self.weights[span, None]
        return parts.reshape(features.shape[0], len(taken) * width)


def _sample(labels: np.ndarray) -> np.ndarray:
    """Rows of classes that have several images. Of very many classes, it takes some at random."""
    rows = np.flatnonzero((ranks(labels) < _MOST_OF_A_CLASS) & (np.bincount(labels)[labels] > 1))
    order = np.random.default_rng(0).permutation(labels.max(initial=0) + 1)
    return rows[np.argsort(order[labels[rows]], kind="stable")][:_MOST_IMAGES]


def _best(parts: np.ndarray, labels: np.ndarray) -> range:
    """The choice among `[N, K, d]` with which ridge regression best predicts the labels.

    Each is judged by a softmax at its own best scale. The squared error would favour the features
    with the fewest dimensions, and the number of mistakes is too coarse for a few labels.
    """
    targets = (labels[:, None] == np.unique(labels)).astype(np.float64)
    folds = list(looks(parts.reshape(len(parts), -1), labels))
    likelihoods = {}
    for choice in _CHOICES:
        points, scores = unit(parts[:, choice].reshape(len(parts), -1)), np.zeros(targets.shape)
        gram = (points @ points.T).astype(np.float64)
        for fold in folds:
            known = gram[~fold][:, ~fold] + _RIDGE * np.eye(np.sum(~fold))
            solved = scipy.linalg.cho_solve(scipy.linalg.cho_factor(known), targets[~fold])
            scores[fold] = gram[fold][:, ~fold] @ solved
        logs = scipy.special.log_softmax(_SCALES * scores, 2)
        likelihoods[choice] = (logs * targets).sum((1, 2)).max()
    likelihoods[_CHOICES[0]] += _LEAST_GAIN
    return max(_CHOICES, key=likelihoods.__getitem__)
