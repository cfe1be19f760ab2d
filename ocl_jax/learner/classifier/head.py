"""From a backbone's features to classes, their scores, and an image's novelty."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from ocl_jax._arrays import MASKED, exact_product, join, unit

SCALE = 15.0
# Stands for everything that has no proxy, so that an image far from all of them scores low.
BACKGROUND_COSINE = 0.3
SHARPNESS = 3.0
RIVALS = 4

_REACH = 2.2
_AT_ONCE = 128


class Answers(NamedTuple):
    """What a head says of N images.

    Attributes:
        labels: `[N, k]`, the likeliest class first.
        scores: `[N, k]`, their shares of a softmax over all proxies.
        novelty: `[N]`, from 0 to 1.
    """

    labels: Any
    scores: Any
    novelty: Any


class Head(struct.PyTreeNode):
    """A metric, and proxies in it. One from format version 1 has only the first four fields.

    Attributes:
        centre: `[d]`, subtracted from features of length 1.
        metric: `[d, d]`, applied after that.
        proxies: `[C, d]`, of length 1; zero for a class that has no image left.
        novel: `[K, d]`, the proxies of groups of unlabeled images that belong to no class.
        spreads: `[C]`, the mean cosine distance of each class's images to its proxy.
        trusted: `[K]`, the novel proxies that make the images near them strange.
        landmarks: `[M, d]`, the points of a kernel regression, for classes with several looks.
        weights: `[M, C + K]`, its coefficients. Its output is added to the cosines.
    """

    centre: np.ndarray
    metric: np.ndarray
    proxies: np.ndarray
    novel: np.ndarray
    spreads: np.ndarray | None = None
    trusted: np.ndarray | None = None
    landmarks: np.ndarray | None = None
    weights: np.ndarray | None = None

    def project(self, features: jax.Array | np.ndarray) -> jax.Array:
        """Points of length 1, `[N, d]`, to compare with the proxies."""
        return unit(exact_product(unit(jnp.asarray(features)) - self.centre, self.metric))

    def answer(self, features: jax.Array | np.ndarray, top: int = 1) -> Answers:
        """The `top` classes of each image, and its novelty."""
        points, count = self.project(features), len(self.proxies)
        proxies = join([jnp.asarray(self.proxies), jnp.asarray(self.novel)])
        is_used = (proxies * proxies).sum(1) > 0
        logits = cosines = exact_product(points, proxies.T)
        if self.landmarks is not None and self.weights is not None:
            kernel = jnp.exp(SHARPNESS * (exact_product(points, self.landmarks.T) - 1))
            logits = (cosines + exact_product(kernel, self.weights)) / 2
        shares = jnp.exp(SCALE * jnp.where(is_used, logits - 1, MASKED))
        total = shares.sum(1, keepdims=True) + np.exp(SCALE * (BACKGROUND_COSINE - 1))
        scores, labels = jax.lax.top_k(jnp.where(is_used, shares / total, -1)[:, :count], top)
        if self.spreads is None:
            return Answers(labels, scores, 1 - scores[:, 0])
        return Answers(labels, scores, self._novelty(jnp.where(is_used, 1 - cosines, 2)))

    def _novelty(self, distances: jax.Array) -> jax.Array:
        """Weighs the distance to the nearest class against that to whatever else it might be.

        That is the nearest novel proxy, or the reach of the class: the geometric mean of its spread
        and of the distance to the next proxies. So look-alikes are held to a closer match.
        """
        known, novel = distances[:, : len(self.proxies)], distances[:, len(self.proxies) :]
        own = jnp.abs(known.min(1))
        padded = jnp.pad(1 - distances, [(0, 0), (0, RIVALS + 1)])  # As for unrelated proxies.
        rivals = 1 - jax.lax.top_k(padded, RIVALS + 1)[0][:, 1:].mean(1)
        other = _REACH * jnp.sqrt(jnp.asarray(self.spreads)[known.argmin(1)] * jnp.abs(rivals))
        if self.trusted is not None and len(self.trusted):
            other = jnp.minimum(other, jnp.where(self.trusted, novel, -MASKED).min(1))
        return own / (own + jnp.abs(other) + 1e-9)

    def answers(self, features: np.ndarray, top: int = 1) -> Answers:
        """`answer` for any number of images, by one compiled program."""
        blocks = max(-(-len(features) // _AT_ONCE), 1)
        padded = np.zeros((blocks * _AT_ONCE, len(self.centre)), np.float32)
        padded[: len(features)] = features.reshape(-1, len(self.centre))
        parts = [_answer(self, block, top) for block in np.split(padded, blocks)]
        return Answers(*(np.concatenate(x)[: len(features)] for x in zip(*parts, strict=True)))


_answer = jax.jit(Head.answer, static_argnums=2)
