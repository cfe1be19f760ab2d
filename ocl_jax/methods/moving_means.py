"""A readout by class Gaussians that follow the features as those drift from task to task.

A class's mean is measured once, on all of its images, while they are at hand. After each later
task, an affine map from the previous network's features to the new one's is fitted on whatever
images there are, and moves the old means and the covariance. Unlike means of the stored images,
these do not suffer from the network's having memorised those few, and they need no memory.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ocl_jax._arrays import MASKED, exact_product, unit
from ocl_jax._options import option
from ocl_jax.data.tasks import ImageSet, Task, TaskData
from ocl_jax.methods.base import Method
from ocl_jax.methods.gaussians import Gaussians
from ocl_jax.methods.inference import features_of
from ocl_jax.methods.readout import Readout
from ocl_jax.methods.readouts import stored_images
from ocl_jax.methods.state import Network, State, network

_LEAST_VARIANCE = 1e-6
_MOST_UNLABELED = 10_000


def directions(features: Any) -> jax.Array:
    """Features less their own mean, at length 1. After a ReLU all would point much the same way."""
    return unit(features - features.mean(-1, keepdims=True))


@dataclasses.dataclass(frozen=True, kw_only=True)
class MovingMeans(Readout):
    """The linear discriminant of class means that follow the features' drift.

    Attributes:
        shrinkage: Added to each variance, as a share of their mean.
        drift_ridge: How strongly the map that moves the means is drawn towards the identity.
        soft_label_weight: How much an unlabeled image counts in the means of its task's classes,
            where a labeled one counts 1. Keep it at 0 unless each task's unlabeled images show that
            task's classes.
    """

    name, title = "moving_means", "Moving means"
    refuses_recurring_classes = "it measures a class's mean once, in its own task"
    beyond_protocol = (
        "a second look at each task's images, without training",
        "a mean feature for each class, and a covariance",
    )

    shrinkage: float = option(0.3, low=0)
    drift_ridge: float = option(1e-4, above=0)
    soft_label_weight: float = option(0.0, low=0)

    def init(self, method: Method, state: State, width: int) -> State:
        """Returns the state with empty Gaussians, and a place for the previous task's network."""
        return state.keeping(gaussians=blank(method.num_classes, width), previous=network(state))

    def fit(self, method: Method, state: State, data: TaskData) -> State:
        """Returns the state with the old means moved by the drift, and the new classes added.

        The drift is measured on the task's labeled and unlabeled images and on the stored ones.
        """
        stream = thinned(data.stream if method.streams_unlabeled else data.stream.select(slice(0)))
        stored = [] if state.memory is None else [stored_images(state, data)]
        samples = drift_samples([data.labeled, stream, *stored])
        state = self.updated(method, state, state.extras["previous"], samples, data.labeled, stream)
        return state.keeping(previous=network(state))

    def updated(
        self,
        method: Method,
        state: State,
        previous: Network,
        samples: Sequence[tuple[float, ImageSet]],
        labeled: ImageSet,
        unlabeled: ImageSet | None = None,
    ) -> State:
        """Returns the state with the earlier classes moved, and with the classes of `labeled`.

        Args:
            method: What embeds the images.
            state: The state at a task's end.
            previous: The network that the earlier means belong to.
            samples: The images on which the drift is measured, each set with its weight.
            labeled: The task's images.
            unlabeled: The images that `soft_label_weight` adds to the new means.
        """
        known: dict[int, np.ndarray] = {}

        def now(images: ImageSet) -> np.ndarray:
            if id(images) not in known:
                known[id(images)] = _points(method, state, images)
            return known[id(images)]

        fitted, before = gaussians_of(state), state.replace(**previous)
        if fitted.means.any():
            pairs = [(w, _points(method, before, x), now(x)) for w, x in samples]
            fitted = fitted.moved(pairs, self.drift_ridge)
        fitted = fitted.with_classes(now(labeled), labeled.labels, by_image=False)
        if self.soft_label_weight and unlabeled:
            weights = fitted.discriminant(self.shrinkage, _LEAST_VARIANCE)
            fitted = fitted.refined(labeled.labels, now(unlabeled), self.soft_label_weight, weights)
        return self.holding(state, fitted)

    def holding(self, state: State, fitted: Gaussians) -> State:
        """Returns the state with these Gaussians and their discriminant."""
        weights = fitted.discriminant(self.shrinkage, _LEAST_VARIANCE)
        arrays = fitted._asdict() | {"weights": weights}
        return state.keeping(gaussians={k: jnp.asarray(x, jnp.float32) for k, x in arrays.items()})

    def scores(self, method: Method, state: State, features: jax.Array, task: Task) -> jax.Array:
        """Returns each class's log-likelihood `[N, C]`, up to a constant for each image.

        A class without a mean never wins.
        """
        means, weights = (state.extras["gaussians"][name] for name in ("means", "weights"))
        scores = exact_product(directions(features), weights) - (means.T * weights).sum(0) / 2
        return jnp.where(means.any(1), scores, MASKED)


def blank(num_classes: int, width: int) -> dict[str, jax.Array]:
    """Returns what a state keeps as `gaussians`, before any class is known."""
    shapes = {"means": (num_classes, width), "weights": (width, num_classes)}
    return {k: jnp.zeros(v) for k, v in (shapes | {"covariance": (width, width)}).items()}


def gaussians_of(state: State) -> Gaussians:
    """Returns the Gaussians that a state keeps, in float64."""
    return Gaussians(*(np.asarray(state.extras["gaussians"][k], float) for k in Gaussians._fields))


def drift_samples(sets: Sequence[ImageSet]) -> list[tuple[float, ImageSet]]:
    """Returns the sets that have images, each with its share of all of them as its weight."""
    return [(len(images) / sum(map(len, sets)), images) for images in sets if len(images)]


def thinned(images: ImageSet, most: int = _MOST_UNLABELED) -> ImageSet:
    """Returns evenly spaced images of a set, at most `most` of them."""
    return images.select(slice(None, None, 1 + len(images) // most))


def _points(method: Method, state: State, images: ImageSet) -> np.ndarray:
    """The `directions` of a set's features, in float64."""
    features = features_of(method, state, images)
    centred = features - features.mean(1, keepdims=True, dtype=np.float64)
    return centred / np.maximum(np.linalg.norm(centred, axis=1, keepdims=True), 1e-12)
