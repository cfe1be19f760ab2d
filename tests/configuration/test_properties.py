"""Properties of config words and of the reservoir, on seeded random inputs."""

import functools
import runpy

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from hypothesis import given, settings
from hypothesis import strategies as st

from ocl_jax import memory
from ocl_jax.errors import UserError
from tests.support import ROOT

seeded = functools.partial(settings, derandomize=True, database=None, deadline=None)


@pytest.mark.parametrize("path", sorted(ROOT.glob("configs/*.py")), ids=lambda path: path.name)
def test_config_words_commute(path):
    get_config, accepted = runpy.run_path(str(path))["get_config"], []
    with pytest.raises(UserError, match="it knows") as refusal:
        get_config("?")
    known = str(refusal.value).partition("it knows ")[2].split(", ")

    def outcome(words):
        try:
            return get_config(",".join(words)).to_dict()
        except UserError:
            return None

    @seeded(max_examples=150)
    @given(st.lists(st.sampled_from(known), min_size=2, max_size=4, unique=True), st.data())
    def commute(words, data):
        config = outcome(words)
        accepted.append(config is not None)
        assert outcome(words[::-1]) == config
        assert outcome(data.draw(st.permutations([*words, f" {words[0]} "]))) == config

    commute()
    assert sum(accepted) >= 15


CAPACITY, BATCHES, ROWS, TRIALS = 5, 6, 8, 2000


@jax.jit
@functools.partial(jax.vmap, in_axes=(0, None))
def locked(key, masks):
    """Which of the stream's rows a reservoir ends with."""

    def offer(stored, batch):
        key, numbers, mask = batch
        return memory.add_to_reservoir(key, stored, numbers, mask=mask), None

    numbers = jnp.arange(masks.size).reshape(masks.shape)
    batches = jax.random.split(key, BATCHES), numbers, masks
    stored, _ = jax.lax.scan(offer, memory.create(jnp.int32(0), CAPACITY), batches)
    return jnp.zeros(masks.size, int).at[stored.items].add(stored.filled.astype(int))


@seeded(max_examples=30)
@given(
    st.lists(st.integers(0, 2**ROWS - 1), min_size=BATCHES, max_size=BATCHES), st.integers(0, 99)
)
def test_the_reservoir_is_uniform_however_the_stream_is_batched(patterns, seed):
    masks = np.unpackbits(np.array(patterns, np.uint8)).astype(bool)
    kept = np.asarray(
        locked(jax.random.split(jax.random.key(seed), TRIALS), masks.reshape(-1, ROWS))
    )
    size = min(CAPACITY, masks.sum())
    assert (kept.sum(1) == size).all() and kept.max() <= 1 and not kept[:, ~masks].any()
    low, high = scipy.stats.binom.interval(1 - 1e-7, TRIALS, size / max(masks.sum(), 1))
    counts = kept[:, masks].sum(0)
    assert ((low <= counts) & (counts <= high)).all()
