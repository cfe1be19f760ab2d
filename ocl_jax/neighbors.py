"""Nearest neighbours: a query that streams through a pool of any size, and a vote.

In a query the anchors choose in order, each taking its nearest rows among those that are left. A
row that no anchor wants now is not wanted once more rows have arrived either. So it is enough to
keep the chosen rows, and to let the anchors choose again from them and each new block.

Examples:
    >>> anchors, pool = jnp.zeros((2, 1)), jnp.array([[3.0], [1.0], [4.0], [2.0], [0.0]])
    >>> found = start_query(anchors, 2)
    >>> for rows in (jnp.arange(3), jnp.arange(3, 5)):
    ...     found = offer(found, anchors, pool[rows], rows)
    >>> found.rows.tolist()
    [[4, 1], [3, 0]]
"""

import functools

import jax
import jax.numpy as jnp
from flax import struct

from ocl_jax import _checks
from ocl_jax._arrays import exact_product, join

__all__ = ["Found", "offer", "start_query", "vote"]

# Anchors whose scores are held at once.
_GROUP = 64


class Found(struct.PyTreeNode):
    """What each anchor has chosen so far, best first.

    Attributes:
        rows: `[A, k]`, the rows' numbers in the pool, and -1 for none.
        features: `[A, k, d]`, their features, and 0 for none.
    """

    rows: jax.Array
    features: jax.Array


def start_query(anchors: jax.Array, k: int) -> Found:
    """Returns an empty query result, for anchors `[A, d]` that each take up to `k` rows."""
    count, size = _checks.shape("anchors", anchors, ("A", "d"))
    _checks.count("k", k, 1)
    return Found(jnp.full((count, k), -1, jnp.int32), jnp.zeros((count, k, size), jnp.float32))


@functools.partial(jax.jit, static_argnames="inner_product")
def offer(
    found: Found,
    anchors: jax.Array,
    features: jax.Array,
    rows: jax.Array,
    *,
    quotas: jax.Array | None = None,
    inner_product: bool = False,
) -> Found:
    """Offers a block of the pool. The result does not depend on how the pool is cut or ordered.

    A block about as large as the whole result is the most efficient. Ties go to the lower row.

    Args:
        found: The result so far.
        anchors: `[A, d]`, in the order in which they choose.
        features: The block, `[B, d]`. A row with a NaN is never taken.
        rows: `[B]`, the rows' numbers; -1 is padding. One that is offered twice is taken once.
        quotas: `[A]`, how many rows each anchor takes, clipped to 0 to k. By default k.
        inner_product: Prefer a large inner product with the anchor to a small Euclidean distance.
    """
    count, k, size = found.features.shape
    _checks.shape("anchors", anchors, (count, size))
    block, _ = _checks.shape("features", features, ("B", size))
    rows = jnp.concatenate([found.rows.ravel(), _checks.integers("rows", rows, block)])
    order = jnp.argsort(rows)
    rows, features = (
        rows[order],
        join([found.features.reshape(-1, size), features])[order],
    )
    offsets = 0 if inner_product else (features * features).sum(1) / 2

    def take(free: jax.Array, anchor: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        scores, quota = anchor
        wanted = free & ~jnp.isnan(scores)
        _, picks = jax.lax.top_k(jnp.where(wanted, scores, -jnp.inf), k)
        taken = wanted[picks] & (jnp.arange(k) < quota)
        return free.at[picks].set(free[picks] & ~taken), jnp.where(taken, picks, -1)

    def take_group(free: jax.Array, group: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
        return jax.lax.scan(take, free, (exact_product(group[0], features.T) - offsets, group[1]))

    quotas = jnp.full(count, k) if quotas is None else quotas
    _checks.shape("quotas", quotas, (count,))
    groups = (
        jnp.pad(anchors, [(0, -count % _GROUP), (0, 0)]).reshape(-1, _GROUP, size),
        jnp.pad(quotas, (0, -count % _GROUP)).reshape(-1, _GROUP),
    )
    free = (rows >= 0) & (jnp.diff(rows, prepend=-1) != 0)
    picks = jax.lax.scan(take_group, free, groups)[1].reshape(-1, k)[:count]
    taken = picks >= 0
    return Found(jnp.where(taken, rows[picks], -1), jnp.where(taken[..., None], features[picks], 0))


def vote(features: jax.Array, bank: jax.Array, tags: jax.Array, k: int) -> jax.Array:
    """The commonest tag among each row's `k` nearest entries; in a tie, the nearest entry's.

    Args:
        features: `[N, d]`.
        bank: `[M, d]`.
        tags: Integers, `[M]`; entries with a negative tag are left out.
        k: How many entries vote. Static.

    Returns:
        `[N]`, which is negative only if the bank has no entry or a distance is NaN.

    Examples:
        >>> bank = jnp.array([[0.0], [2.0], [3.0]])
        >>> vote(jnp.zeros((1, 1)), bank, jnp.array([7, 8, 8]), 3).tolist()
        [8]
    """
    _, size = _checks.shape("features", features, ("N", "d"))
    entries, _ = _checks.shape("bank", bank, ("M", size))
    tags = _checks.labels("tags", tags, entries)
    _checks.count("k", k, 1)
    if not entries:
        return jnp.full(len(features), -1)
    # Squares of narrow numbers would wrap around, overflow or lose their differences.
    features, bank = (jnp.asarray(x, jnp.result_type(x, jnp.float32)) for x in (features, bank))
    distances = jnp.where(tags >= 0, squared_distances(features, bank), jnp.inf)
    voters = tags[jax.lax.top_k(-distances, min(k, len(tags)))[1]]
    support = ((voters[:, :, None] == voters[:, None]) & (voters[:, None] >= 0)).sum(2)
    winners = jnp.take_along_axis(voters, support.argmax(1)[:, None], 1)[:, 0]
    return jnp.where(jnp.isnan(distances).any(1), -1, winners)


def squared_distances(a: jax.Array, b: jax.Array) -> jax.Array:
    """Returns the squared distances `[N, M]` between the rows of `[N, d]` and of `[M, d]`."""
    return (a * a).sum(1)[:, None] - 2 * exact_product(a, b.T) + (b * b).sum(1)
