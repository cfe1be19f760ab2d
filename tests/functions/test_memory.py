"""Replay memories: what they hold, and with what probability."""

import collections
import functools

import jax
import numpy as np
import pytest

from ocl_jax import memory

BATCH, TRIALS = 10, 4000
add_to_ring = jax.jit(memory.add_to_ring)
add_to_reservoir = jax.jit(memory.add_to_reservoir)
sample = jax.jit(memory.sample, static_argnums=2)


def draw_keys(*shape):
    return np.random.default_rng(0).integers(2**32, size=(*shape, 2), dtype=np.uint32)


KEYS = draw_keys(TRIALS)


def items(labels):
    """Items whose image follows from their label. Labels start at 1: an empty slot holds 0."""
    labels = np.asarray(labels, np.int32)
    return {"image": np.uint8(labels[..., None, None] * [[1, 3], [5, 7]] % 256), "label": labels}


def batch(index):
    return items(1 + index * BATCH + np.arange(BATCH))


def first(count):
    return np.arange(BATCH) < count


@functools.cache
def create(capacity, rings=1):
    return jax.jit(lambda: memory.create(items(1), capacity, rings=rings))()


def labels_of(stored):
    """The labels, after checking that each is still with its own image."""
    labels = np.asarray(stored["label"])
    np.testing.assert_array_equal(stored["image"], items(labels)["image"])
    return labels


def locked(state):
    return sorted(labels_of(state.items)[np.asarray(state.filled)])


def drawn(key, state, count):
    rows, mask = sample(key, state, count)
    assert mask.shape == (count,)
    return sorted(labels_of(rows)[np.asarray(mask)])


def assert_chance(events, probability):
    """Every column of `[TRIALS, ...]` is true that often, within 4.5 standard errors."""
    error = np.sqrt(probability * (1 - probability) / len(events))
    np.testing.assert_allclose(events.mean(axis=0), probability, rtol=0, atol=4.5 * error)


def test_a_new_memory_has_the_examples_types_and_nothing_to_draw():
    state = create(100)
    assert (state.items["image"].shape, state.items["image"].dtype) == ((100, 2, 2), np.uint8)
    assert (state.items["label"].shape, state.items["label"].dtype) == ((100,), np.int32)
    assert locked(state) == drawn(KEYS[0], state, 120) == []


@pytest.mark.parametrize(("capacity", "rings"), [(5, 10), (0, 1), (5, 0)])
def test_a_ring_without_a_slot_is_refused(capacity, rings):
    with pytest.raises(ValueError, match=f"{capacity} slots cannot hold {rings} rings"):
        memory.create(items(1), capacity, rings=rings)


def test_a_memory_of_rings_is_refused_as_a_reservoir():
    with pytest.raises(ValueError, match="one ring, not 3"):
        add_to_reservoir(KEYS[0], create(14, rings=3), batch(0))


def test_a_reservoir_of_100_holds_10_then_100_and_never_replays_an_empty_slot():
    state = add_to_reservoir(KEYS[0], create(100), batch(0))
    assert locked(state) == drawn(KEYS[0], state, 120) == list(range(1, 11))
    for i in range(1, 21):
        state = add_to_reservoir(KEYS[i], state, batch(i))
        if i < 10:
            assert locked(state) == list(range(1, 11 + i * BATCH))
    assert len(set(locked(state))) == 100
    assert drawn(KEYS[0], state, 120) == locked(state)
    assert state.offered.tolist() == [210]


def test_a_class_of_3_images_with_a_quota_of_20_is_replayed_once_each():
    state = add_to_ring(create(100, rings=5), batch(0), 2, mask=first(3))
    assert locked(state) == drawn(KEYS[0], state, 20) == [1, 2, 3]


OFFERED = np.array([first(3), ~first(2), first(0), np.arange(BATCH) % 4 > 0])


@pytest.fixture(scope="module")
def reservoirs():
    """Many reservoirs of 4 after the same masked batches, whose rows often draw the same slot."""

    def fill(keys):
        def add(state, inputs):
            key, rows, mask = inputs
            return memory.add_to_reservoir(key, state, rows, mask=mask), None

        stream = items(1 + np.arange(OFFERED.size).reshape(OFFERED.shape))
        inputs = keys, stream, OFFERED
        return jax.lax.scan(add, memory.create(items(1), 4), inputs)[0]

    return jax.device_get(jax.jit(jax.vmap(fill))(draw_keys(TRIALS, len(OFFERED))))


