"""Checks that a method of your own keeps its contract with the training loop."""

import dataclasses
import functools
import inspect
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ocl_jax._keys import Purpose, key_for
from ocl_jax.configuration.blueprint import build_blueprint
from ocl_jax.data import Batch, TaskData
from ocl_jax.data.plans import first_batches
from ocl_jax.errors import UserError
from ocl_jax.methods import Method, Phase, State
from ocl_jax.methods.readouts import all_scores
from ocl_jax.training import chunks, loop

__all__ = ["check_contract"]

_BROKEN = "the method breaks the contract"


def check_contract(config: Mapping[str, Any]) -> None:
    """Trains a config's method, and checks what runs rely on. Use a small data set.

    Raises:
        AssertionError: A clause is broken. The message says which.
    """
    if not hasattr(config, "items"):
        raise UserError('check_contract takes a config, such as get_config("class_il")')
    blueprint = build_blueprint(config)
    try:
        trial = Trial(blueprint.method, blueprint.stages)
    except UserError as error:
        raise AssertionError(f"{_BROKEN}: {error}") from error
    for clause in CLAUSES:
        clause(trial)


class Trial:
    """A method that has learned some tasks.

    Attributes:
        states: Before the first task, and after each.
        compilations: How many steps were compiled for each task, beyond those that this process
            held before.
    """

    def __init__(self, method: Method, tasks: Sequence[TaskData]) -> None:
        self.method, self.tasks = method, tasks
        init, key = jax.jit(method.init, static_argnums=1), key_for(0, Purpose.INIT)
        self.states: list[State] = [init(key, tasks[0].labeled.image_shape)]
        counts = [chunks.compiled_steps()]
        for data in tasks:
            self.states.append(loop.learn_task(method, self.states[-1], data))
            counts.append(chunks.compiled_steps())
        self.compilations = np.diff(counts).tolist()

    @functools.cached_property
    def new_steps(self) -> list[int]:
        """For each task, how many pairs of a step and a set of batches it is the first to run."""
        seen, counts = set(), [0]
        for data in self.tasks:
            for phase in self.method.phases(self.states[0], data):
                plan = phase.plan(np.random.default_rng(0))
                if phase.epochs and all(len(column.indices) for column in plan.values()):
                    seen.add((_identity(phase.step), frozenset(plan)))
            counts.append(len(seen))
        return np.diff(counts).tolist()

    @functools.cached_property
    def cold_compilations(self) -> list[int]:
        """`compilations` as in a new process, for which it may have to learn the tasks again."""
        if self.compilations == self.new_steps:
            return self.compilations
        return Trial(_never_compiled(self.method), self.tasks).compilations

    @functools.cached_property
    def last_trained(self) -> int | None:
        """The index of the last task in which the method takes steps, if there is one."""
        steps = [loop.count_steps(self.method, self.states[0], data) for data in self.tasks]
        return max((index for index, count in enumerate(steps) if count), default=None)

    def begun(self, index: int = -1) -> tuple[State, TaskData]:
        """Returns a copy of the state as a task's training starts, and that task's data."""
        data, state = self.tasks[index], jax.tree.map(jnp.copy, self.states[:-1][index])
        return loop.begin_task(self.method, state, data, 0)[0], data


def compiles_once_for_each_set_of_batches(trial: Trial) -> None:
    """Checks that each step is compiled exactly once, and none after the second task."""
    _require(
        trial.cold_compilations == trial.new_steps and not any(trial.new_steps[2:]),
        f"its step was compiled {trial.cold_compilations} times in the tasks; "
        "keep shapes fixed, and what changes in the state",
    )


def keeps_its_shapes_and_types(trial: Trial) -> None:
    """Checks that training keeps the state's layout, so that a checkpoint can be read back."""
    first, *later = (jax.tree.map(jax.typeof, state) for state in trial.states)
    _require(all(x == first for x in later), "its state changes its shapes or types after init")


