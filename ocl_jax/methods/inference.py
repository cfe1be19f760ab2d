"""Runs a model over a set of images, in batches of one size."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import flax.linen as nn
import jax
import numpy as np

from ocl_jax._backend import usable_cores
from ocl_jax.data.tasks import ImageSet
from ocl_jax.methods.base import Method
from ocl_jax.methods.state import State
from ocl_jax.models import sharding

_MOST_THREADS = 4


def map_images(function: Callable[[jax.Array], Any], images: ImageSet, backbone: nn.Module) -> Any:
    """Applies `function(pixels)` to a non-empty set in batches, and joins the resulting rows.

    The result is an array `[N, ...]` or a tree of such arrays.
    """
    size = batch_size(images, backbone)

    def apply(start: int) -> Any:
        (batch,) = images.select(slice(start, start + size)).batches(size)
        return function(jax.device_put(batch).pixels)

    outputs = jax.device_get(list(map_batches(apply, range(0, len(images), size))))
    return jax.tree.map(lambda *x: np.concatenate(x)[: len(images)], *outputs)


def features_of(method: Method, state: State, images: ImageSet) -> np.ndarray:
    """Returns the features `[N, d]` of a set of images, un-augmented and in inference mode."""
    return map_images(lambda x: method.embed(state, x), images, method.backbone)


def feature_width(method: Method, state: State, image_shape: Sequence[int]) -> int:
    """Returns how many features `embed` gives an image, without computing any."""
    pixels = jax.ShapeDtypeStruct((1, *image_shape), np.float32)
    return jax.eval_shape(method.embed, state, pixels).shape[1]


def blank_state(method: Method, image_shape: Sequence[int]) -> State:
    """Returns a state with the shapes of the method's, whose arrays are zeros that take no room."""

    def zeros(array: Any) -> Any:
        if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):  # NumPy cannot hold a key.
            return array
        return np.broadcast_to(np.zeros((), array.dtype), array.shape)

    return jax.tree.map(zeros, jax.eval_shape(lambda: method.init(jax.random.key(0), image_shape)))


def logits_of(method: Method, state: State, images: ImageSet) -> np.ndarray:
    """Returns the head's outputs `[N, C]` for a set, un-augmented and in inference mode."""
    return map_images(
        lambda x: method.logits(state, method.embed(state, x)), images, method.backbone
    )


def map_batches(function: Callable[[int], Any], starts: Iterable[int]) -> Iterator[Any]:
    """Like `map`, for device work. On the CPU several calls run at once."""
    if (threads := _threads()) == 1:
        yield from map(sharding.paced, map(function, starts))
        return
    with ThreadPoolExecutor(threads) as pool:
        yield from pool.map(lambda start: jax.device_get(function(start)), starts)


def batch_size(images: ImageSet, backbone: nn.Module) -> int:
    """Returns how many of these images to run at once, given that a backbone may enlarge them."""
    # On the CPU, small batches stay in the cache; an accelerator needs large ones to be busy.
    pixels = 50 * 32 * 32 if jax.default_backend() == "cpu" else 500 * 32 * 32
    each = max(math.prod(images.image_shape) // 3, 1, getattr(backbone, "image_size", 0) ** 2)
    return int(np.clip(pixels // each, 8, 500)) * sharding.device_count()


def _threads() -> int:
    """Returns how many batches to run at once, since one keeps few of a CPU's cores busy.

    With a mesh of devices that is 1, because a mesh belongs to one thread.
    """
    if jax.default_backend() != "cpu" or not jax.sharding.get_abstract_mesh().empty:
        return 1
    return min(usable_cores(), _MOST_THREADS)
