"""Keeps OpenACL+'s Gaussians up to date after each task, with the help of the unlabeled images."""

import numpy as np
import scipy

from ocl_jax.data.tasks import TaskData
from ocl_jax.methods import gaussians
from ocl_jax.methods.base import Method
from ocl_jax.methods.inference import features_of
from ocl_jax.methods.readouts import stored_images
from ocl_jax.methods.state import State, network

_SHRINKAGE = 0.3
_MOST_UNLABELED = 10_000
_BALANCING_ROUNDS = 10


def updated(method: Method, state: State, data: TaskData, soft_label_weight: float) -> State:
    """Moves the earlier classes, adds the task's, and keeps the network for the next drift."""
    stream = data.stream.select(slice(None, None, 1 + len(data.stream) // _MOST_UNLABELED))
    sets = [images for images in (data.labeled, stream, stored_images(state, data)) if len(images)]
    now, fitted = [features_of(method, state, images) for images in sets], state.extras["gaussians"]
    if fitted["means"].any():
        previous = state.replace(**state.extras["previous"])
        before, after = np.vstack([features_of(method, previous, x) for x in sets]), np.vstack(now)
        fitted = gaussians.moved(fitted, [(1.0, before, after)])
    fitted = gaussians.with_classes(fitted, now[0], data.labeled.labels, _SHRINKAGE)
    if soft_label_weight and len(stream):
        fitted = refined(fitted, data.labeled.labels, now[1], soft_label_weight)
    return state.keeping(gaussians=fitted, previous=network(state))


def refined(
    fitted: gaussians.Gaussians, labels: np.ndarray, unlabeled: np.ndarray, weight: float
) -> gaussians.Gaussians:
    """Adds unlabeled features to the means of the classes in `labels`, each by its soft label.

    This is one round of expectation maximisation. Further rounds drift from the classes to
    clusters.
    """
    classes, counts = np.unique(labels, return_counts=True)
    shares = weight * soft_labels(fitted, classes, counts, unlabeled)
    means = np.array(fitted["means"], np.float64)
    sums = counts[:, None] * means[classes] + shares.T @ gaussians.directions(unlabeled)
    means[classes] = sums / (counts + shares.sum(0))[:, None]
    return gaussians.solved(means, np.asarray(fitted["covariance"], np.float64), _SHRINKAGE)


def soft_labels(
    fitted: gaussians.Gaussians, classes: np.ndarray, counts: np.ndarray, features: np.ndarray
) -> np.ndarray:
    """`[N, len(classes)]`: posteriors, scaled so that the classes' totals follow `counts`."""
    logs = np.asarray(gaussians.log_likelihoods(fitted, features), np.float64)[:, classes]
    logs = scipy.special.log_softmax(logs, 1)
    for _ in range(_BALANCING_ROUNDS):
        logs = scipy.special.log_softmax(scipy.special.log_softmax(logs, 0) + np.log(counts), 1)
    return np.exp(logs)
