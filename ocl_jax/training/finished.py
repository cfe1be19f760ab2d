"""A finished run as a classifier."""

import dataclasses
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from PIL import Image

from ocl_jax.configuration import blueprint as blueprints
from ocl_jax.data import ImageSet, Task
from ocl_jax.data.images import as_shown, decode_image
from ocl_jax.data.tasks import blank_image
from ocl_jax.errors import UserError, describe, reporting_os_errors
from ocl_jax.evaluation.clean import candidates
from ocl_jax.methods import Method, State
from ocl_jax.methods.inference import features_of, map_images
from ocl_jax.methods.readouts import all_scores
from ocl_jax.training import migration, reopening
from ocl_jax.training import workdir as workdirs


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class FinishedRun:
    """The network of a finished run, with its classes' names. `open_run` makes one.

    Images are a uint8 RGB array `[N, H, W, 3]`, or a list of such arrays `[H, W, 3]`, of Pillow
    images or of files' paths. They are decoded and stretched to `image_shape` as in training. A run
    that learned from features takes `[N, d]`.

    Attributes:
        results: The content of `results.json`.
        method: The run's method.
        state: Its state after the last task.
        tasks: Those that it learned.
        class_names: The classes that it learned, which are the columns of `scores`.
        image_shape: `(H, W, 3)`, of the images that it learned from, or `(d,)`.
    """

    results: dict[str, Any]
    method: Method
    state: State
    tasks: Sequence[Task]
    class_names: tuple[str, ...]
    image_shape: tuple[int, ...]

    def predict(self, images: Any, *, task: int | None = None, readout: str = "") -> list[str]:
        """Returns each image's predicted class name. The arguments are those of `scores`."""
        scores = self.scores(images, task=task, readout=readout)
        return [self.class_names[column] for column in scores.argmax(1)]

    def scores(self, images: Any, *, task: int | None = None, readout: str = "") -> np.ndarray:
        """Returns scores `[N, classes]`, which are highest for the predicted class.

        Args:
            images: What to classify.
            task: The images' task, from 0, which a run in Task-IL needs and one in Class-IL
                refuses. The other tasks' classes score minus infinity.
            readout: The decision rule; by default the run's main one.
        """
        own, name = self._task(task), readout or self.results["main_readout"]
        found, count = self._image_set(images)
        every = map_images(
            lambda x: all_scores(self.method, self.state, x, own), found, self.method.backbone
        )
        blueprints.require_readout(name, every)
        seen = np.flatnonzero(self.tasks[-1].seen)
        allowed = np.asarray(candidates(self.method, own))[seen]
        return np.where(allowed, every[name][:count, seen], -np.inf)

    def embed(self, images: Any) -> np.ndarray:
        """Returns the backbone's features of the images, `[N, d]`."""
        found, count = self._image_set(images)
        return features_of(self.method, self.state, found)[:count]

    def __repr__(self) -> str:
        name = self.results["config"]["method"]["name"]
        return f"FinishedRun({name}, {len(self.class_names)} classes)"

    def _task(self, index: int | None) -> Task:
        if self.method.class_il and index is not None:
            raise UserError("this run is in Class-IL, which is not told an image's task")
        if self.method.class_il or (index is None and len(self.tasks) == 1):
            return self.tasks[-1]
        if not isinstance(index, int | np.integer) or index not in range(len(self.tasks)):
            raise UserError(
                f"this run is in Task-IL, so give the images' one task, from task=0 to "
                f"task={len(self.tasks) - 1}; results['task_classes'] has each one's classes"
            )
        return self.tasks[int(index)]

    def _image_set(self, images: Any) -> tuple[ImageSet, int]:
        """The images at the run's size, and their count. A blank one stands in for none."""
        if isinstance(images, str) or not isinstance(images, Iterable):
            raise UserError("images must be a list or an array; put a single image in a list")
        fitted = [*map(self._fitted if self.image_shape[1:] else self._features, images)]
        return ImageSet.of(np.stack(fitted or [blank_image(self.image_shape)])), len(fitted)

    def _features(self, row: Any) -> np.ndarray:
        if (row := np.asarray(row)).shape != self.image_shape or row.dtype.kind not in "biuf":
            raise UserError(f"this run takes features, numbers of shape [N, {self.image_shape[0]}]")
        return row.astype(np.float32)

    def _fitted(self, image: Any) -> np.ndarray:
        height, width, _ = self.image_shape
        if isinstance(image, str | os.PathLike):
            try:
                image = decode_image(Path(image).read_bytes(), width if width == height else 0)[0]
            except Exception as error:  # Decoders raise nearly every kind.
                raise UserError(f"cannot read {image}: {describe(error)}") from error
        pixels = as_shown(image) if isinstance(image, Image.Image) else np.asarray(image)
        if pixels.dtype != np.uint8 or pixels.shape[2:] != (3,) or not pixels.size:
            raise UserError(
                "images must be uint8 [N, H, W, 3], or a list of [H, W, 3], but one of them is "
                f"{pixels.dtype} {list(pixels.shape)}"
            )
        if pixels.shape == self.image_shape:
            return pixels
        return np.asarray(Image.fromarray(pixels).resize((width, height), Image.Resampling.BICUBIC))


def open_run(workdir: str | os.PathLike[str], *, data_path: str = "") -> FinishedRun:
    """Opens a finished run, to predict and to embed with. It changes nothing in the folder.

    If the run used classes of your own, first import the file that registers them.

    Args:
        workdir: The run's folder.
        data_path: Only a run of release 0.1.0 needs its data. This is where that is, if it moved.

    Raises:
        UserError: The folder holds no finished run, or is damaged.
    """
    folder = workdirs.locate(workdir)
    with reporting_os_errors(folder):
        spec, content = reopening.finished_spec(folder), workdirs.read_results(folder)
        outline = migration.outline(
            content, lambda: reopening.with_data(folder, os.fspath(data_path))[0].scenario
        )
        backbone = migration.backbone(spec, workdirs.identity(folder)["fingerprints"])
        reopening.require_same_code(folder, blueprints.code_and_weights(spec, backbone))
        method = spec.method(backbone, outline["task_sizes"])
        shape, count = tuple(outline["image_shape"]), len(outline["taught"])
        state = reopening.last_state(folder, method, shape, count)
        return _finished(content, outline, method, state)


def _finished(
    content: dict[str, Any], outline: dict[str, Any], method: Method, state: State
) -> FinishedRun:
    class_tasks = np.repeat(np.arange(method.num_tasks), outline["task_sizes"])
    taught = np.array([np.isin(np.arange(method.num_classes), own) for own in outline["taught"]])
    seen = np.logical_or.accumulate(taught)
    tasks = [
        Task.at(i, class_tasks).replace(current=jnp.asarray(taught[i]), seen=jnp.asarray(seen[i]))
        for i in range(len(taught))
    ]
    if method.merges_tasks and method.class_il:  # As it was trained and evaluated.
        tasks[-1] = tasks[-1].replace(index=jnp.int32(0), current=tasks[-1].seen)
    return FinishedRun(
        results=content,
        method=method,
        state=state,
        tasks=tasks,
        class_names=tuple(outline["class_names"][c] for c in np.flatnonzero(seen[-1])),
        image_shape=tuple(outline["image_shape"]),
    )
