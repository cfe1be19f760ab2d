"""A model as one update left it, and its arrays in the folder."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from ocl_jax.errors import DamagedError
from ocl_jax.learner.classifier.head import Answers, Head
from ocl_jax.learner.inputs.features import Embedder
from ocl_jax.learner.storage.examples import Examples
from ocl_jax.learner.storage.folder import Folder
from ocl_jax.learner.storage.index import Entry
from ocl_jax.models.pretrained import Pretrained
from ocl_jax.models.pretrained.weights import Weights


@dataclasses.dataclass(frozen=True)
class Prediction:
    """A model's prediction for one image file.

    Attributes:
        path: The file.
        label: The nearest class, even for an unknown image; empty if there is an error.
        score: From 0 to 1: how sure it is of that class, against the others and against none.
        unknown: Whether its novelty is above the model's threshold.
        error: Why the file cannot be read, or nothing.
        novelty: From 0 to 1: how unlike every class it is. An image between two look-alike classes
            has a low score, but no high novelty.
        top: The likeliest classes with their scores, beginning with `label`.
    """

    path: str
    label: str = ""
    score: float | None = None
    unknown: bool | None = None
    error: str = ""
    novelty: float | None = None
    top: tuple[tuple[str, float], ...] = ()


@dataclasses.dataclass(frozen=True)
class Model:
    """Everything that predicts, and the images that it remembers.

    Attributes:
        classes: The names, also of those that have lost all their images.
        backbone: Frozen.
        head: Fitted to all of `examples`.
        trial: The same without the held-out images, on which it is measured.
        threshold: The score that the false-alarm rate's share of known images falls below.
        novelty_threshold: The novelty that as many exceed; 1 flags nothing.
        examples: The labeled and unlabeled images.
        calibration: The user's test images that set the thresholds, if any.
    """

    classes: tuple[str, ...]
    backbone: Pretrained
    head: Head
    trial: Head
    threshold: float
    novelty_threshold: float
    examples: Examples
    calibration: Examples

    @classmethod
    def load(cls, folder: Folder, entry: Entry) -> "Model":
        """The model of an entry of the history."""
        try:
            weights, state = (folder.read_arrays(entry["files"][n]) for n in ("backbone", "state"))
            described = entry["backbone"]
            size = int(described["image_size"])
            backbone = Pretrained(Weights(described["architecture"], weights), True, size)
            head, examples = (
                Head(**_part(state, "head")),
                Examples.from_arrays(_part(state, "examples")),
            )
            classes = tuple(name.strip() for name in entry["classes"])
            if len(classes) != len(head.proxies) or "kind" not in described["architecture"]:
                raise ValueError
            threshold = float(entry["threshold"])
            if "novelty_threshold" not in entry:  # Format version 1, whose novelty is 1 - score.
                return cls(
                    classes, backbone, head, head, threshold, 1 - threshold, examples, examples[:0]
                )
            thresholds = threshold, float(entry["novelty_threshold"])
            trial, tests = (
                Head(**_part(state, "trial")),
                Examples.from_arrays(_part(state, "calibration")),
            )
            return cls(classes, backbone, head, trial, *thresholds, examples, tests)
        except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
            raise DamagedError(
                f"{folder.path / 'model.json'} is damaged: it does not describe its arrays; "
                "restore it from a copy of the folder"
            ) from error

    @classmethod
    def latest(cls, folder: Folder, history: list[Entry]) -> "Model":
        """The last entry's model. If it is damaged, the error says whether a rollback helps."""
        try:
            return cls.load(folder, history[-1])
        except DamagedError as error:
            try:
                cls.load(folder, history[-2])
            except (DamagedError, IndexError):
                raise error from None
            raise DamagedError(f"{error}, or roll the model back") from error

    def save(self, folder: Folder) -> Entry:
        """Writes the arrays, and returns what `load` needs."""
        parts = {"head": vars(self.head), "trial": vars(self.trial)}
        parts |= {n: getattr(self, n).to_arrays() for n in ("examples", "calibration")}
        state = {f"{name}/{k}": x for name, part in parts.items() for k, x in part.items()}
        weights = self.backbone.weights
        return {
            "classes": list(self.classes),
            "threshold": self.threshold,
            "novelty_threshold": self.novelty_threshold,
            "backbone": {
                "image_size": self.backbone.image_size,
                "architecture": weights.architecture,
            },
            "files": {
                "backbone": folder.write_arrays(weights.arrays),
                "state": folder.write_arrays(state),
            },
        }

    @functools.cached_property
    def embedder(self) -> Embedder:
        """Makes this model's features."""
        return Embedder(self.backbone)

    @property
    def class_sizes(self) -> np.ndarray:
        """`[C]`, how many labeled images each class has."""
        return np.bincount(self.examples.labels[self.examples.labeled], minlength=len(self.classes))

    def is_unknown(self, answers: Answers) -> Any:
        """`[N]`, true for the images to flag."""
        if self.head.spreads is None:  # Format version 1.
            return answers.scores[:, 0] < self.threshold
        return answers.novelty > self.novelty_threshold

    def predict(self, paths: Iterable[str], top: int = 1) -> Iterator[Prediction]:
        """Streams a prediction for each file, in order."""
        top = min(top, int(np.count_nonzero(self.class_sizes)))
        for block in self.embedder.files(paths):
            answers = self.head.answers(np.array([i.features for i in block if not i.error]), top)
            rows = zip(*(x.tolist() for x in (*answers, self.is_unknown(answers))), strict=True)
            for image in block:
                if image.error:
                    yield Prediction(image.path, error=image.error)
                else:
                    labels, scores, novelty, unknown = next(rows)
                    ranked = tuple(zip((self.classes[n] for n in labels), scores, strict=True))
                    yield Prediction(image.path, *ranked[0], unknown, "", novelty, ranked)


def _part(state: dict[str, np.ndarray], name: str) -> dict[str, np.ndarray]:
    return {k.partition("/")[2]: x for k, x in state.items() if k.startswith(f"{name}/")}
