"""A Gaussian for each class, which follows the features as they drift from task to task.

A class's mean is measured once, on all of its images, while they are at hand. After each later
task, an affine map from the previous network's features to the new one's is fitted on whatever
images there are, and moves the old means and the covariance. Unlike means of the stored images,
these do not suffer from the network's having memorised those few.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ocl_jax._arrays import MASKED, exact_product, unit
from ocl_jax.data.tasks import Task
from ocl_jax.methods.readout import Readout
from ocl_jax.methods.readouts import discriminant_weights
from ocl_jax.methods.state import State

_RIDGE = 1e-4  # Draws the map towards the identity.
_SHRINKAGE = 0.5  # Added to each variance, as a share of their mean.
_LEAST_VARIANCE = 1e-6  # One image a class would leave none.

Gaussians = dict[str, jax.Array]
"""`means`, `[C, d]`; one `covariance`; and the `weights` of their discriminant, `[d, C]`."""


def directions(features: Any) -> jax.Array:
    """Features less their own mean, at length 1. After a ReLU all would point much the same way."""
    return unit(features - features.mean(-1, keepdims=True))


class MovingMeans(Readout):
    """The linear discriminant of the Gaussians."""

    name, title = "moving_means", "Moving means"

    def scores(self, method: Any, state: State, features: jax.Array, task: Task) -> jax.Array:
        """Each class's log-likelihood, up to a constant for each image."""
        return log_likelihoods(state.extras["gaussians"], features)


def log_likelihoods(fitted: Gaussians, features: Any) -> jax.Array:
    """`[N, C]`, up to a constant for each image. A class without a mean never wins."""
    means, weights = fitted["means"], fitted["weights"]
    scores = exact_product(directions(features), weights) - (means.T * weights).sum(0) / 2
    return jnp.where(means.any(1), scores, MASKED)


def empty(num_classes: int, width: int) -> Gaussians:
    """No class yet."""
    shapes = {"means": (num_classes, width), "weights": (width, num_classes)}
    return {k: jnp.zeros(v) for k, v in (shapes | {"covariance": (width, width)}).items()}


def moved(old: Gaussians, samples: Sequence[tuple[float, np.ndarray, np.ndarray]]) -> Gaussians:
    """Follows the drift. Each sample has its weight, and its features before and after."""
    _, befores, afters = zip(*samples, strict=True)
    before, after = _directions(np.vstack(befores)), _directions(np.vstack(afters))
    shares = np.concatenate([np.full(len(x), weight / len(x)) for weight, x, _ in samples])[:, None]
    inputs, width = np.column_stack([before, np.ones(len(before))]), before.shape[1]
    gram = inputs.T @ (shares * inputs) + _RIDGE * np.eye(width + 1)
    affine = np.linalg.solve(gram, inputs.T @ (shares * after) + _RIDGE * np.eye(width + 1, width))
    linear, errors, means = affine[:-1], after - inputs @ affine, np.asarray(old["means"])
    unexplained = errors.T @ (shares * errors) / shares.sum()
    covariance = linear.T @ np.asarray(old["covariance"]) @ linear + unexplained
    return solved(np.where(means.any(1, keepdims=True), means @ linear + affine[-1], 0), covariance)


def with_classes(
    old: Gaussians, features: np.ndarray, labels: np.ndarray, shrinkage: float = _SHRINKAGE
) -> Gaussians:
    """Adds the classes of these images. Each class has an equal share in the covariance."""
    points, means = _directions(features), np.array(old["means"], np.float64)
    total = means.any(1).sum() * np.asarray(old["covariance"], np.float64)
    for label in np.unique(labels):
        own = points[labels == label]
        means[label] = own.mean(0)
        total += (own - means[label]).T @ (own - means[label]) / len(own)
    return solved(means, total / max(means.any(1).sum(), 1), shrinkage)


def _directions(features: np.ndarray) -> np.ndarray:
    centred = features - features.mean(1, keepdims=True, dtype=np.float64)
    return centred / np.maximum(np.linalg.norm(centred, axis=1, keepdims=True), 1e-12)


def solved(means: np.ndarray, covariance: np.ndarray, shrinkage: float = _SHRINKAGE) -> Gaussians:
    """The Gaussians of these means and this covariance, with their discriminant."""
    weights = discriminant_weights(means, covariance, shrinkage, _LEAST_VARIANCE)
    arrays = {"means": means, "covariance": covariance, "weights": weights}
    return {name: jnp.asarray(x, jnp.float32) for name, x in arrays.items()}
