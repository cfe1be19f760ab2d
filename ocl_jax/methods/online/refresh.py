"""Refresh learning (Wang et al., 2024), on top of ER.

Update: first unlearn. Each tensor moves up the incoming batch's gradient, by `unlearning_rate`
times its own norm, with a little noise, and less where the Fisher information is high. ER's step
then starts from there. After a task, the Fisher information is estimated anew.

This is the rule of the authors' code, which differs from their text. Departure: the Fisher
information comes from the task's stored images, in inference mode, so nothing is read twice.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree

from ocl_jax._options import option
from ocl_jax.data.tasks import Batch, Task, TaskData
from ocl_jax.methods.base import Method
from ocl_jax.methods.online.er import ER
from ocl_jax.methods.optimizers import Optimizer
from ocl_jax.methods.state import Batches, Scalars, State

_FISHER_WEIGHT, _FISHER_DECAY = 1e-3, 1e-5


@dataclasses.dataclass(frozen=True, kw_only=True)
class Refresh(ER):
    """Refresh learning: experience replay after a step of unlearning.

    Attributes:
        unlearning_rate: The length of the unlearning step, as a share of each tensor's norm.
        noise: The scale of the noise in that step.
    """

    beyond_protocol: ClassVar[tuple[str, ...]] = ("task boundaries",)

    optimizer = Optimizer(weight_decay=1e-4)
    unlearning_rate: float = option(1e-5, low=0)
    noise: float = option(1e-3, low=0)

    def init(self, key: jax.Array, image_shape: Sequence[int]) -> State:
        """Makes the untrained state, with a place for the Fisher information."""
        state = super().init(key, image_shape)
        return state.keeping(fisher=optax.tree.zeros_like(state.params))

    def update(
        self,
        key: jax.Array,
        state: State,
        batches: Batches,
        task: Task,
        learning_rate: jax.Array | float,
        axis_name: str | None = None,
    ) -> tuple[State, Scalars]:
        """Takes a step of unlearning on the incoming batch, and then ER's update."""
        incoming_loss = functools.partial(Method.loss, self)
        grads, _, _ = self.gradient(incoming_loss, key, state, batches, task, axis_name)
        flat, unravel = ravel_pytree(state.params)
        noise = unravel(jax.random.normal(jax.random.fold_in(key, 2**20), flat.shape))

        def unlearn(x: jax.Array, g: jax.Array, noise: jax.Array, fisher: jax.Array) -> jax.Array:
            ascent = jnp.linalg.norm(x) * g / jnp.maximum(jnp.linalg.norm(g), 1e-20)
            move = (ascent + self.noise * noise) / (1 + _FISHER_WEIGHT * fisher)
            return x + self.unlearning_rate * move

        params = jax.tree.map(unlearn, state.params, grads, noise, state.extras["fisher"])
        state = state.replace(params=params)
        return super().update(key, state, batches, task, learning_rate, axis_name)

    def end_task(self, key: jax.Array, state: State, data: TaskData) -> State:
        """Renews the Fisher information."""
        return state.keeping(fisher=self.fisher(state, data.task))

    @functools.partial(jax.jit, static_argnums=0)
    def fisher(self, state: State, task: Task) -> Any:
        """Returns the Fisher information of each weight, from the task's stored images."""
        assert state.memory is not None
        items = state.memory.items
        own = state.memory.filled & task.current[items["labels"]]
        slots, stored = jnp.argsort(~own), Batch(items["images"], items["labels"], own)

        def add(i: jax.Array, total: Any) -> Any:
            one = jax.tree.map(lambda x: x[slots[i]][None], stored)

            def surprise(params: Any) -> jax.Array:
                at = state.replace(params=params)
                return self.cross_entropy(self.predict(at, one.pixels, task), one, task)

            value, grads = jax.value_and_grad(surprise)(state.params)
            return jax.tree.map(lambda t, g: t + jnp.exp(-value) * g * g / own.sum(), total, grads)

        earlier = optax.tree.scale(_FISHER_DECAY, state.extras["fisher"])
        return jax.lax.fori_loop(0, own.sum(), add, earlier)
