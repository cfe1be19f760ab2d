"""What a model remembers of its images, and how new ones join them.

An image is identified by its key, a digest of its file. The lowest keys are a uniform sample that
does not depend on the files' names or order, so every choice here goes by key.
"""

import dataclasses
import json
from collections.abc import Container, Mapping, Sequence
from pathlib import Path

import numpy as np

from ocl_jax.data.feature_cache import KEY_BYTES
from ocl_jax.learner.features import Embedded

UNLABELED = -1
MOST_UNLABELED = 10_000
MOST_PER_CLASS = 250
HELD_OUT_ONE_IN = 5


@dataclasses.dataclass(frozen=True)
class Examples:
    """Rows of images.

    Attributes:
        keys: uint8 `[N, KEY_BYTES]`.
        labels: int32 `[N]`, or `UNLABELED`.
        held_out: `[N]`, true for the labeled images that accuracy is measured on.
        features: float32 `[N, d]`.
        sources: `[N]` texts: a labeled file's name with that of its folder, or else nothing.
        updates: int32 `[N]`, the number of the update that brought each; 0 if it is not known.
    """

    keys: np.ndarray
    labels: np.ndarray
    held_out: np.ndarray
    features: np.ndarray
    sources: np.ndarray
    updates: np.ndarray

    @classmethod
    def of(
        cls, images: Sequence[Embedded], labels: Sequence[int], width: int, update: int = 0
    ) -> "Examples":
        """One row for each distinct image, in the order of the keys."""
        distinct = {image.key: (image, n) for image, n in zip(images, labels, strict=True)}
        rows = [distinct[key] for key in sorted(distinct)]
        return cls(
            np.frombuffer(b"".join(sorted(distinct)), np.uint8).reshape(-1, KEY_BYTES),
            np.array([label for _, label in rows], np.int32),
            np.zeros(len(rows), bool),
            np.array([image.features for image, _ in rows], np.float32).reshape(-1, width),
            np.array(["" if n == UNLABELED else source_of(i.path) for i, n in rows], object),
            np.full(len(rows), update, np.int32),
        )

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> "Examples":
        """Reads what `to_arrays` gave."""
        sources = np.array(json.loads(arrays["sources"].tobytes()), object)
        return cls(**{**arrays, "sources": sources})

    def to_arrays(self) -> dict[str, np.ndarray]:
        """The columns, with the sources as the bytes of a JSON list."""
        sources = np.frombuffer(json.dumps(self.sources.tolist()).encode(), np.uint8)
        return vars(self) | {"sources": sources}

    @classmethod
    def join(cls, *parts: "Examples") -> "Examples":
        """One set after another."""
        return cls(*map(np.concatenate, zip(*(vars(part).values() for part in parts), strict=True)))

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, rows: np.ndarray | slice) -> "Examples":
        return Examples(*(column[rows] for column in vars(self).values()))

    @property
    def labeled(self) -> np.ndarray:
        """`[N]`, true for the replay and the held-out images."""
        return self.labels != UNLABELED

    @property
    def replay(self) -> np.ndarray:
        """`[N]`, true for the labeled images that are not held out."""
        return self.labeled & ~self.held_out

    def key_list(self) -> list[bytes]:
        """The keys as bytes."""
        return [key.tobytes() for key in self.keys]

    def among(self, other: "Examples") -> np.ndarray:
        """`[N]`, true for the images that `other` has too."""
        return self.with_keys(set(other.key_list()))

    def with_keys(self, keys: Container[bytes]) -> np.ndarray:
        """`[N]`, true for the images with one of these keys."""
        return np.array([key in keys for key in self.key_list()], bool)


def source_of(path: str) -> str:
    """Returns a file's name with that of its folder, and no more, since a model may be shared."""
    return "/".join(Path(path).absolute().parts[1:][-2:])


def merge(old: Examples, new: Examples) -> Examples:
    """The memory after an update. A label replaces any earlier one, and the lack of one.

    Only an image that is new to its class can be held out, so none has been trained on.
    """
    named, unnamed = new[new.labeled], new[~new.labeled]
    latest = dict(zip(named.key_list(), named.labels, strict=True))
    labels = [latest.get(key, n) for key, n in zip(old.key_list(), old.labels, strict=True)]
    old = dataclasses.replace(old, labels=np.where(old.labeled, labels, UNLABELED).astype(np.int32))
    old = old[old.labeled | ~old.among(named)]
    new = Examples.join(named, unnamed[~unnamed.among(named)])
    new = new[~new.among(old)]
    parts = [_refresh(old[~old.labeled], new[~new.labeled], MOST_UNLABELED)]
    for label in np.unique(np.concatenate([old.labels[old.labeled], named.labels])):
        parts += _grow_class(old[old.labels == label], new[new.labels == label])
    return Examples.join(*parts)


def _grow_class(old: Examples, new: Examples) -> list[Examples]:
    if not len(new) and old.held_out.all():  # Relabeling has left it nothing to learn from.
        return [dataclasses.replace(old, held_out=np.zeros(len(old), bool))]
    held = old[old.held_out][: MOST_PER_CLASS // HELD_OUT_ONE_IN]
    wanted = min(len(old) + len(new), MOST_PER_CLASS) // HELD_OUT_ONE_IN
    count = int(np.clip(wanted - len(held), 0, len(new) - (not old.replay.any())))
    held = Examples.join(held, dataclasses.replace(new[:count], held_out=np.ones(count, bool)))
    return [held, _refresh(old[~old.held_out], new[count:], MOST_PER_CLASS - len(held))]


def _refresh(old: Examples, new: Examples, capacity: int) -> Examples:
    """When both do not fit, new images get up to half of the room, or what the old leave."""
    new = new[: max(capacity // 2, capacity - len(old))]
    both = Examples.join(old[: capacity - len(new)], new)
    return both[np.lexsort(both.keys.T[::-1])]
