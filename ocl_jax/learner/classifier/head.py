"""From a backbone's features to classes and their scores."""

import dataclasses
import math

import numpy as np

from ocl_jax.learner.classifier.arrays import Array, largest, unit

SHARPNESS = 3.0

_SCALE = 15.0
# Stands for everything that has no proxy, so that an image far from all of them scores low.
_BACKGROUND_COSINE = 0.3


@dataclasses.dataclass(frozen=True)
class Head:
    """A metric, and proxies in it.

    Attributes:
        centre: `[d]`, subtracted from features of length 1.
        metric: `[d, d]`, applied after that.
        proxies: `[C, d]`; zero for a class that has no image left.
        novel: `[K, d]`, the proxies of groups of unlabeled images that belong to no class.
        trusted: `[K]`, true for those that are likely to be new classes.
        landmarks: `[M, d]`, the points of a kernel regression, for classes with several looks.
        weights: `[M, C + K]`, its coefficients. Its output is averaged with the cosines.
    """

    centre: np.ndarray
    metric: np.ndarray
    proxies: np.ndarray
    novel: np.ndarray
    trusted: np.ndarray
    landmarks: np.ndarray
    weights: np.ndarray

    def project(self, features: Array) -> Array:
        """Points of length 1, `[N, d]`, to compare with the proxies."""
        return unit((unit(features) - self.centre) @ self.metric)

    def classify(self, features: Array, top: int = 1) -> tuple[Array, Array]:
        """Each image's likeliest classes, `[N, top]`, and their shares of a softmax."""
        xp, points = features.__array_namespace__(), self.project(features)
        proxies = np.concatenate([self.proxies, self.novel])
        kernel, is_used = xp.exp(SHARPNESS * (points @ self.landmarks.T - 1)), proxies.any(1)
        logits = (points @ proxies.T + kernel @ self.weights) / 2
        shares = xp.exp(_SCALE * (logits - 1)) * is_used.astype(np.float32)
        total = shares.sum(1, keepdims=True) + math.exp(_SCALE * (_BACKGROUND_COSINE - 1))
        ranked = shares / total - (~is_used).astype(np.float32)
        scores, labels = largest(ranked[:, : len(self.proxies)], top)
        return labels, scores

    def outside_novel_groups(self, features: Array) -> Array:
        """`[N]`: 1, but towards 0 for an image nearer to a trusted novel proxy than to a class."""
        if not self.trusted.any():
            return 1.0
        xp, points = features.__array_namespace__(), self.project(features)
        known, novel = (
            xp.maximum(1 - (points @ proxies.T).max(1), 1e-3)
            for proxies in (self.proxies, self.novel[self.trusted])
        )
        return 1 / (1 + (known / novel) ** 4) ** 2
