"""A model as one update left it, and its arrays in the folder."""

import collections
import dataclasses
import functools
from collections.abc import Iterable, Iterator
from typing import NamedTuple, Protocol

import numpy as np

from ocl_jax.errors import DamagedError
from ocl_jax.learner.classifier.arrays import Array
from ocl_jax.learner.classifier.blend import Blend
from ocl_jax.learner.classifier.flag import Flag
from ocl_jax.learner.classifier.head import Head
from ocl_jax.learner.features import Embedder
from ocl_jax.learner.storage import migration
from ocl_jax.learner.storage.examples import Examples
from ocl_jax.learner.storage.folder import Folder
from ocl_jax.learner.storage.index import Entry
from ocl_jax.models.pretrained import Pretrained
from ocl_jax.models.pretrained.weights import Weights

_AT_ONCE = 128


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


class Answers(NamedTuple):
    """What a model says of N images.

    Attributes:
        labels: `[N, k]`, the likeliest class first.
        scores: `[N, k]`, their shares of a softmax over all proxies.
        novelty: `[N]`, from 0 to 1.
        unknown: `[N]`, true for the images to flag.
    """

    labels: Array
    scores: Array
    novelty: Array
    unknown: Array


class Detector(Protocol):
    """Tells how strange images are to every class."""

    def novelty(self, features: Array, head: Head) -> Array:
        """`[N]`, from 0 to 1, for features `[N, d]` and the model's head."""


@dataclasses.dataclass(frozen=True)
class Model:
    """Everything that predicts, and the images that it remembers.

    Attributes:
        classes: The names, also of those that have lost all their images.
        backbone: Frozen.
        blend: Turns the backbone's features, which `examples` keeps, into the heads' and flag's.
        head: Fitted to all of `examples`.
        trial: The same without the held-out images, on which it is measured.
        flag: Gives each image its novelty.
        novelty_threshold: The novelty above which an image is unknown; 1 flags nothing.
        examples: The labeled and unlabeled images.
        calibration: The user's test images that set the flag's limits, if any.
    """

    classes: tuple[str, ...]
    backbone: Pretrained
    blend: Blend
    head: Head
    trial: Head
    flag: Detector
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
            parts: migration.Parts = collections.defaultdict(dict)
            for name, array in state.items():
                part, _, field = name.partition("/")
                parts[part][field] = array
            flag: Detector
            if "flag" in parts:
                flag, threshold = Flag(**parts["flag"]), entry["novelty_threshold"]
            else:
                parts, flag, threshold = migration.model_parts(parts, entry)
            head, trial = Head(**parts["head"]), Head(**parts["trial"])
            examples, tests = (Examples.from_arrays(parts[n]) for n in ("examples", "calibration"))
            classes = tuple(name.strip() for name in entry["classes"])
            if len(classes) != len(head.proxies) or "kind" not in described["architecture"]:
                raise ValueError
            fitted = Blend(**parts["blend"]), head, trial, flag, float(threshold)
            return cls(classes, backbone, *fitted, examples, tests)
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
        parts = {n: vars(getattr(self, n)) for n in ("blend", "head", "trial", "flag")}
        parts |= {n: getattr(self, n).to_arrays() for n in ("examples", "calibration")}
        state = {f"{name}/{k}": x for name, part in parts.items() for k, x in part.items()}
        weights = self.backbone.weights
        return {
            "classes": list(self.classes),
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

    def answer(self, features: Array, top: int = 1) -> Answers:
        """The `top` classes and the novelty for the backbone's features, in NumPy or in JAX."""
        features = self.blend(features)
        novelty = self.flag.novelty(features, self.head)
        return Answers(
            *self.head.classify(features, top), novelty, novelty > self.novelty_threshold
        )

    def answers(self, features: np.ndarray, top: int = 1) -> Answers:
        """`answer` in blocks of one size, so that no image's rounding depends on the others."""
        blocks, width = max(-(-len(features) // _AT_ONCE), 1), self.blend.centres.size
        padded = np.zeros((blocks * _AT_ONCE, width), np.float32)
        padded[: len(features)] = features.reshape(-1, width)
        parts = [self.answer(block, top) for block in np.split(padded, blocks)]
        return Answers(*(np.concatenate(x)[: len(features)] for x in zip(*parts, strict=True)))

    def predict(self, paths: Iterable[str], top: int = 1) -> Iterator[Prediction]:
        """Streams a prediction for each file, in order."""
        top = min(top, int(np.count_nonzero(self.class_sizes)))
        for block in self.embedder.files(paths):
            answers = self.answers(np.array([i.features for i in block if not i.error]), top)
            rows = zip(*(x.tolist() for x in answers), strict=True)
            for image in block:
                if image.error:
                    yield Prediction(image.path, error=image.error)
                else:
                    labels, scores, novelty, unknown = next(rows)
                    ranked = tuple(zip((self.classes[n] for n in labels), scores, strict=True))
                    yield Prediction(image.path, *ranked[0], unknown, "", novelty, ranked)
