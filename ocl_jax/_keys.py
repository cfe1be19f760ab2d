"""A run's random keys, which follow from its seed and the place in the run."""

import enum

import jax


class Purpose(enum.IntEnum):
    """What a random key is for."""

    INIT = 0
    BEGIN_TASK = 1
    STEP = 2
    END_TASK = 3
    AFTER_EPOCH = 4
    ATTACK = 5


def key_for(seed: int, purpose: Purpose, task: int | jax.Array = 0) -> jax.Array:
    """The run's key for one purpose in one task."""
    # On the CPU, each draw from the default generator takes up to a second to compile.
    key = jax.random.key(seed, impl="philox4x32" if jax.default_backend() == "cpu" else None)
    return jax.random.fold_in(jax.random.fold_in(key, purpose), task)
