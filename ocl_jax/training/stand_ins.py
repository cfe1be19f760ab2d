"""Trains on a frozen backbone's cached features, where that cannot change the result.

Before an epoch, the host traces the step with every image and every frozen weight given a shape
that no other array has. If the program only moves those arrays about whole and hands them to the
backbone, features may stand in for the images. Any other use, such as an augmentation, an attack or
an adapter, shows in the trace, and the epoch runs on pixels.

Only the compiled steps see stand-ins. Checkpoints and a method's hooks always have pixels.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.extend import core

from ocl_jax.data.plans import Column, Plan
from ocl_jax.data.tasks import Batch, ImageSet, Task, blank_image
from ocl_jax.methods import Method, State
from ocl_jax.methods.cached_backbone import TRACED_SHAPE, Cached, FeatureTable
from ocl_jax.training import devices

_MOVES = {
    *("concatenate", "split", "pad", "slice", "dynamic_slice", "dynamic_update_slice", "gather"),
    *("scatter", "select_n", "broadcast_in_dim", "reshape", "squeeze", "stack", "unstack", "copy"),
    *("optimization_barrier", "sharding_constraint", "stop_gradient"),
}


@dataclasses.dataclass(frozen=True)
class Epoch:
    """What the steps of an epoch are given.

    Attributes:
        plan: The epoch's plan, of images or of their stand-ins.
        state: The state to start from, likewise.
        with_pixels: Turns a later state of this epoch into one with images.
    """

    plan: Plan
    state: State
    with_pixels: Callable[[State], State] = lambda state: state


def prepared(method: Method, step: Callable[..., Any], state: State, plan: Plan) -> Epoch:
    """Returns an epoch on stand-ins if the step allows it, and otherwise on pixels."""
    if not isinstance(method.backbone, Cached):
        return Epoch(plan, state)
    table, shape = method.backbone.table, next(iter(plan.values())).images.image_shape
    leaves, structure = jax.tree.flatten(state)
    stored = [i for i, x in enumerate(leaves) if x.dtype == np.uint8 and x.shape[-3:] == shape]
    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in leaves]
    for i, own_axes in (dict.fromkeys(stored, 3) | _frozen_weights(table, state)).items():
        shapes[i] = _traced(leaves[i].shape[: leaves[i].ndim - own_axes])
    sizes = tuple((name, column.indices.shape[1]) for name, column in plan.items())
    if not _only_embeds(step, structure, tuple(shapes), sizes, method.num_classes):
        return Epoch(plan, state)

    # The blank image comes first, so that the zeros of padding have its number.
    used = {name: np.unique(c.indices[c.indices >= 0]) for name, c in plan.items()}
    sets = [ImageSet.of(blank_image(shape)[None])]
    sets += [ImageSet.of(np.array(leaves[i]).reshape(-1, *shape)) for i in stored]
    sets += [plan[name].images.select(rows) for name, rows in used.items()]
    images = ImageSet.join(sets)
    rows = np.column_stack([table.features(images), np.arange(len(images), dtype=np.float32)])
    _, *parts = np.split(rows[:, None, None], np.cumsum([len(x) for x in sets[:-1]]))
    for i, part in zip(stored, parts, strict=False):
        leaves[i] = devices.put(part.reshape(*leaves[i].shape[:-3], *part.shape[1:]))
    columns = {}
    for (name, column), part in zip(plan.items(), parts[len(stored) :], strict=True):
        places = np.where(column.indices < 0, -1, np.searchsorted(used[name], column.indices))
        own = ImageSet((part,), np.arange(len(part)), column.images.labels[used[name]])
        columns[name] = Column(own, places)

    def with_pixels(later: State) -> State:
        arrays = jax.tree.leaves(later)
        for i in stored:
            numbers = np.asarray(arrays[i])[..., 0, 0, -1].astype(int)
            arrays[i] = devices.put(images.take(numbers).images)
        return jax.tree.unflatten(structure, arrays)

    return Epoch(columns, jax.tree.unflatten(structure, leaves), with_pixels)


def _frozen_weights(table: FeatureTable, state: State) -> dict[int, int]:
    """Finds the state's leaves that are a pretrained array or a stack of one, with its rank."""
    own = {jax.tree_util.keystr(path): x for path, x in jax.tree.leaves_with_path(table.weights)}
    found = {}
    for i, (path, leaf) in enumerate(jax.tree.leaves_with_path(state)):
        for array in (own.get(jax.tree_util.keystr(path[start:])) for start in range(len(path))):
            fits = array is not None and leaf.shape[leaf.ndim - array.ndim :] == array.shape
            if fits and (np.asarray(leaf) == array).all():
                found[i] = np.ndim(array)  # type: ignore[arg-type]
    return found


def _traced(leading: tuple[int, ...]) -> Any:
    return jax.ShapeDtypeStruct((*leading, *TRACED_SHAPE), np.float32)


@functools.lru_cache(maxsize=16)
def _only_embeds(
    step: Callable[..., Any],
    structure: Any,
    shapes: tuple[Any, ...],
    sizes: tuple[tuple[str, int], ...],
    num_classes: int,
) -> bool:
    batches = {
        name: Batch(_traced((n,)), np.zeros(n, np.int32), np.ones(n, bool))  # type: ignore[arg-type]
        for name, n in sizes
    }
    arguments = structure.unflatten(shapes), batches, Task.at(0, [0] * num_classes), np.float32(0)
    try:
        with jax.disable_jit(False):
            program = jax.make_jaxpr(step)(jax.random.key(0), *arguments)
    except Exception:  # The step needs real shapes. Any other fault shows again on pixels.
        return False
    return _only_moves(program.jaxpr)


def _only_moves(program: core.Jaxpr) -> bool:
    """Whether a program keeps each array of `TRACED_SHAPE` whole, and computes nothing from it."""
    for equation in program.eqns:
        if inner := list(core.jaxprs_in_params(equation.params)):
            if not all(map(_only_moves, inner)):
                return False
            continue
        given: list[Any]
        made: list[Any]
        given, made = (
            [v.aval for v in variables if set(getattr(v.aval, "shape", ())) & set(TRACED_SHAPE)]
            for variables in (equation.invars, equation.outvars)
        )
        is_whole = all(x.shape[-3:] == TRACED_SHAPE for x in given + made)
        # Only a mask over rows may be spread to that shape, to choose between whole images.
        is_moved = bool(made) and (bool(given) or all(x.dtype == bool for x in made))
        if (given or made) and not (equation.primitive.name in _MOVES and is_whole and is_moved):
            return False
    return True
