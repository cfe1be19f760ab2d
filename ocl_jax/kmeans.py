"""Jitted k-means under cosine distance."""

import jax
import jax.numpy as jnp

from ocl_jax import _checks
from ocl_jax._arrays import exact_product, unit, zero_masked_rows

__all__ = ["cosine_kmeans"]


@jax.jit
def cosine_kmeans(
    points: jax.Array,
    centroids: jax.Array,
    *,
    rounds: int = 20,
    mask: jax.Array | None = None,
    centroid_mask: jax.Array | None = None,
) -> tuple[jax.Array, jax.Array]:
    """Runs Lloyd's rounds on the unit sphere. A cluster with no points keeps its centroid.

    The result is differentiable in `points`, with the assignments held fixed.

    Args:
        points: `[N, d]`, of any length.
        centroids: Where to start, `[K, d]`.
        rounds: How many times to assign and update. Fewer than 1 give NaN.
        mask: `[N]`, false for points to leave out.
        centroid_mask: `[K]`, false for centroids that may take no points.

    Returns:
        The centroids, `[K, d]` of length 1, and each point's nearest one, `[N]`. That is -1 if the
        point is masked, no centroid is allowed, or a NaN leaves it undecided.

    Examples:
        >>> points = jnp.array([[1.0, 0.1], [9.0, -0.9], [0.0, 2.0]])
        >>> centroids, clusters = cosine_kmeans(points, points[1:])
        >>> clusters.tolist()
        [0, 0, 1]
    """
    count, size = _checks.shape("points", points, ("N", "d"))
    clusters, _ = _checks.shape("centroids", centroids, ("K", size))
    mask = _checks.mask("mask", mask, (count,))
    allowed = _checks.mask("centroid_mask", centroid_mask, (clusters,))
    points = unit(zero_masked_rows(points, mask))
    centroids = _checks.nan_unless(_checks.integers("rounds", rounds) >= 1, unit(centroids))

    # A copy of an allowed centroid stands in for each other one, which saves masking every cosine.
    stand_ins = jnp.where(allowed, jnp.arange(clusters), allowed.argmax())
    mask = mask & allowed.any() & ~jnp.isnan(points).any(1)
    points = zero_masked_rows(points, mask)

    def assign(points: jax.Array, centroids: jax.Array) -> jax.Array:
        rivals = centroids[stand_ins]
        nearest = stand_ins[_first_largest(exact_product(rivals, points.T))]
        return jnp.where(mask & ~jnp.isnan(rivals).any(), nearest, -1)

    def update(points: jax.Array, centroids: jax.Array) -> jax.Array:
        means = unit(_sums(points, assign(points, centroids), clusters))
        return jnp.where(means.any(1, keepdims=True), means, centroids)

    # A loop of traced length has no reverse derivative, and only the last round needs one.
    fixed, start = jax.lax.stop_gradient((points, centroids))
    centroids = update(points, jax.lax.fori_loop(1, rounds, lambda _, c: update(fixed, c), start))
    return centroids, assign(points, centroids)


def _first_largest(x: jax.Array) -> jax.Array:
    """`argmax(0)`, by two reductions that a CPU vectorises."""
    rows = jnp.arange(len(x), dtype=jnp.float32)[:, None]
    return jnp.where(x == x.max(0), rows, len(x)).min(0).astype(jnp.int32)


def _sums(points: jax.Array, clusters: jax.Array, count: int) -> jax.Array:
    """Returns the sum of each cluster's points, without a scatter, whose order varies on a GPU."""
    return jax.lax.platform_dependent(
        cpu=lambda: jax.ops.segment_sum(points, clusters, count),
        default=lambda: exact_product(jax.nn.one_hot(clusters, count, axis=0), points),
    )
