"""The streamed query against the plain sequential one, and the vote."""

import jax.numpy as jnp
import numpy as np
import pytest

from ocl_jax import neighbors


def sequential(anchors, pool, quotas, k, inner_product):
    left, result = list(range(len(pool))), []
    for anchor, quota in zip(anchors, quotas, strict=True):
        costs = -pool @ anchor if inner_product else ((pool - anchor) ** 2).sum(1)
        taken = sorted(left, key=lambda row: (costs[row], row))[:quota]
        left = [row for row in left if row not in taken]
        result.append(taken + [-1] * (k - len(taken)))
    return np.array(result)


@pytest.mark.parametrize("inner_product", [False, True])
@pytest.mark.parametrize("size", [30, 333])
@pytest.mark.parametrize("seed", range(3))
def test_the_streamed_query_equals_the_sequential_one(seed, size, inner_product):
    # Small whole numbers give many ties, and more anchors than fit in one group.
    rng = np.random.default_rng(seed)
    anchors, pool = (rng.integers(-3, 4, (n, 3)).astype(np.float32) for n in (70, size))
    quotas, found = rng.integers(4, size=70), neighbors.start_query(anchors, 3)
    for rows in np.pad(rng.permutation(size), (0, -size % 50), constant_values=-1).reshape(-1, 50):
        found = neighbors.offer(
            found, anchors, pool[rows], rows, quotas=quotas, inner_product=inner_product
        )
    expected = sequential(anchors, pool, quotas, 3, inner_product)
    assert np.array_equal(found.rows, expected)
    assert np.array_equal(found.features, np.where(expected[..., None] < 0, 0, pool[expected]))


@pytest.mark.parametrize(
    ("tags", "k", "winner"),
    [
        ([0, 1, 1, 0, 0], 3, 1),
        ([0, 1, 1, 0, 0], 50, 0),
        ([2, 1, 0, 0, 1], 5, 1),
        ([-1, -1, -1, 4, 3], 3, 4),
    ],
)
def test_the_vote_counts_k_filled_entries_and_a_tie_goes_to_the_nearer(tags, k, winner):
    bank = jnp.arange(5.0)[:, None]
    assert neighbors.vote(jnp.zeros((1, 1)), bank[::-1], jnp.array(tags[::-1]), k) == winner
