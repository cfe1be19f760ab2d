"""CEM as a readout, with the adaptive attack that its vote needs, since that has no gradient."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ocl_jax import attacks
from ocl_jax.attacks.search import random_search
from ocl_jax.data.tasks import Batch, Task
from ocl_jax.methods.qud import cem
from ocl_jax.methods.readout import AdaptiveAttack, Perturb, Readout
from ocl_jax.methods.state import State

# The widths of the vote's sigmoid that are tried, relative to the spread of the nearest distances.
_SOFTNESS = (0.5, 0.1)
_TITLES = {
    "block": "then within each task",
    "vote": "then on the vote",
    "search": "then without gradients",
    "lost_to_vote": "share lost to a wrong vote",
    "lost_to_block": "share lost within the task",
}


def _stages(
    method: Any, state: State, task: Task, epsilon: float, steps: int
) -> dict[str, list[Perturb]]:
    """Within the image's task, then on the vote, then blindly."""
    rivals = range(int(task.index))
    attack = functools.partial(functools.partial, attack_cem, method, steps, state, task, epsilon)
    return {
        "block": [attack(attacks.apgd, -1, 1.0)],
        "vote": [attack(attacks.apgd, rank, soft) for soft in _SOFTNESS for rank in rivals],
        "search": [attack(random_search, 0, _SOFTNESS[0])] if rivals else [],
    }


def _causes(predicted: np.ndarray, labels: np.ndarray, task: Task) -> dict[str, np.ndarray]:
    tasks = np.asarray(task.class_tasks)
    elsewhere = tasks[predicted] != tasks[labels]
    return {"lost_to_vote": elsewhere, "lost_to_block": ~elsewhere}


class CEM(Readout):
    """The classifier ensemble mechanism."""

    name, title, surrogate = "cem", "CEM", "primary"
    adaptive_attack = AdaptiveAttack(
        stages=_stages,
        summary="APGD within each task and on the vote, and a random search",
        titles=_TITLES,
        causes=_causes,
    )

    def scores(self, method: Any, state: State, features: jax.Array, task: Task) -> jax.Array:
        """The logits of the task that wins each image's vote."""
        primary, auxiliary = (method.logits(state, features, head) for head in method.heads)
        bank = state.extras["bank"]
        return cem.scores(features, primary, auxiliary, bank, task, method.neighbors)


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
