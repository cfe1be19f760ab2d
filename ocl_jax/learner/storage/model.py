"""A model as one update left it, and its arrays in the folder."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator

import numpy as np

from ocl_jax.errors import DamagedError
from ocl_jax.learner.classifier.head import Head
from ocl_jax.learner.inputs.features import FILES_AT_ONCE, Embedder
from ocl_jax.learner.storage.examples import Examples
from ocl_jax.learner.storage.folder import Folder
from ocl_jax.learner.storage.index import Entry
from ocl_jax.models.pretrained import Pretrained
from ocl_jax.models.pretrained.weights import Weights


@dataclasses.dataclass(frozen=True)
class Prediction:
    """What a model says of one file.

    Attributes:
        path: The file.
        label: The nearest class, even for an unknown image; empty if there is an error.
        score: From 0 to 1: how sure it is of that class, against the others and against none.
        unknown: Whether the score is below the model's threshold.
        error: Why the file cannot be read, or nothing.
    """

    path: str
    label: str = ""
    score: float | None = None
    unknown: bool | None = None
    error: str = ""


@dataclasses.dataclass(frozen=True)
class Model:
    """Everything that predicts, and the images that it remembers."""

    classes: tuple[str, ...]
    backbone: Pretrained
    head: Head
    threshold: float
    examples: Examples

    @classmethod
    def load(cls, folder: Folder, entry: Entry) -> "Model":
        """The model of an entry of the history."""
        try:
            weights, state = (folder.read_arrays(entry["files"][n]) for n in ("backbone", "state"))
            described = entry["backbone"]
            size = int(described["image_size"])
            backbone = Pretrained(Weights(described["architecture"], weights), True, size)
            head, examples = Head(**_part(state, "head")), Examples(**_part(state, "examples"))
            classes = tuple(name.strip() for name in entry["classes"])
            if len(classes) != len(head.proxies) or "kind" not in described["architecture"]:
                raise ValueError
            return cls(classes, backbone, head, float(entry["threshold"]), examples)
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
        parts = {"head": self.head, "examples": self.examples}
        state = {f"{name}/{k}": x for name, part in parts.items() for k, x in vars(part).items()}
        weights = self.backbone.weights
        return {
            "classes": list(self.classes),
            "threshold": self.threshold,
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

    def classify(self, features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The head's labels and scores, by one compiled program. Without a class, -1 and 0."""
        if not len(features) or not self.head.proxies.any():
            return np.full(len(features), -1), np.zeros(len(features))
        padded = np.pad(features, [(0, -len(features) % FILES_AT_ONCE), (0, 0)])
        blocks = padded.reshape(-1, FILES_AT_ONCE, padded.shape[1])
        labels, scores = map(np.concatenate, zip(*map(self.head.classify, blocks), strict=True))
        return labels[: len(features)], scores[: len(features)]

    def predict(self, paths: Iterable[str]) -> Iterator[Prediction]:
        """Streams a prediction for each file, in order."""
        for block in self.embedder.files(paths):
            features = np.array([image.features for image in block if not image.error])
            answers = zip(*self.classify(features), strict=True)
            for image in block:
                if image.error:
                    yield Prediction(image.path, error=image.error)
                else:
                    label, score = next(answers)
                    unknown = float(score) < self.threshold
                    yield Prediction(image.path, self.classes[label], float(score), unknown)


def _part(state: dict[str, np.ndarray], name: str) -> dict[str, np.ndarray]:
    return {k.partition("/")[2]: x for k, x in state.items() if k.startswith(f"{name}/")}
