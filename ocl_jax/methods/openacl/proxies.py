"""OpenACL's proxy pool between tasks (section 4.3).

The pool is `[capacity, d]`, and row c is the proxy of class c once that class has arrived. Masks
over the rows say which proxies are in use and which are known, so nothing here changes shape.
"""

import functools

import jax
import jax.numpy as jnp

from ocl_jax._arrays import MASKED, cosine, exact_product, unit
from ocl_jax.kmeans import cosine_kmeans

INITIALIZERS = {
    "uniform": lambda key, shape: unit(jax.random.uniform(key, shape, minval=-1)),
    "normal": lambda key, shape: unit(jax.random.normal(key, shape)),
    "xavier": jax.nn.initializers.xavier_uniform(),
    "kaiming": jax.nn.initializers.kaiming_uniform(in_axis=1, out_axis=0),
}


def pool_size(initial: int, growth: int, assigned: int) -> int:
    """How many proxies are in use: the pool grows whenever 80% of it is assigned."""
    size = initial
    while growth and 5 * assigned >= 4 * size:
        size += growth
    return size


@jax.jit
def count_votes(
    features: jax.Array, labels: jax.Array, proxies: jax.Array, free: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Eq. 6. Returns each class's votes for each free proxy, and its mean cosine, both `[P, P]`."""
    similarity = cosine(features, proxies)
    nearest = jnp.where(free, similarity, MASKED).argmax(1)
    members = jax.nn.one_hot(labels, len(proxies)).T
    mean = exact_product(members, similarity) / jnp.maximum(members.sum(1, keepdims=True), 1)
    return members @ jax.nn.one_hot(nearest, len(proxies)), mean


@functools.partial(jax.jit, static_argnames="random_collisions")
def elect(
    key: jax.Array,
    votes: jax.Array,
    similarity: jax.Array,
    new: jax.Array,
    free: jax.Array,
    random_collisions: bool,
) -> jax.Array:
    """Eq. 7: a distinct free proxy for each new class, as `[P]` with -1 in the other rows.

    A contested proxy goes to the class with the most votes for it, or to a random claimant. The
    others take their best remaining proxy, by votes and then by mean cosine.
    """
    scores = votes + similarity / 4
    if random_collisions:
        claims = jax.nn.one_hot(jnp.where(free, scores, MASKED).argmax(1), len(free), dtype=bool)
        priority = votes.max() + 1 + jax.random.permutation(key, len(new))
        scores = jnp.where(claims, priority[:, None], scores)
    return _match(scores, new, free)


@jax.jit
def move_to_class_rows(proxies: jax.Array, winners: jax.Array, free: jax.Array) -> jax.Array:
    """Puts each winner in its class's row, and the other free proxies in the rows left over."""
    new = winners >= 0
    won = (winners[:, None] == jnp.arange(len(winners))).any(0)
    return _fill(
        jnp.where(new[:, None], proxies[winners], proxies), free & ~new, proxies, free & ~won
    )


@functools.partial(jax.jit, static_argnames="rounds")
def reinitialize(
    key: jax.Array,
    proxies: jax.Array,
    features: jax.Array,
    known: jax.Array,
    active: jax.Array,
    rounds: int,
    length: float = 1.0,
) -> jax.Array:
    """Replaces the free proxies by cosine k-means centroids of `features`, of this `length`.

    The clustering starts from the known proxies and from random features. The centroid nearest
    each known proxy is then dropped, and the known proxies themselves do not change.
    """
    drawn = jnp.resize(jax.random.permutation(key, len(features)), (len(proxies),))
    start = jnp.where(known[:, None], proxies, features[drawn])
    centroids, _ = cosine_kmeans(features, start, rounds=rounds, centroid_mask=active)
    nearest = _match(cosine(proxies, centroids), known, active)
    dropped = (nearest[:, None] == jnp.arange(len(proxies))).any(0)
    return _fill(proxies, active & ~known, length * centroids, active & ~dropped)


def _match(scores: jax.Array, rows: jax.Array, columns: jax.Array) -> jax.Array:
    """Gives each of `rows` its own one of `columns`, best score first; -1 for the other rows."""

    def take_best(_: int, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        scores, matches = carry
        row, column = jnp.divmod(scores.argmax(), scores.shape[1])
        return scores.at[row].set(MASKED).at[:, column].set(MASKED), matches.at[row].set(column)

    start = jnp.where(rows[:, None] & columns, scores, MASKED), jnp.full(len(rows), -1)
    return jax.lax.fori_loop(0, rows.sum(), take_best, start)[1]


def _fill(target: jax.Array, slots: jax.Array, source: jax.Array, chosen: jax.Array) -> jax.Array:
    """Copies the `chosen` rows of `source`, in order, to as many `slots` of `target`."""
    picks = jnp.argsort(~chosen, stable=True)[jnp.cumsum(slots) - 1]
    return jnp.where(slots[:, None], source[picks], target)
