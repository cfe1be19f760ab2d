"""Learns one task: each phase's plans, run on the device in chunks of steps.

All randomness derives from the seed and the position in the run. So the length of a chunk never
changes the result, and training can continue exactly from the end of any chunk.
"""

import dataclasses
import enum
import functools
import math
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ocl_jax.data.plans import Plan
from ocl_jax.data.tasks import Task, TaskData
from ocl_jax.errors import UserError
from ocl_jax.methods.base import Batches, Method, State

# A chunk is long enough to hide the host's work, and short enough to answer a signal soon.
_CHUNK_SECONDS = 2.0
_CHUNK_STEPS = 128
_CHUNK_BYTES = 16 * 2**20


class Purpose(enum.IntEnum):
    """What a random key is for."""

    INIT = 0
    BEGIN_TASK = 1
    STEP = 2
    END_TASK = 3


def key_for(seed: int, purpose: Purpose, task: int | jax.Array = 0) -> jax.Array:
    """The run's key for one purpose in one task."""
    return jax.random.fold_in(jax.random.fold_in(jax.random.key(seed), purpose), task)


@dataclasses.dataclass(frozen=True)
class Chunk:
    """Steps that have just been taken.

    Attributes:
        state: The state after them. Its buffers are reused when the next chunk is asked for.
        steps_done: Steps of this task so far, over all its phases and epochs.
        scalars: What the steps logged, one entry for each step.
    """

    state: State
    steps_done: int
    scalars: dict[str, np.ndarray]


def learn_task(method: Method, state: State, data: TaskData, *, seed: int = 0) -> State:
    """Runs `begin_task`, every phase and `end_task`, exactly as a run with this seed does.

    The state that is passed in stays valid.

    Raises:
        UserError: The loss or the weights stopped being finite.
    """
    state = jax.tree.map(jnp.copy, state)
    state, _ = method.begin_task(key_for(seed, Purpose.BEGIN_TASK, data.task.index), state, data)
    for chunk in train(method, state, data, seed):
        state = chunk.state
    return method.end_task(key_for(seed, Purpose.END_TASK, data.task.index), state, data)


def count_steps(method: Method, state: State, data: TaskData) -> int:
    """How many steps a task takes."""
    rng = np.random.default_rng(0)
    return sum(_length(p.plan(rng)) * len(p.learning_rates) for p in method.phases(state, data))


def train(
    method: Method, state: State, data: TaskData, seed: int, steps_done: int = 0
) -> Iterator[Chunk]:
    """Runs a task's phases from step `steps_done`, consuming `state`. The first chunk is one step."""
    key, index = key_for(seed, Purpose.STEP, data.task.index), int(data.task.index)
    epoch_start, count = 0, 1
    for number, phase in enumerate(method.phases(state, data)):
        for epoch, rate in enumerate(phase.learning_rates):
            # Sequences that differ only in trailing zeros seed alike, hence the closing 1.
            plan = phase.plan(np.random.default_rng([seed, index, number, epoch, 1]))
            chunks = _Chunks(plan)
            batches, taken = chunks.read(steps_done - epoch_start, count)
            while taken:
                started = time.perf_counter()
                state, scalars, finite = _run_chunk(
                    phase.step, key, state, batches, data.task, np.float32(rate), np.int32(taken)
                )
                steps_done += taken
                # The device is busy now, so this reading costs no time.
                batches, following = chunks.read(steps_done - epoch_start, count)
                scalars = {name: np.asarray(values)[:taken] for name, values in scalars.items()}
                _check_finite(scalars["loss"], bool(finite), int(state.step), index)
                count = math.ceil(taken * _CHUNK_SECONDS / (time.perf_counter() - started))
                taken = following
                yield Chunk(state, steps_done, scalars)
            epoch_start += _length(plan)


def _length(plan: Plan) -> int:
    return len(next(iter(plan.values())).indices)


class _Chunks:
    """Reads a plan in pieces that all have one shape."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        step_bytes = sum(
            c.indices.shape[1] * math.prod(c.images.image_shape) for c in plan.values()
        )
        self._capacity = max(1, min(_CHUNK_STEPS, _CHUNK_BYTES // step_bytes))

    def read(self, start: int, count: int) -> tuple[Batches, int]:
        """Sends up to `count` steps to the device, and says how many there were."""
        count = min(count, self._capacity, _length(self._plan) - start)
        if count <= 0:
            return {}, 0
        padding = [(0, self._capacity - count), (0, 0)]
        batches = {
            name: column.images.take(
                np.pad(column.indices[start : start + count], padding, constant_values=-1)
            )
            for name, column in self._plan.items()
        }
        return jax.device_put(batches), count


@functools.partial(jax.jit, static_argnames="step", donate_argnames="state")
def _run_chunk(
    step: Callable[..., Any],
    key: jax.Array,
    state: State,
    batches: Batches,
    task: Task,
    learning_rate: jax.Array,
    count: jax.Array,
) -> tuple[State, dict[str, jax.Array], jax.Array]:
    """Takes the first `count` steps of `batches`; also says whether the weights are finite."""

    # Jitted, so that finding the names of the scalars does not trace the step a second time.
    @jax.jit
    def one_step(i: jax.Array, state: State) -> Any:
        batch = jax.tree.map(lambda x: x[i], batches)
        return step(jax.random.fold_in(key, state.step), state, batch, task, learning_rate)

    def body(carry: Any) -> Any:
        i, state, log = carry
        state, scalars = one_step(i, state)
        return i + 1, state, {name: log[name].at[i].set(scalars[name]) for name in log}

    first, capacity = jnp.int32(0), len(jax.tree.leaves(batches)[0])
    log = {name: jnp.zeros(capacity) for name in one_step.eval_shape(first, state)[1]}
    _, state, log = jax.lax.while_loop(lambda c: c[0] < count, body, (first, state, log))
    weights = jax.tree.leaves((state.params, state.batch_stats))
    return state, log, jnp.isfinite(jnp.concatenate([x.ravel() for x in weights])).all()


def _check_finite(losses: np.ndarray, weights_finite: bool, last_step: int, task: int) -> None:
    bad = np.flatnonzero(~np.isfinite(losses))
    if bad.size or not weights_finite:
        what = "the loss is" if bad.size else "the weights are"
        step = last_step - (len(losses) - 1 - bad[0] if bad.size else 0)
        raise UserError(
            f"{what} not finite at step {step} (task {task + 1}); try a lower learning rate"
        )
