"""Fine-tunes a model's backbone by first-session adaptation, if held-out images gain from that."""

import dataclasses
import hashlib
import logging
import time

import numpy as np
import tqdm

from ocl_jax._keys import Purpose, key_for
from ocl_jax._text import counted
from ocl_jax.data.tasks import ImageSet, Task, TaskData
from ocl_jax.errors import DamagedError, UserError
from ocl_jax.learner.features import Embedder, read
from ocl_jax.learner.storage.examples import Examples
from ocl_jax.learner.storage.folder import Folder
from ocl_jax.learner.updating import refit
from ocl_jax.learner.updating.report import Finetuning
from ocl_jax.methods import Method, SimpleCIL
from ocl_jax.methods.frozen.base import FIRST_SESSION
from ocl_jax.methods.optimizers import Optimizer
from ocl_jax.models.pretrained import Pretrained
from ocl_jax.models.pretrained.adapters import LowRank, merged
from ocl_jax.models.pretrained.weights import Weights
from ocl_jax.training import loop
from ocl_jax.training.checkpoints import Checkpoints
from ocl_jax.training.record import Record

CHECKPOINT_SECONDS = 60.0

_log = logging.getLogger(__name__)


def finetuned(
    folder: Folder,
    backbone: Pretrained,
    memory: Examples,
    paths: dict[bytes, str],
    tests: int,
    epochs: int,
) -> tuple[Pretrained, Examples, Finetuning]:
    """Trains low-rank adapters on the replay images, and merges them if that gains.

    Args:
        folder: Holds the labeled images.
        backbone: The model's.
        memory: All that the model remembers.
        paths: The files of this update's images, by their keys.
        tests: How many of the model's test images this update does not bring again.
        epochs: How often to pass over the replay images.

    Returns:
        The backbone and the memory to go on with, and what the held-out images showed.
    """
    labeled = memory[memory.labeled]
    if len(set(labeled.labels)) < 2:
        raise UserError("fine-tuning needs labeled images of at least two classes")
    _require_images(folder, labeled)
    outcome = Finetuning(int(labeled.held_out.sum()), refit.held_out_hits(labeled, backbone))
    if outcome.frozen == outcome.held_out:  # It could gain nothing.
        return backbone, memory, outcome
    lost = ~memory.labeled & ~memory.with_keys(paths)
    for count, kind, option in (
        (lost.sum(), "unlabeled", "unlabeled"),
        (tests, "test", "calibrate"),
    ):
        if count:
            _log.warning(
                "Warning: if fine-tuning gains, the model forgets %s, of which it has only the "
                "features. To keep them, stop now and add --%s, or give them again afterwards.",
                counted(int(count), f"earlier {kind} image"),
                option,
            )
    pixels = _pixels([str(folder.image(key)) for key in labeled.key_list()], backbone.image_size)
    tuned = _trained(backbone, labeled[labeled.replay], pixels[labeled.replay], epochs, folder)
    embedder = Embedder(tuned)
    # Not through the cache, where `erase` would not find the features of a rejected backbone.
    labeled = dataclasses.replace(labeled, features=embedder.pixels(pixels))
    outcome = dataclasses.replace(outcome, tuned=refit.held_out_hits(labeled, tuned))
    if not outcome.gained:
        return backbone, memory, outcome
    pile = _embedded(embedder, memory[~memory.labeled & ~lost], paths)
    return tuned, Examples.join(pile, labeled), outcome


def _require_images(folder: Folder, labeled: Examples) -> None:
    if bad := [key for key in labeled.key_list() if not folder.has_image(key)]:
        others = f", like {len(bad) - 1} more" if len(bad) > 1 else ""
        raise DamagedError(
            f"{folder.image(bad[0])} is damaged or missing{others}; to fine-tune, restore it from "
            f"a copy of the folder, or run `ocl-jax remove MODEL --image {bad[0].hex()[:8]}`"
        )


def _embedded(embedder: Embedder, rows: Examples, paths: dict[bytes, str]) -> Examples:
    """The same rows with another backbone's features."""
    fresh = [x for block in embedder.files(map(paths.__getitem__, rows.key_list())) for x in block]
    if bad := next((image for image in fresh if image.error), None):
        raise UserError(f"cannot read {bad.path}: {bad.error}")
    features = np.array([image.features for image in fresh], np.float32)
    return dataclasses.replace(rows, features=features.reshape(rows.features.shape))


def as_task(
    backbone: Pretrained, pixels: np.ndarray, labels: np.ndarray, epochs: int
) -> tuple[Method, TaskData]:
    """Returns the method that trains a backbone's adapters, and its one task."""
    classes, none = int(labels.max()) + 1, ImageSet.of(pixels[:0])
    method = SimpleCIL(
        num_classes=classes,
        num_tasks=1,
        class_il=True,
        backbone=backbone.with_patches(False).with_adapter(LowRank()),
        optimizer=Optimizer(name="adam"),
        **FIRST_SESSION,
    )
    method = dataclasses.replace(method, epochs=epochs)
    return method, TaskData(Task.at(0, [0] * classes), ImageSet.of(pixels, labels), none, none, 0)


def _pixels(paths: list[str], size: int) -> np.ndarray:
    pixels = np.empty((len(paths), size, size, 3), np.uint8)
    for row, path in enumerate(paths):
        ((_, image),) = read([path], size)
        if isinstance(image, str):
            raise UserError(f"cannot read {path}: {image}; was the model folder copied whole?")
        pixels[row] = image
    return pixels


def _trained(
    backbone: Pretrained, replay: Examples, pixels: np.ndarray, epochs: int, folder: Folder
) -> Pretrained:
    """Returns the backbone with trained adapters merged in. The same call continues if stopped."""
    method, data = as_task(
        backbone, pixels, np.unique(replay.labels, return_inverse=True)[1], epochs
    )
    state = method.init(key_for(0, Purpose.INIT), pixels.shape[1:])
    task = f"{backbone.digest} {LowRank()} {epochs}".encode() + replay.keys.tobytes()
    task += replay.labels.tobytes()
    place = folder.checkpoint(hashlib.sha256(task).hexdigest())
    checkpoints = Checkpoints(place, backbone=method.backbone)
    if restored := checkpoints.restore(state):
        state = restored[0]
        _log.info("Continuing the fine-tuning from step %d.", state.step)
    else:
        state, _ = loop.begin_task(method, state, data, 0)
    total, saved = loop.count_steps(method, state, data), time.monotonic()
    with tqdm.tqdm(desc="Fine-tuning", total=total, leave=False, disable=None) as progress:
        for chunk in loop.train(method, state, data, 0, int(state.step)):
            state = chunk.state
            progress.update(chunk.steps_done - progress.n)
            if time.monotonic() - saved >= CHECKPOINT_SECONDS:
                checkpoints.save(state, Record())
                saved = time.monotonic()
    variables = merged(state.params["backbone"]["adapter"], backbone.weights.variables)
    return backbone.clone(weights=Weights.of(backbone.weights.architecture, variables))
