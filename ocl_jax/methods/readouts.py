"""Further readouts that any method can switch on: the nearest class mean, and a discriminant."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from ocl_jax import losses
from ocl_jax._arrays import MASKED, exact_product, unit
from ocl_jax.data.tasks import ImageSet, Task, TaskData
from ocl_jax.methods.base import Method
from ocl_jax.methods.inference import features_of
from ocl_jax.methods.state import State

_SHRINKAGE = 0.3  # Added to each variance, as a share of their mean.
_LEAST_VARIANCE = 1e-5  # One image a class would leave none.


def refitted(method: Method, state: State, data: TaskData) -> State:
    """After a task: fits them to the stored images, or without a memory, to the task's own."""
    if state.class_means is None and state.discriminant is None:
        return state
    images = data.labeled
    if state.memory is not None:
        stored = (np.asarray(state.memory.items[name]) for name in ("images", "labels"))
        images = ImageSet.of(*stored).select(np.asarray(state.memory.filled))
    features = np.asarray(unit(jnp.asarray(features_of(method, state, images))))
    sums = np.zeros((method.num_classes, features.shape[1]), np.float32)
    np.add.at(sums, images.labels, features)
    if state.class_means is not None:
        means = jnp.where(sums.any(1, keepdims=True), unit(jnp.asarray(sums)), state.class_means)
        state = state.replace(class_means=means)
    if state.discriminant is not None:
        state = state.replace(discriminant=_discriminant(features, images.labels, sums))
    return state


def _discriminant(features: np.ndarray, labels: np.ndarray, sums: np.ndarray) -> jax.Array:
    """Gaussian classes of one covariance and equal priors. One without images never wins."""
    counts = np.bincount(labels, minlength=len(sums))
    means = sums / np.maximum(counts, 1)[:, None]
    offsets = features - means[labels]
    covariance = offsets.T @ offsets / len(offsets)
    ridge = max(_SHRINKAGE * covariance.diagonal().mean(), _LEAST_VARIANCE)
    weights = np.linalg.solve(covariance + ridge * np.eye(len(covariance)), means.T)
    biases = np.where(counts, -0.5 * (means.T * weights).sum(0), MASKED)
    return jnp.asarray(np.vstack([weights, biases]), jnp.float32)


def discriminant_scores(state: State, features: jax.Array) -> jax.Array:
    """`[N, C]`: each class's log-likelihood, up to a constant for each image."""
    assert state.discriminant is not None
    weights, biases = state.discriminant[:-1], state.discriminant[-1]
    return exact_product(unit(features), weights) + biases


def all_readouts(
    method: Method, state: State, pixels: jax.Array, task: Task
) -> dict[str, jax.Array]:
    """The method's readouts, and the further ones that are switched on and not among them."""
    if state.class_means is None and state.discriminant is None:
        return method.readouts(state, pixels, task)
    return _with_further(method, state, pixels, task)


# In one program, the compiler runs the backbone once for all readouts.
@functools.partial(jax.jit, static_argnums=0)
def _with_further(
    method: Method, state: State, pixels: jax.Array, task: Task
) -> dict[str, jax.Array]:
    features, further = method.embed(state, pixels), {}
    if (means := state.class_means) is not None:
        further["class_means"] = losses.proxy_logits(features, means, proxy_mask=means.any(1))
    if state.discriminant is not None:
        further["discriminant"] = discriminant_scores(state, features)
    return further | method.readouts(state, pixels, task)
