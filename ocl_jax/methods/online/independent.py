"""Independent (Lopez-Paz and Ranzato, 2017): a network for each task. Task-IL only.

Update: Single's, on the current task's network. With `warm_start` it begins from the weights of the
network before, but with fresh norm statistics.

The config narrows the networks by the number of tasks, as the paper does.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar

import jax

from ocl_jax._arrays import join
from ocl_jax.data.tasks import Task, TaskData
from ocl_jax.errors import UserError
from ocl_jax.methods.base import Method, task_sizes
from ocl_jax.methods.state import Batches, Figures, Scalars, State, network


@dataclasses.dataclass(frozen=True, kw_only=True)
class Independent(Method):
    """A separate network for each task.

    The weights of the state are those of the network in training, and `extras["networks"]` stacks
    all of them.

    Attributes:
        warm_start: Start each task's network from the weights of the one before.
    """

    settings: ClassVar[tuple[str, ...]] = ("task_il",)
    refuses_recurring_classes: ClassVar[str] = "it gives each class to one network"
    beyond_protocol: ClassVar[tuple[str, ...]] = ("a network for each task",)

    warm_start: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.class_means or self.added_readouts:
            what = "class_means" if self.class_means else "name: an added readout"
            raise UserError(f"{what} needs one network for all tasks, which Independent lacks")

    def init(self, key: jax.Array, image_shape: Sequence[int]) -> State:
        """Makes the untrained state, with a network for every task."""
        one = super().init
        states = jax.lax.map(lambda k: one(k, image_shape), jax.random.split(key, self.num_tasks))
        networks = network(states)
        return _pick(states, 0).replace(extras={"networks": networks})

    def init_head(self, key: jax.Array, features: int) -> Any:
        """Returns the parameters of a linear head with the outputs of the largest task."""
        size = max(task_sizes(self))
        return jax.tree.map(lambda x: x[..., :size], super().init_head(key, features))

    def logits(self, state: State, features: jax.Array) -> jax.Array:
        """Returns `[N, C]`: the head's outputs, repeated in every task's columns."""
        logits = super().logits(state, features)
        return join([logits[:, :size] for size in task_sizes(self)], -1)

    def pseudo_label_classes(self, task: Task) -> jax.Array:
        """Returns the current task's classes `[C]`, since its network knows no others."""
        return task.current

    def predict(self, state: State, pixels: jax.Array, task: Task) -> jax.Array:
        """Returns the scores `[N, C]` of the task's own network."""
        own = _pick(state.extras["networks"], task.index)
        return super().predict(state.replace(**own), pixels, task)

    def begin_task(self, key: jax.Array, state: State, data: TaskData) -> tuple[State, Figures]:
        """Switches to the task's network, whose entry in the stack changes with the first step."""
        own = _pick(state.extras["networks"], data.task.index)
        if self.warm_start:
            own["params"] = state.params
        opt_state = self.optimizer(self.learning_rate).init(own["params"])
        return state.replace(**own, opt_state=opt_state), {}

    def step(
        self, key: jax.Array, state: State, batches: Batches, task: Task, *args: Any, **kwargs: Any
    ) -> tuple[State, Scalars]:
        """Trains the current network, and writes it back to the stack."""
        state, scalars = super().step(key, state, batches, task, *args, **kwargs)
        return _stacked(state, task), scalars

    def end_task(self, key: jax.Array, state: State, data: TaskData) -> State:
        """Writes the state's network, which with `averaging` is the average, into the stack."""
        return _stacked(state, data.task)


@jax.jit
def _stacked(state: State, task: Task) -> State:
    own, stack = network(state), state.extras["networks"]
    return state.keeping(networks=jax.tree.map(lambda s, x: s.at[task.index].set(x), stack, own))


@jax.jit
def _pick(stack: Any, index: jax.Array | int) -> Any:
    return jax.tree.map(lambda x: x[index], stack)
