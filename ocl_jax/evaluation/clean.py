"""Scores a state on test images."""

import dataclasses

import jax
import numpy as np

from ocl_jax.data.tasks import ImageSet, Task
from ocl_jax.methods.base import Method
from ocl_jax.methods.inference import map_images
from ocl_jax.methods.readouts import all_scores
from ocl_jax.methods.state import State


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """The outcome on one set of images.

    Attributes:
        accuracy: In percent; None for a set without images.
        confidence: For each image, the probability of the top output, among all outputs, if that
            is a seen class, and 0 otherwise.
        predicted: For each image, the class that the main readout gives it.
        readouts: The accuracy of each of the method's readouts, the main one among them.
        undefined: The readouts that gave NaN.
        knows_classes: False if the main readout gives the images' own classes one constant score,
            as one does that is fitted only at a task's end.
    """

    accuracy: float | None
    confidence: np.ndarray
    predicted: np.ndarray
    readouts: dict[str, float] = dataclasses.field(default_factory=dict)
    undefined: tuple[str, ...] = ()
    knows_classes: bool = True


def candidates(method: Method, task: Task) -> jax.Array:
    """`[C]`: the classes that a test image may be given."""
    return task.seen if method.class_il else task.current


def evaluate(
    method: Method,
    state: State,
    images: ImageSet,
    own_task: Task,
    latest_task: Task,
    main: str = "",
) -> Evaluation:
    """Classifies among the classes of `own_task` in Task-IL, else all seen by `latest_task`.

    `main` is the main readout, by default the method's.
    """
    if not len(images):
        return Evaluation(None, np.zeros(0), np.zeros(0, int))
    task = latest_task if method.class_il else own_task
    readouts = map_images(
        lambda pixels: all_scores(method, state, pixels, task), images, method.backbone
    )
    classes = np.flatnonzero(candidates(method, task))
    predicted = {name: classes[scores[:, classes].argmax(1)] for name, scores in readouts.items()}
    accuracies = {name: 100 * float(np.mean(x == images.labels)) for name, x in predicted.items()}
    scores = readouts[main := main or method.main_readout]
    claims_seen = np.isin(scores.argmax(1), np.flatnonzero(latest_task.seen))
    confidence = claims_seen / np.exp(scores - scores.max(1, keepdims=True)).sum(1)
    undefined = tuple(name for name, x in readouts.items() if np.isnan(x[:, classes]).any())
    knows = bool(np.ptp(scores[:, np.unique(images.labels)]))
    return Evaluation(accuracies[main], confidence, predicted[main], accuracies, undefined, knows)
