"""A lower bound on what a method needs to learn some tasks, from shapes alone."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from ocl_jax._keys import Purpose, key_for
from ocl_jax.configuration.sizing.footprint import Footprint, array_bytes, footprint
from ocl_jax.data.tasks import Batch, TaskData, blank_image
from ocl_jax.methods import Method, OpenACL, State
from ocl_jax.methods.qud.query import QueryMethod, svp_selector


@dataclasses.dataclass(frozen=True)
class Need:
    """What a run takes at least.

    Attributes:
        bytes: Memory on each device.
        rounds: Turns of its innermost loops in all, such as updates or an attack's steps.
        operands: The length of its programs together, as in `Footprint`.
    """

    bytes: float = 0
    rounds: float = 0
    operands: float = 0

    def __or__(self, other: "Need") -> "Need":
        """The need of two things that happen one after the other."""
        most = max(self.bytes, other.bytes)
        return Need(most, self.rounds + other.rounds, self.operands + other.operands)


@dataclasses.dataclass(frozen=True)
class Workload:
    """Tasks, the shape that their images will have, and how many devices share each batch."""

    tasks: Sequence[TaskData]
    image_shape: tuple[int, ...]
    devices: int


def state_need(method: Method, work: Workload) -> Need:
    """That of the state alone, which is quicker to find than `training_need`."""
    return _traced_init(method, work)[1]


def training_need(method: Method, work: Workload) -> Need:
    """That of the state with the largest step, and of the work between the tasks."""
    state, need = _traced_init(method, work)
    blank = jax.tree.map(zeros_like_shape, state)
    footprints: dict[Any, Footprint] = {}
    step_bytes = rounds = 0
    for data in work.tasks:
        for phase in method.phases(blank, data):
            plan = phase.plan(np.random.default_rng(0))
            sizes = {name: column.indices.shape[1] for name, column in plan.items()}
            batches = {name: _batch(size, work.image_shape) for name, size in sizes.items()}
            if (kind := (phase.step, *sizes.items())) not in footprints:
                trace = jax.make_jaxpr(phase.step)
                program = trace(_key(), state, batches, data.task, np.float32(0))
                footprints[kind] = footprint(program.jaxpr)
            step = footprints[kind]
            shared = max(step.peak_bytes, step.largest_bytes) // work.devices
            step_bytes = max(step_bytes, array_bytes(batches) + shared)
            rounds += phase.epochs * len(next(iter(plan.values())).indices) * step.rounds
    operands = sum(step.operands for step in footprints.values())
    most = Need(step_bytes, rounds, operands) | _between_tasks(method, state, work)
    return need | dataclasses.replace(most, bytes=need.bytes + most.bytes)


def _between_tasks(method: Method, state: State, work: Workload) -> Need:
    """Task boundaries run on the host and cannot be traced. These two of ours can be large."""
    if isinstance(method, OpenACL) and len(work.tasks) > 1:
        # The vote and the renewal each compare every proxy with every other, in float32.
        pairs = len(state.params["head"]) ** 2 if method.allocate or method.kmeans else 0
        return Need(4 * pairs, method.kmeans_rounds if method.kmeans else 0)
    if isinstance(method, QueryMethod) and method.anchors == "svp":
        return training_need(svp_selector(method), work)
    return Need()


def _traced_init(method: Method, work: Workload) -> tuple[State, Need]:
    trace = jax.make_jaxpr(lambda key: method.init(key, work.image_shape), return_shape=True)
    program, state = trace(_key())
    return state, Need(array_bytes(state), 0, footprint(program.jaxpr).operands)


def _key() -> Any:
    return jax.eval_shape(lambda: key_for(0, Purpose.INIT))


def zeros_like_shape(array: Any) -> Any:
    """Zeros that take no room. A random key, which NumPy cannot hold, stays a shape."""
    if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
        return array
    return np.broadcast_to(np.zeros((), array.dtype), array.shape)


def _batch(size: int, image_shape: tuple[int, ...]) -> Batch:
    kind = blank_image((1,) * len(image_shape)).dtype
    parts = ((size, *image_shape), kind), ((size,), np.int32), ((size,), np.bool_)
    return Batch(*(jax.ShapeDtypeStruct(*part) for part in parts))  # type: ignore[arg-type]