def continues_exactly(trial: Trial) -> None:
    """Checks that a copy of the state in the middle of a task trains on to the same result."""
    index = trial.last_trained or 0
    method, (state, data) = trial.method, trial.begun(index)
    stop = loop.count_steps(method, state, data) * 2 // 3
    for chunk in itertools.islice(loop.train(method, state, data, 0, longest_chunk=1), stop):
        state = chunk.state
    for chunk in loop.train(method, jax.device_put(jax.device_get(state)), data, 0, stop):
        state = chunk.state
    state = loop.end_task(method, state, data, 0)
    _require(
        _same(state, trial.states[index + 1]),
        "it does not continue exactly; keep everything in the state, and draw only from the keys",
    )


def ignores_padded_rows(trial: Trial) -> None:
    """Checks that a step is the same whatever the padded rows of its batches hold."""
    if trial.last_trained is None:
        return
    state, data = trial.begun(trial.last_trained)
    phase = [phase for phase in trial.method.phases(state, data) if phase.epochs][-1]
    plan = phase.plan(np.random.default_rng(0))
    batches = first_batches(plan)

    def padded(batch: Batch, pixel: int, label: int) -> Batch:
        mask = batch.mask & (np.arange(len(batch.mask)) >= len(batch.mask) // 3)
        images = np.array(batch.images)
        images[~mask] = pixel
        return Batch(images, np.where(mask, batch.labels, np.int32(label)), mask)  # type: ignore[arg-type]

    step = functools.partial(loop.take_step, phase.step, state, plan, data.task)
    first, second = (
        step({name: padded(batch, *fill) for name, batch in batches.items()})
        for fill in ((0, 0), (200, trial.method.num_classes - 1))
    )
    _require(_same(first, second), "padded rows change its step; pass each batch's mask on")
    _require(not _same(first.params, state.params), "its step leaves the weights as they were")


def predicts_each_image_alone(trial: Trial) -> None:
    """Checks that each readout's scores for an image are finite and independent of its batch."""
    method, state, data = trial.method, trial.states[-1], trial.tasks[-1]
    pixels = next(data.labeled.batches(10)).pixels
    together, alone = (all_scores(method, state, x, data.task) for x in (pixels, pixels[:1]))
    for name, scores in together.items():
        _require(
            bool(np.allclose(alone[name][0], scores[0], atol=1e-4, rtol=1e-4)),
            f"its readout {name} gives NaN, or depends on the other images in the batch",
        )


def follows_the_seed(trial: Trial) -> None:
    """Checks that another seed gives other weights, if the method takes steps at all."""
    if (index := trial.last_trained) is not None:
        other = loop.learn_task(trial.method, trial.states[index], trial.tasks[index], seed=1)
        changed = not _same(other.params, trial.states[index + 1].params)
        _require(changed, "the seed has no effect on it")


CLAUSES: tuple[Callable[[Trial], None], ...] = (
    compiles_once_for_each_set_of_batches,
    keeps_its_shapes_and_types,
    continues_exactly,
    ignores_padded_rows,
    predicts_each_image_alone,
    follows_the_seed,
)


def _identity(step: Callable[..., Any]) -> Any:
    """Returns a key that is equal for steps that share a compilation, as equal methods' do."""
    return (step.__func__, step.__self__) if inspect.ismethod(step) else step


def _never_compiled(method: Method) -> Method:
    """Returns the method with each step in a new wrapper, for which JAX holds no program yet."""
    wrappers: dict[Any, Callable[..., Any]] = {}

    def phases(_: Method, state: State, data: TaskData) -> list[Phase]:
        return [
            dataclasses.replace(
                phase,
                step=wrappers.setdefault(_identity(phase.step), functools.partial(phase.step)),
            )
            for phase in method.phases(state, data)
        ]

    twin = type(type(method).__name__, (type(method),), {"phases": phases})
    return twin(**{f.name: getattr(method, f.name) for f in dataclasses.fields(method) if f.init})


def _same(a: Any, b: Any) -> bool:
    return jax.tree.all(jax.tree.map(np.array_equal, a, b))


def _require(holds: bool, fault: str) -> None:
    if not holds:
        raise AssertionError(f"{_BROKEN}: {fault}")
