"""What a method is given: a task's images on the host, and batches of them on the device."""

import dataclasses
import mmap
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from numpy.typing import ArrayLike

from ocl_jax._arrays import join

# Pages of a mapped file count as the process's memory for as long as it keeps them.
_KEPT_MAPPED_BYTES = 256 * 2**20


class Batch(struct.PyTreeNode):
    """A batch of images with their labels, padded to a fixed size.

    Attributes:
        images: uint8, `[N, H, W, 3]`; or float32 `[N, d]`, if the data are features.
        labels: int32, `[N]`; -1 for unlabeled images.
        mask: `[N]`, false for padding.
    """

    images: jax.Array
    labels: jax.Array
    mask: jax.Array

    @classmethod
    def join(cls, parts: Sequence["Batch"]) -> "Batch":
        """Returns the rows of several batches as one batch."""
        return jax.tree.map(lambda *x: join(x), *parts)

    @property
    def pixels(self) -> jax.Array:
        """The images as floats in [0, 1]. Features stay as they are."""
        is_float = jnp.issubdtype(self.images.dtype, jnp.floating)
        return self.images if is_float else self.images / np.float32(255)


class Task(struct.PyTreeNode):
    """The current task as arrays, so that one compiled step serves every task.

    Classes are numbered in the order of their arrival.

    Attributes:
        index: The number of the task, from 0.
        class_tasks: `[C]`, the test task of each class.
        current: `[C]`, true for the classes that are being learned.
        seen: `[C]`, true for those and for the classes learned before.
    """

    index: jax.Array
    class_tasks: jax.Array
    current: jax.Array
    seen: jax.Array

    @classmethod
    def at(cls, index: int, class_tasks: ArrayLike) -> "Task":
        """Makes task `index`, given each class's task: `Task.at(1, [0, 0, 1, 1, 2, 2])`."""
        tasks = np.asarray(class_tasks, np.int32)
        return cls(*map(jnp.asarray, (np.int32(index), tasks, tasks == index, tasks <= index)))


@dataclasses.dataclass(frozen=True)
class ImageSet:
    """A selection of rows from image arrays, which are read only when a batch is taken.

    Attributes:
        sources: uint8 arrays `[N_k, H, W, 3]`, numbered through as if they were joined.
        rows: `[N]`, the rows selected.
        labels: int32 `[N]`, one for each selected row; -1 where there is none.
    """

    sources: tuple[np.ndarray, ...]
    rows: np.ndarray
    labels: np.ndarray

    @classmethod
    def of(cls, images: np.ndarray, labels: ArrayLike | None = None) -> "ImageSet":
        """Wraps uint8 images `[N, H, W, 3]` or float32 features `[N, d]`, and any labels."""
        labels = np.full(len(images), -1) if labels is None else np.asarray(labels)
        is_known = _are_features(images) or (images.dtype == np.uint8 and images.ndim == 4)
        if not is_known or labels.shape != images.shape[:1]:
            raise ValueError(
                "expected uint8 images [N, H, W, 3] and labels [N], not "
                f"{images.dtype} {images.shape} and {labels.shape}"
            )
        return cls((images,), np.arange(len(images)), labels.astype(np.int32))

    @classmethod
    def join(cls, parts: Sequence["ImageSet"]) -> "ImageSet":
        """Concatenates sets, without copying their images."""
        starts = np.cumsum([0] + [sum(map(len, part.sources)) for part in parts[:-1]])
        return cls(
            tuple(source for part in parts for source in part.sources),
            np.concatenate([part.rows + start for part, start in zip(parts, starts, strict=True)]),
            np.concatenate([part.labels for part in parts]),
        )

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def image_shape(self) -> tuple[int, ...]:
        """The shape of one image: `(H, W, 3)`, or `(d,)` for features."""
        return self.sources[0].shape[1:]

    def select(self, indices: np.ndarray | slice) -> "ImageSet":
        """Returns a subset, by positions, a boolean mask or a slice."""
        return ImageSet(self.sources, self.rows[indices], self.labels[indices])

    def take(self, indices: ArrayLike) -> Batch:
        """Reads the images at these positions, of any shape, into a NumPy batch; -1 is padding."""
        indices = np.asarray(indices)
        mask = indices >= 0
        rows, labels = np.full(indices.shape, -1), np.zeros(indices.shape, np.int32)
        rows[mask], labels[mask] = self.rows[indices[mask]], self.labels[indices[mask]]
        images = np.zeros((*indices.shape, *self.image_shape), self.sources[0].dtype)
        for source in self.sources:
            here = (rows >= 0) & (rows < len(source))
            images[here] = source[rows[here]]
            _release_pages(source)
            rows = rows - len(source)
        return Batch(images, labels, mask)  # type: ignore[arg-type]

    def batches(self, size: int) -> Iterator[Batch]:
        """Yields the images in order, in batches of `size`, and pads the last batch."""
        for start in range(0, len(self), size):
            indices = np.arange(start, start + size)
            yield self.take(np.where(indices < len(self), indices, -1))


@dataclasses.dataclass(frozen=True)
class TaskData:
    """All that a method may see of one task: no test image, and no hidden label.

    Attributes:
        task: The task's index and classes.
        labeled: Its labeled training images.
        pool: The unlabeled images, of which there may be none. Usually all tasks have the same.
        stream: This task's share of the pool. Over a run, each image is in one share.
        unlabeled_ratio: Unlabeled images for each labeled one, over the whole run.
        validation: Held-out labeled images of all classes seen so far, to pick a model by.
        class_sizes: `[C]`, how many labeled training images each class seen so far has; 0 for
            the others.
        recurring: `[C]`, true for the current classes that an earlier task had too. None where
            each class belongs to one task.
    """

    task: Task
    labeled: ImageSet
    pool: ImageSet
    stream: ImageSet
    unlabeled_ratio: float
    validation: ImageSet | None = None
    class_sizes: np.ndarray | None = None
    recurring: np.ndarray | None = None


def blank_image(shape: Sequence[int]) -> np.ndarray:
    """Returns zeros in place of one image of a set with this `image_shape`."""
    return np.zeros(shape, np.float32 if len(shape) == 1 else np.uint8)


def _are_features(rows: np.ndarray | jax.Array) -> bool:
    return rows.ndim == 2 and rows.dtype == np.float32


def _release_pages(source: np.ndarray) -> None:
    """Hands the pages of a large read-only memory map back to the system's file cache."""
    large = source.nbytes > _KEPT_MAPPED_BYTES and hasattr(mmap, "MADV_DONTNEED")
    if large and isinstance(source, np.memmap) and source.mode == "r":
        source._mmap.madvise(mmap.MADV_DONTNEED)  # type: ignore[attr-defined]
