"""Learns one task: each phase's plans, run on the device in chunks of steps.

All randomness derives from the seed and the position in the run. So the length of a chunk never
changes the result, and training can continue exactly from the end of any chunk.
"""

import dataclasses
import functools
import inspect
import math
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ocl_jax import _heap
from ocl_jax._keys import Purpose, key_for
from ocl_jax.data.plans import Plan
from ocl_jax.data.tasks import Task, TaskData
from ocl_jax.errors import DivergedError
from ocl_jax.methods import diagnostics, readouts
from ocl_jax.methods.base import Method
from ocl_jax.methods.replay import ReplayMethod, stored_statistics
from ocl_jax.methods.state import Batches, Figures, State
from ocl_jax.training import chunks, devices, stand_ins

# A chunk is long enough to hide the host's work, and short enough to answer a signal soon.
_CHUNK_SECONDS = 2.0
_CHUNK_STEPS = 128
_CHUNK_BYTES = 16 * 2**20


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
    """Trains a method on one task, exactly as a run with this seed does.

    The state that is passed in stays valid.

    Raises:
        UserError: The task does not suit the method, or the loss stopped being finite.
    """
    if data.recurring is not None:
        diagnostics.require_recurring_classes_allowed(method)
    method.check([data])
    state = jax.tree.map(jnp.copy, state)
    state, _ = begin_task(method, state, data, seed)
    for chunk in train(method, state, data, seed):
        state = chunk.state
    return end_task(method, state, data, seed)


def begin_task(method: Method, state: State, data: TaskData, seed: int) -> tuple[State, Figures]:
    """The method's `begin_task`, with this seed's key."""
    key = key_for(seed, Purpose.BEGIN_TASK, data.task.index)
    return diagnostics.require_beginning_form(method.begin_task(key, state, data))


def end_task(method: Method, state: State, data: TaskData, seed: int) -> State:
    """The method's `end_task`, after an average's norm statistics and before added readouts."""
    key = key_for(seed, Purpose.END_TASK, data.task.index)
    if method.averaging and isinstance(method, ReplayMethod):
        stats = stored_statistics(method, jax.random.fold_in(key, 1), state)
        state = state.replace(batch_stats=stats)
    state = diagnostics.require_ending_form(method.end_task(key, state, data))
    return readouts.fitted(method, state, data)


def count_steps(method: Method, state: State, data: TaskData) -> int:
    """How many steps a task takes."""
    rng = np.random.default_rng(0)
    return sum(_length(p.plan(rng)) * p.epochs for p in method.phases(state, data))


def train(
    method: Method,
    state: State,
    data: TaskData,
    seed: int,
    steps_done: int = 0,
    longest_chunk: int = _CHUNK_STEPS,
) -> Iterator[Chunk]:
    """Runs a task from step `steps_done` on, consuming `state`. The first chunk is one step."""
    key, index = key_for(seed, Purpose.STEP, data.task.index), int(data.task.index)
    epoch_start, count, state = 0, 1, _unaliased(devices.arrays_from_first_host(state))
    for number in range(len(method.phases(state, data))):
        phase = method.phases(state, data)[number]
        for epoch in range(phase.epochs):
            # Sequences that differ only in trailing zeros seed alike, hence the closing 1.
            plan = phase.plan(np.random.default_rng([seed, index, number, epoch, 1]))
            places = np.linspace(epoch, epoch + 1, _length(plan), endpoint=False)
            if steps_done - epoch_start >= _length(plan):
                epoch_start += _length(plan)
                continue
            given = stand_ins.prepared(method, _shared(phase.step), state, plan)
            reader, inner = _PlanReader(given.plan, phase.learning_rates(places)), given.state
            inputs, taken = reader.read(steps_done - epoch_start, count)
            while taken:
                _heap.release_holes()
                started = time.perf_counter()
                inner, log, finite = chunks.run(
                    _shared(phase.step), key, inner, inputs, data.task, taken
                )
                steps_done += taken
                # The device is busy now, so this reading costs no time.
                inputs, following = reader.read(steps_done - epoch_start, count)
                scalars = {name: np.asarray(values)[:taken] for name, values in log.items()}
                state = given.with_pixels(inner)
                _check_finite(scalars["loss"], bool(finite), int(state.step), index)
                rate = taken / (time.perf_counter() - started)
                count, taken = devices.highest(math.ceil(rate * _CHUNK_SECONDS)), following
                count = min(count, longest_chunk)
                if phase.after_epoch and not following:
                    epoch_key = key_for(seed, Purpose.AFTER_EPOCH, index)
                    epoch_key = jax.random.fold_in(epoch_key, steps_done)
                    state = _unaliased(
                        devices.arrays_from_first_host(phase.after_epoch(epoch_key, state, epoch))
                    )
                yield Chunk(state, steps_done, scalars)
            epoch_start += _length(plan)


