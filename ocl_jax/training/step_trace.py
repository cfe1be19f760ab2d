"""Tells from a step's trace whether it does anything with its images but embed them.

The images and the frozen weights are given types that no other array has. The program may move such
arrays about and hand them to the backbone. Any other use, such as an augmentation, an attack or an
adapter, fails to trace or shows as another operation.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from jax.extend import core

from ocl_jax.data.tasks import Batch, Task
from ocl_jax.methods import State
from ocl_jax.methods.cached_backbone import IMAGE_MARK, WEIGHT_MARK

# With these sides, an index or a mask within an image can be told by its shape.
_ODD_SHAPE = (1009, 1013, 1019)
_MOVES = {
    *("concatenate", "split", "pad", "slice", "dynamic_slice", "dynamic_update_slice", "gather"),
    *("scatter", "select_n", "broadcast_in_dim", "reshape", "squeeze", "stack", "unstack", "copy"),
    *("optimization_barrier", "sharding_constraint", "stop_gradient"),
}


def only_embeds(
    step: Callable[..., Any],
    state: State,
    marks: Mapping[int, Any],
    batch_sizes: Mapping[str, int],
    image_shape: tuple[int, ...],
    num_classes: int,
) -> bool:
    """Whether a step only hands whole images to the unchanged backbone, or stores them.

    Args:
        step: Has the signature of `Method.step`.
        state: The state that it is given.
        marks: `IMAGE_MARK` or `WEIGHT_MARK` for each leaf of the state, by its place, that holds
            images or pretrained weights.
        batch_sizes: The length of each of its batches.
        image_shape: `(H, W, 3)`.
        num_classes: The method's.
    """
    leaves, structure = jax.tree.flatten(state)
    types = tuple((x.shape, marks.get(i, x.dtype)) for i, x in enumerate(leaves))
    fixed = step, structure, types, tuple(batch_sizes.items()), num_classes
    # A step may branch on the images' size, so it is traced at their own too.
    return all(_traces_to_moves(*fixed, shape) for shape in (_ODD_SHAPE, image_shape))


@functools.lru_cache(maxsize=32)
def _traces_to_moves(
    step: Callable[..., Any],
    structure: Any,
    types: tuple[tuple[tuple[int, ...], Any], ...],
    batch_sizes: tuple[tuple[str, int], ...],
    num_classes: int,
    shape: tuple[int, ...],
) -> bool:
    def array(own: tuple[int, ...], dtype: Any) -> Any:
        return jax.ShapeDtypeStruct(own[:-3] + shape if dtype == IMAGE_MARK else own, dtype)

    state = jax.tree.unflatten(structure, [array(*leaf) for leaf in types])
    batches = {
        name: Batch(array((n, *shape), IMAGE_MARK), array((n,), np.int32), array((n,), np.bool_))
        for name, n in batch_sizes
    }
    task = Task.at(0, [0] * num_classes)
    try:
        with jax.disable_jit(False):
            program = jax.make_jaxpr(step)(jax.random.key(0), state, batches, task, np.float32(0))
    except Exception:  # It needs real pixels or weights. Any other fault shows again on those.
        return False
    return _only_moves(program.jaxpr, shape)


def _only_moves(program: core.Jaxpr, shape: tuple[int, ...]) -> bool:
    for equation in program.eqns:
        inner = list(core.jaxprs_in_params(equation.params))
        if not (all(_only_moves(x, shape) for x in inner) if inner else _is_move(equation, shape)):
            return False
    return True


def _is_move(equation: core.JaxprEqn, shape: tuple[int, ...]) -> bool:
    """Whether an operation leaves the marked arrays alone, or only rearranges whole images."""
    inputs: list[Any] = [variable.aval for variable in equation.invars]
    outputs: list[Any] = [variable.aval for variable in equation.outvars]
    weights = [x for x in inputs + outputs if x.dtype == WEIGHT_MARK]
    given, made = (
        [x for x in arrays if x.ndim and (x.dtype == IMAGE_MARK or set(x.shape) & set(_ODD_SHAPE))]
        for arrays in (inputs, outputs)
    )
    if not (weights or given or made):
        return True
    # Only a mask over rows may be spread to the images' shape, to choose between whole ones.
    is_moved = bool(made) == bool(given) or (bool(made) and made[0].dtype == bool)
    is_whole = all(x.shape[-3:] == shape for x in given + made) and all(x.ndim for x in weights)
    # A single pixel value, written or padded in, would keep the shape but change an image.
    name = equation.primitive.name
    adds_rows = name == "pad" and not np.any(equation.params["padding_config"][1:])
    has_pixel = (IMAGE_MARK, 0) in [(x.dtype, x.ndim) for x in inputs]
    sets_pixels = name in ("pad", "scatter") and has_pixel and not adds_rows
    return name in _MOVES and is_moved and is_whole and not sets_pixels