def test_colliding_rows_leave_distinct_whole_items(reservoirs):
    assert (np.diff(np.sort(labels_of(reservoirs.items))) > 0).all()
    assert reservoirs.filled.all()


def test_masked_rows_are_neither_stored_nor_counted(reservoirs):
    assert set(np.unique(reservoirs.items["label"])) == set(1 + np.flatnonzero(OFFERED))
    assert (reservoirs.offered == OFFERED.sum()).all()


def test_a_reservoir_holds_every_item_and_every_pair_equally_often(reservoirs):
    kept = (reservoirs.items["label"][..., None] == 1 + np.flatnonzero(OFFERED)).any(axis=1)
    n = OFFERED.sum()
    a, b = np.triu_indices(n, 1)
    assert_chance(kept, 4 / n)
    assert_chance(kept[:, a] & kept[:, b], 4 / n * 3 / (n - 1))


@pytest.mark.parametrize("seed", range(3))
def test_each_ring_holds_its_newest_items(seed):
    # Rings of 4 with 2 slots to spare, and batches from empty to over twice a ring.
    rng = np.random.default_rng(seed)
    state, queues = create(14, rings=3), [collections.deque(maxlen=4) for _ in range(3)]
    offered = [0, 0, 0]
    for i in range(40):
        ring, mask = int(rng.integers(3)), rng.random(BATCH) < rng.choice([0, 0.2, 0.5, 1])
        state = add_to_ring(state, batch(i), ring, mask=mask)
        queues[ring].extend(batch(i)["label"][mask])
        offered[ring] += mask.sum()
        assert locked(state) == sorted(label for queue in queues for label in queue)
        assert state.offered.tolist() == offered


def test_an_unmasked_batch_larger_than_its_ring_leaves_its_last_rows():
    state = add_to_ring(create(14, rings=3), batch(0), 1)
    assert locked(state) == [7, 8, 9, 10]
    assert locked(add_to_ring(state, batch(1), 1, mask=first(1))) == [8, 9, 10, 11]


def test_samples_are_distinct_and_uniform_over_the_filled_eligible_slots():
    state = create(14, rings=3)
    for ring, count in enumerate([4, 2, 3]):
        state = add_to_ring(state, batch(ring), ring, mask=first(count))
    eligible = ~np.isin(state.items["label"], [2, 11, 12])
    draw = jax.vmap(lambda key: memory.sample(key, state, 2, eligible=eligible))
    rows, mask = jax.device_get(jax.jit(draw)(KEYS))
    labels, expected = np.sort(labels_of(rows)), [1, 3, 4, 21, 22, 23]
    assert mask.all()
    pairs = np.array([(a, b) for a in expected for b in expected if a < b])
    matches = (labels[:, None] == pairs).all(axis=2)
    assert matches.any(axis=1).all()
    assert_chance(matches, 1 / len(pairs))


def test_gradients_reach_only_the_rows_that_are_replayed():
    def replayed(values):
        state = memory.add_to_ring(memory.create(values[0], 8, rings=2), values, 1, mask=first(7))
        rows, mask = memory.sample(jax.random.key(0), state, 6)
        return (mask * rows**2).sum()

    values = np.where(first(7), np.arange(BATCH), np.nan)
    assert jax.jit(jax.grad(replayed))(values).tolist() == [0, 0, 0, 6, 8, 10, 12, 0, 0, 0]


def test_each_device_keeps_its_own_memory():
    def use(key, rows, ring, mask):
        rings = memory.add_to_ring(memory.create(items(1), 8, rings=2), rows, ring, mask=mask)
        reservoir = memory.add_to_reservoir(key, memory.create(items(1), 8), rows, mask=mask)
        return rings, memory.sample(key, reservoir, 8)

    rows, masks = items(1 + np.arange(2 * BATCH).reshape(2, BATCH)), np.array([first(3), first(6)])
    rings, (replay, mask) = jax.device_get(jax.pmap(use)(KEYS[:2], rows, np.arange(2), masks))
    assert labels_of(rings.items).tolist() == [
        [1, 2, 3, 0, 0, 0, 0, 0],
        [0, 0, 0, 0, 15, 16, 13, 14],
    ]
    assert rings.offered.tolist() == [[3, 0], [0, 6]]
    assert sorted(labels_of(replay)[0, mask[0]]) == [1, 2, 3]
    assert sorted(labels_of(replay)[1, mask[1]]) == [11, 12, 13, 14, 15, 16]