def take_step(
    step: Callable[..., Any], state: State, plan: Plan, task: Task, batches: Batches
) -> State:
    """One step on batches like a plan's, by the program that `train` compiles. For checks."""
    rows = _PlanReader(plan, np.zeros(0)).capacity
    inputs = jax.tree.map(lambda x: np.stack([x] * rows), (batches, np.float32(0.05)))
    key, state = key_for(0, Purpose.STEP), jax.tree.map(jnp.copy, state)
    return chunks.run(_shared(step), key, state, jax.device_put(inputs), task, 1)[0]


def blank_inputs(plan: Plan) -> chunks.Inputs:
    """Inputs of the shapes that `train` gives each chunk of a plan. For checks."""
    return _PlanReader(plan, np.zeros(1)).read(0, 1)[0]


def _length(plan: Plan) -> int:
    return len(next(iter(plan.values())).indices)


def _unaliased(state: State) -> State:
    """Copies each array that the state holds a second time, since none can be donated twice."""
    seen: set[int] = set()

    def own(x: jax.Array) -> jax.Array:
        address = x.addressable_data(0).unsafe_buffer_pointer()
        x = jnp.copy(x) if address in seen else x
        seen.add(address)
        return x

    return jax.tree.map(own, state)


def _shared(step: Callable[..., Any]) -> Callable[..., Any]:
    """One step for equal methods, whose bound methods differ and would each be compiled."""
    return _bind(step.__func__, step.__self__) if inspect.ismethod(step) else step


@functools.lru_cache(maxsize=64)
def _bind(function: Any, method: Method) -> Callable[..., Any]:
    return function.__get__(method)


class _PlanReader:
    """Reads a plan in pieces that all have one shape."""

    def __init__(self, plan: Plan, rates: np.ndarray) -> None:
        self._plan, self._rates = plan, np.asarray(rates, np.float32)
        step_bytes = sum(
            c.indices.shape[1] * math.prod(c.images.image_shape) for c in plan.values()
        )
        self.capacity = max(1, min(_CHUNK_STEPS, _CHUNK_BYTES // step_bytes))

    def read(self, start: int, count: int) -> tuple[Any, int]:
        """Sends the batches and rates of up to `count` steps to the device, and says how many."""
        count = min(count, self.capacity, _length(self._plan) - start)
        if count <= 0:
            return None, 0
        padding = [(0, self.capacity - count), (0, 0)]
        batches = {
            name: column.images.take(
                np.pad(column.indices[start : start + count], padding, constant_values=-1)
            )
            for name, column in self._plan.items()
        }
        rates = np.pad(self._rates[start : start + count], padding[0])
        return devices.put((batches, rates)), count


def _check_finite(losses: np.ndarray, weights_finite: bool, last_step: int, task: int) -> None:
    bad = np.flatnonzero(~np.isfinite(losses))
    if bad.size or not weights_finite:
        what = "the loss is" if bad.size else "the weights are"
        step = last_step - (len(losses) - 1 - bad[0] if bad.size else 0)
        raise DivergedError(
            f"{what} not finite at step {step} (task {task + 1}); try a lower learning rate"
        )
