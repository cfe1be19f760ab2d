"""iCaRL (Rebuffi et al., 2017), in the online form of the GEM and GSS papers.

Update: the incoming batch's cross-entropy, plus the KL divergence from the stored logits of one
random exemplar of each old class. After a task, herding on the logits picks each new class's
exemplars, old classes are cut to the same share, and all stored logits are renewed. An image gets
the class whose exemplars' mean logits are nearest.

Departures: all old tasks' exemplars share one pass, and herding and the stored logits are in
inference mode, since batch statistics of a single class would erase what tells it apart.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from ocl_jax import losses
from ocl_jax._arrays import MASKED
from ocl_jax._options import option
from ocl_jax.data.tasks import Batch, ImageSet, Task, TaskData
from ocl_jax.errors import UserError
from ocl_jax.methods.base import task_sizes
from ocl_jax.methods.herding import herding
from ocl_jax.methods.inference import logits_of
from ocl_jax.methods.readouts import stored_images
from ocl_jax.methods.replay import ReplayMethod
from ocl_jax.methods.state import Batches, Loss, State


@dataclasses.dataclass(frozen=True, kw_only=True)
class OnlineICaRL(ReplayMethod):
    """iCaRL in one pass over each task.

    `replay_size` and `replay_current_task` have no effect.

    Attributes:
        distillation_weight: The weight of the distillation on the exemplars.
    """

    refuses_recurring_classes: ClassVar[str] = "it picks a class's exemplars once"
    beyond_protocol: ClassVar[tuple[str, ...]] = (
        "task boundaries",
        "a second reading of each task's labeled images",
    )

    distillation_weight: float = option(1.0, low=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.memory_size < self.num_classes:
            raise UserError(
                f"memory_size must be at least {self.num_classes}, one exemplar for each class, "
                f"not {self.memory_size}"
            )

    def init(self, key: jax.Array, image_shape: Sequence[int]) -> State:
        """Makes the untrained state, with places for the exemplars' logits and the class means."""
        classes = self.num_classes
        state = self.also_storing(super().init(key, image_shape), logits=jnp.zeros(classes))
        return state.keeping(means=jnp.zeros((classes, classes)), known=jnp.zeros(classes, bool))

    def predict(self, state: State, pixels: jax.Array, task: Task) -> jax.Array:
        """Returns `[N, C]`: minus the squared distance of the logits to each class's mean.

        Classes that have no mean yet all score alike.
        """
        logits = super().predict(state, pixels, task)
        return _nearness(logits, state.extras["means"], state.extras["known"])

    def loss(self, key: jax.Array, state: State, batches: Batches, task: Task) -> Loss:
        """Returns the incoming batch's cross-entropy plus the distillation on exemplars.

        The exemplars' labels only choose their softmaxes.
        """
        assert state.memory is not None
        items = state.memory.items
        classes = jnp.arange(max(self.num_classes - task_sizes(self)[-1], 1))
        members = state.memory.filled & (items["labels"] == classes[:, None])
        slots = jnp.where(members, jax.random.uniform(key, members.shape[1:]), -1).argmax(1)
        old = members.any(1)
        exemplars = self._augmented(key, Batch(items["images"][slots], classes, old))
        features, state = self.forward(state, exemplars.pixels, old)
        divergence = losses.consistency(
            self.logits(state, features),
            items["logits"][slots],
            mask=old,
            class_mask=self.class_mask(classes, task),
        )
        # GSS's code averages over the outputs too; GEM's sums over the old tasks.
        divergence *= 1 / self.num_classes if self.class_il else task.index
        loss, (state, _) = super().loss(key, state, batches, task)
        return loss + self.distillation_weight * divergence, (state, {"distillation": divergence})

    def store(
        self, key: jax.Array, state: State, items: dict[str, Any], mask: jax.Array, task: Task
    ) -> State:
        """Stores nothing until the task ends."""
        return state

    def end_task(self, key: jax.Array, state: State, data: TaskData) -> State:
        """Picks and cuts the exemplars, which lie class by class in the order of their picking."""
        assert state.memory is not None
        memory, seen = jax.device_get(state.memory), np.flatnonzero(data.task.seen)
        stored = stored_images(state, data)
        quota, parts = self.memory_size // len(seen), []

        columns = np.asarray(data.task.current) | self.class_il
        new_logits = logits_of(self, state, data.labeled)[:, columns]
        for label in seen:
            own = np.flatnonzero(data.labeled.labels == label)
            if own.size:
                parts.append(data.labeled.select(own[herding(new_logits[own], quota)]))
            else:
                parts.append(stored.select(np.flatnonzero(stored.labels == label)[:quota]))
        exemplars = ImageSet.join(parts)
        outputs, spare = logits_of(self, state, exemplars), self.memory_size - len(exemplars)
        batch = exemplars.take(np.pad(np.arange(len(exemplars)), (0, spare), constant_values=-1))
        items: dict[str, Any] = {"images": batch.images, "labels": batch.labels}
        items["logits"] = np.pad(outputs, [(0, spare), (0, 0)])
        members = exemplars.labels == np.arange(self.num_classes)[:, None]
        means = (members / np.maximum(members.sum(1, keepdims=True), 1) @ outputs).astype("float32")
        state = state.replace(memory=memory.replace(items=items, filled=batch.mask))
        return jax.device_put(state.keeping(means=means, known=members.any(1)))


@jax.jit
def _nearness(logits: jax.Array, means: jax.Array, known: jax.Array) -> jax.Array:
    return jnp.where(known, -jnp.square(logits[:, None] - means).sum(2), MASKED)
