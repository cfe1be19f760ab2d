"""Trains on a frozen backbone's cached features, where that cannot change the result.

The host decides before each epoch, from the step's trace (`step_trace.py`). Only the compiled steps
see stand-ins for images. Checkpoints and a method's hooks always have pixels.
"""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from ocl_jax.data.plans import Column, Plan
from ocl_jax.data.tasks import ImageSet, blank_image
from ocl_jax.methods import Method, State
from ocl_jax.methods.cached_backbone import IMAGE_MARK, WEIGHT_MARK, Cached, FeatureTable
from ocl_jax.training import devices, step_trace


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
    if not isinstance(method.backbone, Cached) or method.backbone.adapter:
        return Epoch(plan, state)
    table, shape = method.backbone.table, next(iter(plan.values())).images.image_shape
    leaves, structure = jax.tree.flatten(state)
    stored = [i for i, x in enumerate(leaves) if x.dtype == np.uint8 and x.shape[-3:] == shape]
    marks = dict.fromkeys(stored, IMAGE_MARK) | dict.fromkeys(_weights(table, state), WEIGHT_MARK)
    sizes = {name: column.indices.shape[1] for name, column in plan.items()}
    if not step_trace.only_embeds(step, state, marks, sizes, shape, method.num_classes):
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


def _weights(table: FeatureTable, state: State) -> Iterator[int]:
    """Yields the places of the state's leaves that are a pretrained array, or a stack of one."""
    own = {jax.tree_util.keystr(path): x for path, x in jax.tree.leaves_with_path(table.weights)}
    for i, (path, leaf) in enumerate(jax.tree.leaves_with_path(state)):
        for array in (own.get(jax.tree_util.keystr(path[start:])) for start in range(len(path))):
            fits = array is not None and leaf.shape[leaf.ndim - array.ndim :] == array.shape
            if fits and (np.asarray(leaf) == array).all():
                yield i
