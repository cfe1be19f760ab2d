"""The nearest class mean, as a further readout of any method."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from ocl_jax import losses
from ocl_jax._arrays import unit
from ocl_jax.data.tasks import ImageSet, Task, TaskData
from ocl_jax.methods.base import Method, State
from ocl_jax.methods.inference import map_images


def refreshed(method: Method, state: State, data: TaskData) -> State:
    """After a task: the means of the stored images, or without a memory, of the task's own."""
    if state.class_means is None:
        return state
    images = data.labeled
    if state.memory is not None:
        stored = (np.asarray(state.memory.items[name]) for name in ("images", "labels"))
        images = ImageSet.of(*stored).select(np.asarray(state.memory.filled))
    sums = np.zeros(state.class_means.shape, np.float32)
    np.add.at(sums, images.labels, unit(map_images(functools.partial(method.embed, state), images)))
    has_images = sums.any(1, keepdims=True)
    return state.replace(
        class_means=jnp.where(has_images, unit(jnp.asarray(sums)), state.class_means)
    )


def readouts(method: Method, state: State, pixels: jax.Array, task: Task) -> dict[str, jax.Array]:
    """The method's readouts, and `class_means` if it is switched on and not among them."""
    if not method.class_means:
        return method.readouts(state, pixels, task)
    return _with_class_means(method, state, pixels, task)


# In one program, the compiler runs the backbone once for all readouts.
@functools.partial(jax.jit, static_argnums=0)
def _with_class_means(
    method: Method, state: State, pixels: jax.Array, task: Task
) -> dict[str, jax.Array]:
    assert state.class_means is not None
    features, means = method.embed(state, pixels), state.class_means
    scores = losses.proxy_logits(features, means, proxy_mask=means.any(1))
    return {"class_means": scores} | method.readouts(state, pixels, task)
