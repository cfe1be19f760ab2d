"""The adaptive attack on CEM, whose vote has no gradient."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from ocl_jax import attacks
from ocl_jax.data.tasks import Batch, Task
from ocl_jax.methods.qud import cem
from ocl_jax.methods.state import State


@functools.partial(jax.jit, static_argnums=(0, 1, 5))
def attack_cem(
    method: Any,
    steps: int,
    state: State,
    task: Task,
    epsilon: jax.Array,
    optimizer: Callable[..., jax.Array],
    rival: jax.Array,
    softness: jax.Array,
    key: jax.Array,
    batch: Batch,
) -> jax.Array:
    """Raises the votes of a wrong task: the one that is `rival`-th among them on the clean image.

    With a `rival` of -1 it raises a wrong logit within the image's own task. Every iterate is
    judged by the real CEM.
    """
    bank, labels, k = state.extras["bank"], batch.labels, method.neighbors
    own = task.class_tasks[labels]
    is_own = own[:, None] == jnp.arange(method.num_tasks)

    def soft_votes(features: jax.Array) -> jax.Array:
        return cem.log_soft_votes(features, bank, k, method.num_tasks, softness)

    at_first = jnp.where(is_own, -jnp.inf, soft_votes(method.embed(state, batch.pixels)))
    is_rival = jnp.argsort(-at_first, axis=1)[:, rival][:, None] == jnp.arange(method.num_tasks)

    def objective(pixels: jax.Array) -> tuple[jax.Array, jax.Array]:
        features = method.embed(state, pixels)
        primary, auxiliary = (method.logits(state, features, head) for head in method.heads)
        block = attacks.margin(cem.within(own, primary, auxiliary, task), labels)
        votes = soft_votes(features)
        lead = jnp.where(is_rival, votes, 0).sum(1) - jnp.where(is_own, votes, 0).sum(1)
        wrong = cem.scores(features, primary, auxiliary, bank, task, k).argmax(1) != labels
        return jnp.where(rival < 0, block, lead), wrong | ~batch.mask

    return optimizer(key, objective, batch.pixels, epsilon=epsilon, steps=steps)
