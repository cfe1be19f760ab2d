"""Lists, fits and scores all of a method's readouts, and defines two that any method can add."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from ocl_jax import losses
from ocl_jax._arrays import MASKED, exact_product, unit
from ocl_jax.data.tasks import ImageSet, Task, TaskData
from ocl_jax.errors import UserError
from ocl_jax.methods.base import Method
from ocl_jax.methods.diagnostics import require_same_layout
from ocl_jax.methods.gaussians import Gaussians
from ocl_jax.methods.inference import feature_width, features_of
from ocl_jax.methods.readout import Readout
from ocl_jax.methods.replay import ReplayMethod
from ocl_jax.methods.state import State

_SHRINKAGE = 0.3  # Added to each variance, as a share of their mean.
_LEAST_VARIANCE = 1e-5


class ClassMeans(Readout):
    """The nearest class mean, by cosine. A class without images keeps its earlier mean."""

    name, title = "class_means", "Nearest class mean"

    def fit(self, method: Method, state: State, data: TaskData) -> State:
        """Returns the state with `class_means`, `[C, d]`: each class's mean unit feature."""
        assert state.class_means is not None
        features, labels = _unit_features(method, state, data)
        sums = np.zeros(state.class_means.shape, np.float32)
        np.add.at(sums, labels, features)
        means = jnp.where(sums.any(1, keepdims=True), unit(jnp.asarray(sums)), state.class_means)
        return state.replace(class_means=means)

    def scores(self, method: Method, state: State, features: jax.Array, task: Task) -> jax.Array:
        """Returns the scaled cosines `[N, C]` of features `[N, d]` to the class means."""
        assert state.class_means is not None
        return losses.proxy_logits(features, state.class_means, proxy_mask=state.class_means.any(1))


class Discriminant(Readout):
    """Gaussian classes of one covariance and equal priors. One without images never wins."""

    name, title = "discriminant", "Discriminant"

    def fit(self, method: Method, state: State, data: TaskData) -> State:
        """Returns the state with the weights of `discriminant`, from a shrunk covariance."""
        features, labels = _unit_features(method, state, data)
        empty = Gaussians.empty(method.num_classes, features.shape[1])
        fitted = empty.with_classes(features, labels, by_image=True)
        weights = fitted.discriminant(_SHRINKAGE, _LEAST_VARIANCE)
        has_images = np.bincount(labels, minlength=method.num_classes) > 0
        biases = np.where(has_images, -0.5 * (fitted.means.T * weights).sum(0), MASKED)
        return state.replace(discriminant=jnp.asarray(np.vstack([weights, biases]), jnp.float32))

    def scores(self, method: Method, state: State, features: jax.Array, task: Task) -> jax.Array:
        """Returns each class's log-likelihood `[N, C]`, up to a constant for each image."""
        assert state.discriminant is not None
        weights, biases = state.discriminant[:-1], state.discriminant[-1]
        return exact_product(unit(features), weights) + biases


SWITCHED = (ClassMeans(), Discriminant())
"""A method's field of the same name switches each of these on, and `init` then makes its array."""


def readouts_of(method: Method) -> dict[str, Readout]:
    """Returns a method's own readouts and the added ones, by name."""
    listed = {readout.name: readout for readout in method.own_readouts()}
    if method.main_readout not in listed:
        raise UserError(
            f"the main_readout of {type(method).__name__} is {method.main_readout!r}, "
            f"but its own_readouts are {', '.join(listed)}"
        )
    return listed | {one.name: one for one in _added(method) if one.name not in listed}


def fitted(method: Method, state: State, data: TaskData) -> State:
    """Returns the state after a task, with each added readout fitted."""
    for readout in _added(method):
        after = readout.fit(method, state, data)
        if not isinstance(after, State):
            raise UserError(f"the fit of the readout {readout.name} must return the state")
        after = jax.tree.map(jnp.asarray, after)  # NumPy's float64 becomes float32.
        require_same_layout(state, after, f"the fit of the readout {readout.name}")
        state = after
    return state


def check_added(method: Method, image_shape: Sequence[int], task: Task) -> None:
    """Traces each of `added_readouts`, and refuses one that would overwrite the method's arrays."""
    if not method.added_readouts:
        return
    plain, pixels = dataclasses.replace(method, added_readouts=()), jnp.zeros((2, *image_shape))
    own, state = (
        jax.eval_shape(lambda m=m: m.init(jax.random.key(0), image_shape)) for m in (plain, method)
    )
    width = feature_width(method, state, image_shape)
    for readout in method.added_readouts:
        init = functools.partial(readout.init, method, width=width)
        if taken := own.extras.keys() & jax.eval_shape(init, own.replace(extras={})).extras:
            raise UserError(
                f"the readout {readout.name} keeps {min(taken)!r} in the state, and so does the "
                "method; give the readout's array another name"
            )
    jax.eval_shape(functools.partial(all_scores, method), state, pixels, task)


def all_scores(method: Method, state: State, pixels: jax.Array, task: Task) -> dict[str, jax.Array]:
    """Returns the scores `[N, C]` of every readout by its name, for images in [0, 1]."""
    rules, scores = readouts_of(method), {}
    if type(method).predict is not Method.predict:
        scores[method.main_readout] = predicted = method.predict(state, pixels, task)
        _require_scores(predicted, len(pixels), method, f"{type(method).__name__}.predict")
    if len(scores) < len(rules):
        features = method.embed(state, pixels)
        own = method._test_features(state, pixels, features)
        scores = _scores(method, state, own, features, task) | scores
    return {name: scores[name] for name in rules}


def stored_images(state: State, data: TaskData) -> ImageSet:
    """Returns the memory's images or, if the method has no memory, the task's labeled ones."""
    if state.memory is None:
        return data.labeled
    stored = (np.asarray(state.memory.items[name]) for name in ("images", "labels"))
    return ImageSet.of(*stored).select(np.asarray(state.memory.filled))


def stored_features(method: Method, state: State, data: TaskData) -> tuple[np.ndarray, np.ndarray]:
    """Returns the features `[N, d]` and the labels `[N]` of the memory's images.

    For a method without a memory, the task's labeled images take their place.
    """
    images = stored_images(state, data)
    return features_of(method, state, images), images.labels


def _added(method: Method) -> list[Readout]:
    available = SWITCHED if isinstance(method, ReplayMethod) else SWITCHED[:1]
    return [*(one for one in available if getattr(method, one.name)), *method.added_readouts]


@functools.partial(jax.jit, static_argnums=0)
def _scores(
    method: Method, state: State, own: jax.Array, features: jax.Array, task: Task
) -> dict[str, jax.Array]:
    """Returns each readout's scores `[N, C]`, by its name.

    The method's own readouts classify `own`, and the added ones `features`.
    """
    names, found = [readout.name for readout in method.own_readouts()], {}
    for name, readout in readouts_of(method).items():
        scores = found[name] = readout.scores(
            method, state, own if name in names else features, task
        )
        _require_scores(scores, len(features), method, f"the readout {name}")
    return found


def _require_scores(scores: jax.Array, count: int, method: Method, source: str) -> None:
    if scores.ndim != 2 or len(scores) != count or scores.shape[1] < method.num_classes:
        raise UserError(
            f"{source} must give a score for each image and each of the {method.num_classes} "
            f"classes, not an array of shape {scores.shape}"
        )


def _unit_features(method: Method, state: State, data: TaskData) -> tuple[np.ndarray, np.ndarray]:
    """Returns the stored images' features `[N, d]` at length 1, and their labels `[N]`."""
    features, labels = stored_features(method, state, data)
    return np.asarray(unit(jnp.asarray(features))), labels
