"""From a backbone's features to a class and a score."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from ocl_jax._arrays import MASKED, exact_product, join, unit

SCALE = 15.0
# Stands for everything that has no proxy, so that an image far from all of them scores low.
BACKGROUND_COSINE = 0.3


class Head(struct.PyTreeNode):
    """A metric, and proxies in it.

    Attributes:
        centre: `[d]`, subtracted from features of length 1.
        metric: `[d, d]`, applied after that.
        proxies: `[C, d]`, of length 1; zero for a class that has no image left.
        novel: `[K, d]`, the proxies of groups of unlabeled images that belong to no class.
    """

    centre: np.ndarray
    metric: np.ndarray
    proxies: np.ndarray
    novel: np.ndarray

    def project(self, features: jax.Array | np.ndarray) -> jax.Array:
        """Points of length 1, `[N, d]`, to compare with the proxies."""
        return unit(exact_product(unit(jnp.asarray(features)) - self.centre, self.metric))

    @jax.jit
    def classify(self, features: jax.Array | np.ndarray) -> tuple[jax.Array, jax.Array]:
        """Each image's nearest class, and its share of a softmax over all proxies."""
        points = self.project(features)
        known, novel = (exact_product(points, p.T) for p in (self.proxies, self.novel))
        known = jnp.where(self.proxies.any(1), known, MASKED)
        background = jnp.full((features.shape[0], 1), BACKGROUND_COSINE)
        total = jax.nn.logsumexp(SCALE * join([known, novel, background], 1), axis=1)
        return known.argmax(1), jnp.exp(SCALE * known.max(1) - total)
