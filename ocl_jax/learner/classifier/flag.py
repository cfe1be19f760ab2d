"""Tells how strange an image is to every class. `docs/model_folder.md` explains how.

An image has two scores: its *strangeness*, which rests on the labeled images alone, and the
*evidence* of the pile. Each has its own limit, and an image is unknown if it passes either. So no
pile can take the flag from an image.
"""

import dataclasses

import numpy as np
import scipy

from ocl_jax.learner.classifier.arrays import Array, largest, sums_by_label, unit
from ocl_jax.learner.classifier.clusters import nearest
from ocl_jax.learner.classifier.head import Head

THRESHOLD = 0.5
"""The novelty of an image that is just at a limit."""

_RIVALS = 2
_SHRINKAGE = 0.5
_SPREAD_PRIOR = 2  # In images, of all classes' spread.
_LEAST_DISTANCE = 1e-3
_NEIGHBORS, _HOPS = 5, 2
_MOST_SPOTS = 2000


@dataclasses.dataclass(frozen=True)
class Flag:
    """The labeled classes in a metric of their own, and the spots where the pile's images gather.

    Attributes:
        metric: `[d, d]`, applied to features of length 1.
        means: `[C, d]`, for the classes that have images. The mean of few images is off the
            centre, so it is longer than 1 by what that takes from a cosine.
        spreads: `[C]`, the cosine distance that is usual between a class's images and its centre.
        limits: `[2]`, the most strangeness and the most evidence that pass.
        spots: `[S, d]`, of length 1, each the mean of some neighbours in the pile.
        spot_strangeness: `[S]`.
    """

    metric: np.ndarray
    means: np.ndarray
    spreads: np.ndarray
    limits: np.ndarray
    spots: np.ndarray
    spot_strangeness: np.ndarray

    @classmethod
    def fit(cls, features: np.ndarray, labels: np.ndarray) -> "Flag":
        """A flag without spots, from features `[N, d]`. Its limits are yet to be calibrated."""
        _, labels, counts = np.unique(labels, return_inverse=True, return_counts=True)
        features, sizes, width = unit(features), counts.astype(np.float32), features.shape[1]
        offsets = features - (sums_by_label(features, labels, len(sizes)) / sizes[:, None])[labels]
        scatter = (offsets.T @ offsets).astype(np.float64)
        ridge = (_SHRINKAGE + width / max(len(labels), 1)) * np.eye(width)
        factor = scipy.linalg.cholesky(scatter / max(scatter.trace() / width, 1e-4) + ridge)
        metric = scipy.linalg.lapack.dtrtri(factor)[0].astype(np.float32)
        points = unit(features @ metric)
        sums, measured = sums_by_label(points, labels, len(sizes)), sizes * (sizes > 1)
        alike = ((sums**2).sum(1) - sizes) / np.maximum(sizes - 1, 1)  # Over a class's pairs.
        usual = alike.sum() / measured.sum() if measured.any() else 0.5
        alike = ((alike + _SPREAD_PRIOR * usual) / (measured + _SPREAD_PRIOR)).clip(0.1, 1)
        means = unit(sums) * np.sqrt(1 + (1 / alike - 1) / sizes)[:, None]
        spreads = np.maximum(1 - np.sqrt(alike), _LEAST_DISTANCE)
        return cls(metric, means, spreads, np.ones(2, np.float32), points[:0], points[:0, 0])

    def project(self, features: Array) -> Array:
        """Points of length 1, `[N, d]`, to compare with the means and the spots."""
        return unit(unit(features) @ self.metric)

    def neighborhoods(self, pile: np.ndarray) -> np.ndarray:
        """The features of spots, `[S, d]`, for unlabeled features `[M, d]` in a random order.

        A mean of neighbours has lost most of what varies within a class. So it is close to its
        class if that is known, and stays strange if not.
        """
        if len(pile) <= _NEIGHBORS or not len(self.means):
            return pile[:0]
        graph, pile = nearest(self.project(pile), _NEIGHBORS, itself=True), unit(pile)
        for _ in range(_HOPS):
            pile = graph @ pile
        return pile[:_MOST_SPOTS]

    def with_spots(self, neighborhoods: np.ndarray) -> "Flag":
        """This flag with spots at these features, `[S, d]`."""
        if not len(neighborhoods):
            return self
        strangeness = self.scores(neighborhoods)[0]
        return dataclasses.replace(
            self, spots=self.project(neighborhoods), spot_strangeness=strangeness
        )

    def scores(self, features: Array) -> tuple[Array, Array]:
        """Each image's strangeness and the pile's evidence against it, both `[N]`.

        Strangeness is the distance to the nearest class, relative to that class's spread and, less
        so, to the distance to the next classes. So look-alikes are held to a closer match.
        Evidence is the strangeness of the spots that are nearer than that class.
        """
        xp, points = features.__array_namespace__(), self.project(features)
        cosines, rows = largest(points @ self.means.T, min(_RIVALS + 1, len(self.means)))
        cosines = xp.minimum(cosines, 1 - _LEAST_DISTANCE)
        own = 1 - cosines[:, 0]
        rivals = 1 - (cosines.sum(1) - cosines[:, 0]) / _RIVALS  # A missing one is unrelated.
        strangeness = own / xp.sqrt(xp.asarray(self.spreads)[rows[:, 0]]) / rivals ** (1 / 3)
        if not len(self.spots):
            return strangeness, 0 * own
        weights = (own[:, None] / xp.maximum(1 - points @ self.spots.T, _LEAST_DISTANCE)) ** 8
        evidence = (weights * self.spot_strangeness).sum(1) / (weights.sum(1) + 1)
        return strangeness, evidence

    def novelty(self, features: Array, head: Head) -> Array:
        """`[N]`, from 0 to 1, and above `THRESHOLD` just if either score passes its limit.

        The head's novel groups only order the images below that. They change too much from fit to
        fit for any limit to hold.
        """
        xp, (strangeness, evidence) = features.__array_namespace__(), self.scores(features)
        a, b = strangeness / self.limits[0], evidence / self.limits[1]
        room = xp.maximum(1 - a, 0) * xp.maximum(1 - b, 0) * head.outside_novel_groups(features)
        either = xp.maximum(xp.maximum(a, b), 1 - room)
        return either / (either + 1)
