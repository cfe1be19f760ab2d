"""A Gaussian for each class, with one covariance for all. Everything here runs on the host."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy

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

    def with_sums(self, counts: np.ndarray, sums: np.ndarray, products: np.ndarray) -> "Gaussians":
        """Adds classes as `with_classes` does `by_image`, without their points.

        Args:
            counts: `[C]`, how many points each class has; 0 for those that are not added.
            sums: `[C, d]`, the sum of each class's points.
            products: `[d, d]`, the sum of each point's outer product with itself.
        """
        new, means, known = counts > 0, self.means.copy(), self.means.any(1).sum()
        means[new] = sums[new] / counts[new, None]
        total = known * self.covariance + (products - means[new].T @ sums[new]) / counts[new].mean()
        return Gaussians(means, total / (known + new.sum()))

    def moved(
        self, samples: Sequence[tuple[float, np.ndarray, np.ndarray]], ridge: float
    ) -> "Gaussians":
        """Follows a drift of the features, by the affine map that best explains some samples.

        Args:
            samples: Each has its weight, and its points `[N, d]` before and after the drift.
            ridge: How strongly the map is drawn towards the identity, where the weights sum to 1.
        """
        rows = np.vstack(
            [(w / len(x)) ** 0.5 * np.column_stack([x, np.ones(len(x)), y]) for w, x, y in samples]
        )
        return self.moved_by(rows.T @ rows, ridge / sum(weight for weight, *_ in samples))

    def moved_by(self, products: np.ndarray, ridge: float) -> "Gaussians":
        """Does what `moved` does, given the sum of outer products of rows `(before, 1, after)`."""
        width = len(self.covariance)
        products, split = products / products[width, width], width + 1
        gram, cross = products[:split, :split], products[:split, split:]
        affine = np.linalg.solve(gram + ridge * np.eye(split), cross + ridge * np.eye(split, width))
        linear, explained = affine[:-1], affine.T @ (cross - gram @ affine / 2)
        unexplained = products[split:, split:] - explained - explained.T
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
