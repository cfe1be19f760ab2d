"""A Gaussian for each class, with one covariance for all. Everything here runs on the host."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy

_RIDGE = 1e-4  # Draws the map of `moved` towards the identity.
_BALANCING_ROUNDS = 10


class Gaussians(NamedTuple):
    """The `means`, `[C, d]`, which are 0 for a class without images; and one `covariance`."""

    means: np.ndarray
    covariance: np.ndarray

    @classmethod
    def empty(cls, num_classes: int, width: int) -> "Gaussians":
        """Makes Gaussians that know no class yet."""
        return cls(np.zeros((num_classes, width)), np.zeros((width, width)))

    def with_classes(self, points: np.ndarray, labels: np.ndarray, by_image: bool) -> "Gaussians":
        """Adds the classes of these points `[N, d]`.

        Each class has an equal share in the covariance or, `by_image`, one in proportion to its
        points.
        """
        classes, places, counts = np.unique(labels, return_inverse=True, return_counts=True)
        means, known = self.means.copy(), self.means.any(1).sum()
        means[classes] = [points[labels == label].mean(0, np.float64) for label in classes]
        offsets = points - means[labels]
        sizes = counts.mean() if by_image else counts[places, None]
        total = known * self.covariance + offsets.T @ (offsets / sizes)
        return Gaussians(means, total / (known + len(classes)))

    def moved(self, samples: Sequence[tuple[float, np.ndarray, np.ndarray]]) -> "Gaussians":
        """Follows a drift of the features, by the affine map that best explains some samples.

        Args:
            samples: Each has its weight, and its points `[N, d]` before and after the drift.
        """
        _, befores, afters = zip(*samples, strict=True)
        before, after = np.vstack(befores), np.vstack(afters)
        shares = np.concatenate([np.full((len(x), 1), weight / len(x)) for weight, x, _ in samples])
        inputs, width = np.column_stack([before, np.ones(len(before))]), before.shape[1]
        gram = inputs.T @ (shares * inputs) + _RIDGE * np.eye(width + 1)
        prior = _RIDGE * np.eye(width + 1, width)
        affine = np.linalg.solve(gram, inputs.T @ (shares * after) + prior)
        linear, errors = affine[:-1], after - inputs @ affine
        unexplained = errors.T @ (shares * errors) / shares.sum()
        means = np.where(self.means.any(1, keepdims=True), self.means @ linear + affine[-1], 0)
        return Gaussians(means, linear.T @ self.covariance @ linear + unexplained)

    def refined(
        self, labels: np.ndarray, unlabeled: np.ndarray, weight: float, weights: np.ndarray
    ) -> "Gaussians":
        """Adds unlabeled points to the means of the classes in `labels`, by their soft labels.

        This is one round of expectation maximisation. Further rounds drift from the classes to
        clusters.

        Args:
            labels: Those of the points that gave the means.
            unlabeled: `[N, d]`.
            weight: How much an unlabeled point counts, where a labeled one counts 1.
            weights: What `discriminant` gave.
        """
        classes, counts = np.unique(labels, return_counts=True)
        logs = unlabeled @ weights - (self.means.T * weights).sum(0) / 2
        shares, means = weight * soft_labels(logs[:, classes], counts), self.means.copy()
        sums = counts[:, None] * means[classes] + shares.T @ unlabeled
        means[classes] = sums / (counts + shares.sum(0))[:, None]
        return Gaussians(means, self.covariance)

    def discriminant(self, shrinkage: float, least: float) -> np.ndarray:
        """Returns the weights `[d, C]` of the linear discriminant.

        Each variance first gains `shrinkage` times their mean, or `least` if that is more, since
        one image a class would leave no variance.
        """
        ridge = max(shrinkage * self.covariance.diagonal().mean(), least)
        return np.linalg.solve(self.covariance + ridge * np.eye(len(self.covariance)), self.means.T)


def soft_labels(log_likelihoods: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Returns posteriors `[N, K]`, scaled so that the classes' totals follow `counts`."""
    logs = scipy.special.log_softmax(log_likelihoods, 1)
    for _ in range(_BALANCING_ROUNDS):
        logs = scipy.special.log_softmax(scipy.special.log_softmax(logs, 0) + np.log(counts), 1)
    return np.exp(logs)
