"""Deep model consolidation (Zhang et al., 2020).

Update: a fresh expert learns the new classes. Then a fresh student learns, on unlabeled images
alone, the previous network's old logits and the expert's new ones by mean squared error. Each
teacher's logits are centred for each image. No labeled image is stored.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import ClassVar

import jax
import jax.numpy as jnp

from ocl_jax._arrays import masked_mean
from ocl_jax._options import MOST_REPEATS, option
from ocl_jax.data import plans
from ocl_jax.data.tasks import Task, TaskData
from ocl_jax.errors import UserError
from ocl_jax.methods.base import Method, Phase
from ocl_jax.methods.offline.base import OfflineMethod
from ocl_jax.methods.state import Batches, Figures, Loss, Network, State, network


@dataclasses.dataclass(frozen=True, kw_only=True)
class DMC(OfflineMethod):
    """Deep model consolidation.

    Attributes:
        unlabeled_per_class: The number of random unlabeled images for each class so far, up to the
            whole pool. The configs set it to at least the number that CIL-QUD queries.
        consolidation_epochs: The number of epochs for which the student network trains.
        consolidation_rate: The student's learning rate.
    """

    uses_unlabeled: ClassVar[bool] = True
    refuses_recurring_classes: ClassVar[str] = "its two teachers must know different classes"

    learning_rate: float = option(0.1, low=0)
    unlabeled_per_class: int = option(5000, low=1, high=10**6)
    consolidation_epochs: int = option(100, low=1, high=MOST_REPEATS)
    consolidation_rate: float = option(0.01, low=0)

    def init(self, key: jax.Array, image_shape: Sequence[int]) -> State:
        """Makes the untrained state, with places for the two teachers."""
        state = super().init(key, image_shape)
        return state.keeping(teacher=network(state), expert=network(state))

    def check(self, tasks: Sequence[TaskData]) -> None:
        """Refuses to run without a pool, or with a task that its expert could not learn."""
        super().check(tasks)
        if not all(len(data.pool) for data in tasks):
            raise UserError("DMC consolidates on unlabeled images, but the pool is empty")
        if min(data.task.current.sum() for data in tasks) < 2:
            raise UserError(
                "DMC's expert learns a task's classes alone, so each task needs two classes"
            )

    def loss(self, key: jax.Array, state: State, batches: Batches, task: Task) -> Loss:
        """Returns the expert's loss on a labeled batch, or the student's on an unlabeled one."""
        if "labeled" in batches:
            return super().loss(key, state, batches, task.replace(seen=task.current))
        batch = batches["unlabeled"]
        pixels = self.view(key, batch)
        teachers = (state.replace(**state.extras[name]) for name in ("teacher", "expert"))
        old, new = (self.logits(teacher, self.embed(teacher, pixels)) for teacher in teachers)
        features, state = self.forward(state, pixels, batch.mask)
        errors = (self.logits(state, features) - targets(old, new, task)) ** 2
        return masked_mean(errors.mean(1, where=task.seen), batch.mask), (state, {})

    def begin_task(self, key: jax.Array, state: State, data: TaskData) -> tuple[State, Figures]:
        """Freezes the network as the teacher of the old classes, and starts the expert."""
        fresh = _fresh(self, key, data.labeled.image_shape)
        return super().begin_task(key, state.keeping(teacher=network(state)).replace(**fresh), data)

    def phases(self, state: State, data: TaskData) -> Sequence[Phase]:
        """Lists the expert's phase and then the student's. The first task has only the expert's."""
        (expert,) = super().phases(state, data)
        if data.task.index == 0:
            return [expert]

        def after_experts_epoch(key: jax.Array, state: State, epoch: int) -> State:
            state = self.keep_if_best(state, data, data.task.current)
            if epoch < self.epochs - 1:
                return state
            state = state.keeping(expert=network(self.picked(state)))
            return self.restart(state.replace(**_fresh(self, key, data.labeled.image_shape)))

        # The pool is shuffled, so its first images are a random choice.
        images = data.pool.select(slice(self.unlabeled_per_class * int(data.task.seen.sum())))
        steps = math.ceil(len(images) / self.batch_size)
        schedule = dataclasses.replace(self, learning_rate=self.consolidation_rate)
        student = dataclasses.replace(
            expert,
            plan=lambda rng: {"unlabeled": plans.shuffled(rng, images, self.batch_size, steps)},
            epochs=self.consolidation_epochs,
            learning_rates=lambda epochs: schedule.rates(epochs / self.consolidation_epochs),
        )
        return [dataclasses.replace(expert, after_epoch=after_experts_epoch), student]


def targets(old_logits: jax.Array, new_logits: jax.Array, task: Task) -> jax.Array:
    """Returns the student's targets `[N, C]`: each teacher's centred logits on its own classes."""

    def centred(logits: jax.Array, classes: jax.Array) -> jax.Array:
        return jnp.where(classes, logits - logits.mean(1, keepdims=True, where=classes), 0)

    return centred(old_logits, task.seen & ~task.current) + centred(new_logits, task.current)


@functools.partial(jax.jit, static_argnums=(0, 2))
def _fresh(method: Method, key: jax.Array, image_shape: Sequence[int]) -> Network:
    return network(method.init(key, image_shape))
