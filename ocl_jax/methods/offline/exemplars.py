"""A memory with equally many labeled images of each class, filled as the class is learned.

A class with fewer images than its share stores them all. With `fixed_total`, the classes seen so
far share the slots of those still to come, and give them up as those arrive, as in iCaRL's paper.
"""

import dataclasses
import logging
import math
from collections.abc import Sequence
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from ocl_jax import memory
from ocl_jax._options import option
from ocl_jax.data.tasks import ImageSet, TaskData, blank_image
from ocl_jax.errors import UserError
from ocl_jax.methods.offline.base import OfflineMethod
from ocl_jax.methods.state import State


@dataclasses.dataclass(frozen=True, kw_only=True)
class ExemplarMethod(OfflineMethod):
    """An offline method that stores exemplars of each class, and shuffles them into later tasks.

    Attributes:
        memory_per_class: The number of stored images of each class. A class with fewer images
            stores all of them, with a warning; as anchors, they are repeated to fill its places.
        fixed_total: The classes seen so far share the whole memory, and give places up as new
            classes arrive.
        stored_ratio: An epoch repeats the stored images until it has at least this many for each
            new image. It is for schedules of few epochs, which would hardly show them. CIL-QUD+ and
            the lower bounds draw their stored images in other ways.
    """

    refuses_recurring_classes: ClassVar[str] = "it stores a class's images once, in its own task"

    memory_per_class: int = option(100, low=1, high=10**6)
    fixed_total: bool = False
    stored_ratio: float = option(0.0, low=0, high=100)

    @property
    def stored_per_class(self) -> int:
        """The number of stored images of each class, once all classes have been seen."""
        return self.memory_per_class

    def _share(self, classes: jax.Array) -> int:
        """Returns how many slots a class has while the memory holds the classes of a `[C]` mask."""
        if not self.fixed_total:
            return self.stored_per_class
        return self.num_classes * self.stored_per_class // max(int(np.sum(classes)), 1)

    def init(self, key: jax.Array, image_shape: Sequence[int]) -> State:
        """Makes the untrained state, with an empty memory."""
        if not (capacity := self.num_classes * self.stored_per_class):
            return super().init(key, image_shape)
        item = {"images": blank_image(image_shape), "labels": jnp.int32(0)}
        empty = memory.create(item, capacity, rings=1 if self.fixed_total else self.num_classes)
        return super().init(key, image_shape).replace(memory=empty)

    def check(self, tasks: Sequence[TaskData]) -> None:
        """Refuses a class with no image to store."""
        super().check(tasks)
        for data in tasks:
            if not np.isin(np.flatnonzero(data.task.current), data.labeled.labels).all():
                number = int(data.task.index) + 1
                raise UserError(f"a class of task {number} has no labeled training image")

    def training_images(self, state: State, data: TaskData) -> ImageSet:
        """Returns the task's labeled images, followed by the stored images of earlier classes."""
        earlier = self.exemplars(state, data, data.task.seen & ~data.task.current)
        repeats = math.ceil(self.stored_ratio * len(data.labeled) / len(earlier)) if earlier else 0
        repeated = earlier.select(np.tile(np.arange(len(earlier)), max(repeats, 1)))
        return ImageSet.join([data.labeled, repeated])

    def end_task(self, key: jax.Array, state: State, data: TaskData) -> State:
        """Restores the best epoch's network, and stores images of the new classes."""
        return self.store(key, super().end_task(key, state, data), data)

    def stored(self, state: State, classes: jax.Array) -> ImageSet:
        """Returns `stored_per_class` stored images of each class in a `[C]` mask.

        A class that has fewer repeats its images.
        """
        return self._dealt(state, np.asarray(classes) * self.stored_per_class)

    def exemplars(self, state: State, data: TaskData, classes: jax.Array) -> ImageSet:
        """Returns each stored image of the classes in a `[C]` mask once, class by class."""
        if state.memory is None:
            return data.labeled.select(slice(0))
        # Steps are counted before anything is stored, so the counts to come stand in.
        share, held = self._share(classes), self._held(state)
        counts = np.minimum(share if data.class_sizes is None else data.class_sizes, share)
        if not self.fixed_total:  # Otherwise what a class holds now is not what it will hold.
            counts = np.where(held, held, counts)
        return self._dealt(state, np.asarray(classes) * counts)

    def priorities(self, key: jax.Array, state: State, data: TaskData) -> np.ndarray:
        """Returns priorities `[N]` for the task's labeled images; each class stores its highest.

        By default the priorities are random.
        """
        return generator(key).random(len(data.labeled))

    def store(self, key: jax.Array, state: State, data: TaskData) -> State:
        """Returns the state with the task's classes stored, as far as each has images."""
        if state.memory is None:
            return state
        order = np.argsort(-self.priorities(key, state, data), kind="stable")
        filled, share, chosen = state.memory, self._share(data.task.seen), {}
        if self.fixed_total:
            kept = self._dealt(state, np.minimum(self._held(state), share))
            chosen = {c: kept.select(kept.labels == c) for c in np.unique(kept.labels)}
            filled = jax.tree.map(jnp.zeros_like, filled)
        for label in np.flatnonzero(data.task.current):
            chosen[label] = data.labeled.select(order[data.labeled.labels[order] == label][:share])
        for label, images in sorted(chosen.items()):
            batch, ring = images.take(np.arange(len(images))), 0 if self.fixed_total else label
            filled = _add(filled, {"images": batch.images, "labels": batch.labels}, ring)
        state = state.replace(memory=filled)
        fewest = self._held(state)[np.asarray(data.task.current)].min()
        if fewest < self.stored_per_class:
            logging.getLogger(__name__).warning(
                "Warning: a class of task %d has only %d images for its %d slots of the memory.",
                *(int(data.task.index) + 1, fewest, self.stored_per_class),
            )
        return state

    def _held(self, state: State) -> np.ndarray:
        """Returns `[C]`: how many images each class has stored."""
        assert state.memory is not None
        labels = np.asarray(state.memory.items["labels"])[np.asarray(state.memory.filled)]
        return np.bincount(labels, minlength=self.num_classes)

    def _dealt(self, state: State, counts: np.ndarray) -> ImageSet:
        """Returns `counts[c]` stored images of each class c, repeating them if they run out."""
        assert state.memory is not None
        held, filled = self._held(state), np.asarray(state.memory.filled)
        # The slots are in the order of their classes. An empty class is lent the last slot.
        slots, starts = np.append(np.flatnonzero(filled), -1), np.cumsum(held) - held
        # Indexing copies them, as it must: training reuses the state's buffers.
        images = np.asarray(state.memory.items["images"])[slots]
        labels, places = _runs(counts)
        rows = np.where(held[labels], starts[labels] + places % np.maximum(held[labels], 1), -1)
        return ImageSet((images,), rows % len(slots), labels.astype(np.int32))


def _runs(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns each entry's run and its place in that run, for consecutive runs of these lengths."""
    runs = np.repeat(np.arange(len(counts)), counts)
    return runs, np.arange(len(runs)) - (np.cumsum(counts) - counts)[runs]


def generator(key: jax.Array) -> np.random.Generator:
    """Returns a NumPy generator that follows from a JAX key, for draws on the host."""
    return np.random.default_rng(np.asarray(jax.random.key_data(key)))


_add = jax.jit(memory.add_to_ring)
