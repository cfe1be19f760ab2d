"""The replay protocol that OpenACL and its baselines share (OpenACL, B.1)."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from ocl_jax import augment, memory
from ocl_jax._options import MOST_IN_A_BATCH, option
from ocl_jax.data.tasks import Batch, Task, blank_image
from ocl_jax.errors import UserError
from ocl_jax.methods import views
from ocl_jax.methods.base import Method
from ocl_jax.methods.inference import feature_width
from ocl_jax.methods.state import Batches, Scalars, State

_NORM_BATCHES, _NORM_BATCH_SIZE = 30, 32
_VIEW_STREAM = 2**21  # Sets a view's key apart from those that a method splits off.


def _simclr_view(key: jax.Array, images: jax.Array) -> jax.Array:
    return jnp.round(255 * augment.random_view(key, images / 255)).astype(jnp.uint8)


_AUGMENTATIONS: dict[str, Callable[[jax.Array, jax.Array], jax.Array]] = {
    "crop": functools.partial(views.weak, flip=False),
    "crop_flip": functools.partial(views.weak, flip=True),
    "simclr": _simclr_view,
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReplayMethod(Method):
    """An online method with a replay memory of labeled images.

    The memory is a ring buffer for each task in Task-IL, and one reservoir in Class-IL. Each
    incoming batch is stored once, without augmentation, after its last update.

    Attributes:
        memory_size: The number of stored images, which the tasks share equally in Task-IL. In a
            config file, 0 means the OpenACL paper's budget: 250 for each task in Task-IL and 4,000
            in Class-IL, or half of that below 35% labels.
        replay_size: The number of stored images that each update replays.
        replay_current_task: In Task-IL, replay images of the current task as well as of earlier
            ones. Class-IL always replays from the whole reservoir.
        discriminant: Also report the accuracy of a linear discriminant that is fitted to the stored
            images after each task, as `discriminant_acc`.
        augmentation: Augment the incoming and the replayed images in each update, before any view
            that the method makes itself. `crop` shifts by up to an eighth of the side, `crop_flip`
            also mirrors, and `simclr` is a resized crop with a flip and colour changes.
    """

    memory_size: int = option(4000, low=1, high=10**9)
    replay_size: int = option(10, low=1, high=MOST_IN_A_BATCH)
    replay_current_task: bool = True
    discriminant: bool = False
    augmentation: str = option("none", choices=("none", *_AUGMENTATIONS))

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.ring_for_each_task and self.memory_size < self.num_tasks:
            raise UserError(
                f"memory_size must be at least {self.num_tasks}, one image for each task, "
                f"not {self.memory_size}"
            )

    @property
    def ring_for_each_task(self) -> bool:
        """Whether the memory is a ring buffer for each task, and not one reservoir."""
        return not self.class_il

    def init(self, key: jax.Array, image_shape: Sequence[int]) -> State:
        """Makes the untrained state, with an empty memory."""
        item = {"images": blank_image(image_shape), "labels": jnp.int32(0)}
        rings = self.num_tasks if self.ring_for_each_task else 1
        empty = memory.create(item, self.memory_size, rings=rings)
        state = super().init(key, image_shape).replace(memory=empty)
        if self.discriminant:
            width = feature_width(self, state, image_shape)
            state = state.replace(discriminant=jnp.zeros((width + 1, self.num_classes)))
        return state

    def disclosures(self) -> list[str]:
        """Lists what the method uses beyond the protocol, such as fits to its memory."""
        norms = ["norm statistics measured on its memory after each task"] if self.averaging else []
        fitted = (
            ["a discriminant fitted to its memory after each task"] if self.discriminant else []
        )
        return [*super().disclosures(), *norms, *fitted]

    def also_storing(self, state: State, **examples: jax.Array) -> State:
        """Returns the state with room in each memory slot for arrays like these.

        An override of `items` must then supply arrays of those names.
        """
        assert state.memory is not None
        items = state.memory.items | memory.create(examples, self.memory_size).items
        return state.replace(memory=state.memory.replace(items=items))

    def items(self, state: State, batch: Batch) -> dict[str, Any]:
        """Returns the arrays `[N, ...]` to store for an incoming batch, after its last update."""
        return {"images": batch.images, "labels": batch.labels}

    def store(
        self, key: jax.Array, state: State, items: dict[str, Any], mask: jax.Array, task: Task
    ) -> State:
        """Offers the rows of `items` under the `[N]` mask to the memory, and returns the state."""
        assert state.memory is not None
        if self.ring_for_each_task:
            stored = memory.add_to_ring(state.memory, items, task.index, mask=mask)
        else:
            stored = memory.add_to_reservoir(key, state.memory, items, mask=mask)
        return state.replace(memory=stored)

    def replay(self, key: jax.Array, state: State, task: Task) -> Batch:
        """Returns a batch of `replay_size` distinct stored images, padded if there are too few."""
        return self.draw(key, state, task, self.replay_size)[0]

    def draw(
        self, key: jax.Array, state: State, task: Task, count: int
    ) -> tuple[Batch, dict[str, Any]]:
        """Returns a batch of `count` distinct stored images, and all arrays stored with them."""
        assert state.memory is not None
        eligible = None
        if not (self.class_il or self.replay_current_task):
            eligible = ~task.current[state.memory.items["labels"]]
        items, mask = memory.sample(key, state.memory, count, eligible=eligible)
        return self._augmented(key, Batch(items["images"], items["labels"], mask)), items

    def _augmented(self, key: jax.Array, batch: Batch) -> Batch:
        if view := _AUGMENTATIONS.get(self.augmentation):
            return batch.replace(images=view(jax.random.fold_in(key, _VIEW_STREAM), batch.images))
        return batch

    def _shown(self, key: jax.Array, batches: Batches) -> Batches:
        key = jax.random.fold_in(key, _VIEW_STREAM)  # `draw` may be given this very key.
        return {n: self._augmented(key, x) if n == "labeled" else x for n, x in batches.items()}

    def step(
        self,
        key: jax.Array,
        state: State,
        batches: Batches,
        task: Task,
        learning_rate: jax.Array | float,
        axis_name: str | None = None,
    ) -> tuple[State, Scalars]:
        """Trains on one incoming batch as `Method.step` does, then offers it to the memory."""
        step_key, store_key = jax.random.split(key)
        state, scalars = super().step(step_key, state, batches, task, learning_rate, axis_name)
        offered = self.items(state, batches["labeled"]), batches["labeled"].mask
        if axis_name is not None:
            # Every device stores every device's rows, so that the memories stay equal.
            offered = jax.lax.all_gather(offered, axis_name, tiled=True)
        return self.store(store_key, state, *offered, task), scalars


@functools.partial(jax.jit, static_argnums=0)
def stored_statistics(method: ReplayMethod, key: jax.Array, state: State) -> Any:
    """Returns the norm statistics that the state's weights give on stored images.

    A moving average of the network needs this: its weights are shorter than those that it averages,
    so the average of their statistics does not fit it.
    """

    def measure(stats: Any, key: jax.Array) -> tuple[Any, None]:
        assert state.memory is not None
        items, mask = memory.sample(key, state.memory, _NORM_BATCH_SIZE)
        pixels = Batch(items["images"], items["labels"], mask).pixels
        return method.forward(state.replace(batch_stats=stats), pixels, mask)[1].batch_stats, None

    return jax.lax.scan(measure, state.batch_stats, jax.random.split(key, _NORM_BATCHES))[0]
