"""Takes a chunk of steps on the device, with nothing sent back to the host in between.

A chunk's length varies, and must not cost a compilation. On the CPU it is one program with a loop.
A GPU would report that loop's condition to the host at every turn and stand idle meanwhile, so on
an accelerator the host queues one program for each step, and waits only for the last.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from ocl_jax._arrays import join
from ocl_jax.data.tasks import Task
from ocl_jax.methods import averaging
from ocl_jax.methods.diagnostics import require_same_layout
from ocl_jax.methods.state import Batches, Scalars, State
from ocl_jax.models import sharding
from ocl_jax.training import devices

Step = Callable[..., tuple[State, Scalars]]
Inputs = tuple[Batches, jax.Array]
"""The batches and the learning rates, with a first axis that has room for the longest chunk."""
Outcome = tuple[State, Scalars, jax.Array]
"""The state, what each step logged, and whether the weights are finite."""


class Progress(struct.PyTreeNode):
    """A chunk under way: how many steps it has taken, the state after them, and their scalars."""

    taken: jax.Array
    state: State
    log: Scalars


def run(
    step: Step, key: jax.Array, state: State, inputs: Inputs, task: Task, count: int
) -> Outcome:
    """Takes the first `count` steps of `inputs` on the devices of all hosts, consuming `state`."""
    arguments = key, state, inputs, task
    if _loops_on_device():
        return devices.on_every_host(functools.partial(looped, step), *arguments, np.int32(count))
    return devices.on_every_host(functools.partial(queued, step, count=count), *arguments)


def compiled_steps() -> int:
    """How many step programs this process holds."""
    return looped._cache_size() + advance._cache_size()  # type: ignore[attr-defined]


@functools.partial(jax.jit, static_argnames="step", donate_argnames="state")
def looped(
    step: Step, key: jax.Array, state: State, inputs: Inputs, task: Task, count: jax.Array
) -> Outcome:
    """A chunk as one program."""
    progress = jax.lax.while_loop(
        lambda progress: progress.taken < count,
        lambda progress: _advance(step, key, progress, inputs, task),
        _start(step, key, state, inputs, task),
    )
    return _finish(progress)


def queued(
    step: Step, key: jax.Array, state: State, inputs: Inputs, task: Task, count: int
) -> Outcome:
    """A chunk as a program for each step."""
    progress = start(step, key, state, inputs, task)
    for _ in range(count):
        progress = advance(step, key, progress, inputs, task)
    return finish(progress)


def _loops_on_device() -> bool:
    return jax.default_backend() == "cpu"


def _start(step: Step, key: jax.Array, state: State, inputs: Inputs, task: Task) -> Progress:
    first, state = jnp.int32(0), averaging.swap_in(state)
    # An eager run must meet the step's errors with real values.
    try_step = _take if jax.config.values["jax_disable_jit"] else _take.eval_shape
    names = try_step(step, key, state, inputs, task, first)[1]
    log = {name: jnp.zeros(len(inputs[1])) for name in names}
    return sharding.whole(Progress(first, state, log))


def _advance(
    step: Step, key: jax.Array, progress: Progress, inputs: Inputs, task: Task
) -> Progress:
    state, scalars = _take(step, key, progress.state, inputs, task, progress.taken)
    log = {name: row.at[progress.taken].set(scalars[name]) for name, row in progress.log.items()}
    return sharding.whole(Progress(progress.taken + 1, state, log))


def _finish(progress: Progress) -> Outcome:
    state = averaging.swap_out(progress.state)
    weights = jax.tree.leaves((state.params, state.batch_stats))
    finite = jnp.isfinite(join([x.ravel() for x in weights])).all()
    return sharding.whole((state, progress.log, finite))


# Jitted, so that finding the names of the scalars does not trace the step a second time.
@functools.partial(jax.jit, static_argnames="step")
def _take(
    step: Step, key: jax.Array, state: State, inputs: Inputs, task: Task, index: jax.Array
) -> Any:
    batches, learning_rate = jax.tree.map(lambda x: x[index], inputs)
    after, scalars = step(jax.random.fold_in(key, state.step), state, batches, task, learning_rate)
    require_same_layout(state, after)
    return sharding.whole((averaging.averaged(after), scalars))


start = jax.jit(_start, static_argnames="step", donate_argnames="state")
advance = jax.jit(_advance, static_argnames="step", donate_argnames="progress")
finish = jax.jit(_finish, donate_argnames="progress")
