"""A memory with equally many labeled images of each class, filled as the class is learned.

A class with fewer images than its share stores them all.
"""

import dataclasses
import logging
from collections.abc import Sequence
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from ocl_jax import memory
from ocl_jax._options import option
from ocl_jax.data.tasks import ImageSet, TaskData
from ocl_jax.errors import UserError
from ocl_jax.methods.offline.base import OfflineMethod
from ocl_jax.methods.state import State


@dataclasses.dataclass(frozen=True, kw_only=True)
class ExemplarMethod(OfflineMethod):
    """Trains on a task's images shuffled with the stored ones, and stores some after the task."""

    refuses_recurring_classes: ClassVar[str] = "it stores a class's images once, in its own task"

    memory_per_class: int = option(100, low=1)

    @property
    def stored_per_class(self) -> int:
        """The memory's slots for each class. Class c has the c-th run of them."""
        return self.memory_per_class

    def init(self, key: jax.Array, image_shape: Sequence[int]) -> State:
        """Adds an empty memory."""
        item = {"images": jnp.zeros(image_shape, jnp.uint8), "labels": jnp.int32(0)}
        capacity = self.num_classes * self.stored_per_class
        empty = memory.create(item, capacity, rings=self.num_classes)
        return super().init(key, image_shape).replace(memory=empty)

    def check(self, tasks: Sequence[TaskData]) -> None:
        """Refuses a class with no image to store."""
        super().check(tasks)
        for data in tasks:
            if not np.isin(np.flatnonzero(data.task.current), data.labeled.labels).all():
                number = int(data.task.index) + 1
                raise UserError(f"a class of task {number} has no labeled training image")

    def training_images(self, state: State, data: TaskData) -> ImageSet:
        """The task's images, then the stored ones of earlier classes."""
        earlier = self.exemplars(state, data, data.task.seen & ~data.task.current)
        return ImageSet.join([data.labeled, earlier])

    def end_task(self, key: jax.Array, state: State, data: TaskData) -> State:
        """Goes back to the best epoch, and stores images of the new classes."""
        return self.store(key, super().end_task(key, state, data), data)

    def stored(self, state: State, classes: jax.Array) -> ImageSet:
        """`stored_per_class` images of each class in a `[C]` mask; a small class's repeat."""
        return self._dealt(state, np.asarray(classes) * self.stored_per_class)

    def exemplars(self, state: State, data: TaskData, classes: jax.Array) -> ImageSet:
        """Each stored image of the classes in a `[C]` mask once, class by class."""
        # Steps are counted before anything is stored, so the counts to come stand in.
        sizes = self.stored_per_class if data.class_sizes is None else data.class_sizes
        held = self._held(state)
        counts = np.where(held, held, np.minimum(sizes, self.stored_per_class))
        return self._dealt(state, np.asarray(classes) * counts)

    def priorities(self, key: jax.Array, state: State, data: TaskData) -> np.ndarray:
        """A score for each of the task's images. Each class stores its highest; here at random."""
        return generator(key).random(len(data.labeled))

    def store(self, key: jax.Array, state: State, data: TaskData) -> State:
        """Fills the slots of the task's classes, as far as each has images."""
        assert state.memory is not None
        order = np.argsort(-self.priorities(key, state, data), kind="stable")
        filled = state.memory
        for label in np.flatnonzero(data.task.current):
            chosen = order[data.labeled.labels[order] == label][: self.stored_per_class]
            batch = data.labeled.take(chosen)
            filled = _add(filled, {"images": batch.images, "labels": batch.labels}, label)
        state = state.replace(memory=filled)
        if (
            fewest := self._held(state)[np.asarray(data.task.current)].min()
        ) < self.stored_per_class:
            logging.getLogger(__name__).warning(
                "Warning: a class of task %d has only %d images for its %d slots of the memory.",
                *(int(data.task.index) + 1, fewest, self.stored_per_class),
            )
        return state

    def _held(self, state: State) -> np.ndarray:
        """`[C]`: how many images each class has stored."""
        assert state.memory is not None
        return np.minimum(np.asarray(state.memory.offered), self.stored_per_class)

    def _dealt(self, state: State, counts: np.ndarray) -> ImageSet:
        """This many of each class's stored images, which start over when they run out."""
        assert state.memory is not None
        held = np.maximum(self._held(state), 1)
        labels, places = _runs(held)
        # Indexing copies them, as it must: training reuses the state's buffers.
        images = np.asarray(state.memory.items["images"])[labels * self.stored_per_class + places]
        distinct, starts = ImageSet.of(images, labels), np.cumsum(held) - held
        labels, places = _runs(counts)
        return distinct.select(starts[labels] + places % held[labels])


def _runs(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For runs of these lengths one after another: each entry's run, and its place in that."""
    runs = np.repeat(np.arange(len(counts)), counts)
    return runs, np.arange(len(runs)) - (np.cumsum(counts) - counts)[runs]


def generator(key: jax.Array) -> np.random.Generator:
    """A generator for draws on the host."""
    return np.random.default_rng(np.asarray(jax.random.key_data(key)))


_add = jax.jit(memory.add_to_ring)
