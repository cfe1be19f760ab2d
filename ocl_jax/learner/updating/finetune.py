"""Fine-tunes the backbone on the replay images, as one task of the library's training loop."""

import dataclasses
import hashlib
import logging
import time

import jax
import numpy as np
import tqdm

from ocl_jax import augment, losses
from ocl_jax._keys import Purpose, key_for
from ocl_jax.data.tasks import ImageSet, Task, TaskData
from ocl_jax.errors import UserError
from ocl_jax.learner.classifier.arrays import unit
from ocl_jax.learner.features import Embedder, read
from ocl_jax.learner.storage.examples import Examples
from ocl_jax.learner.storage.folder import Folder
from ocl_jax.methods.base import Method
from ocl_jax.methods.optimizers import Optimizer
from ocl_jax.methods.state import Batches, Loss, State
from ocl_jax.models.pretrained import Pretrained
from ocl_jax.training import loop
from ocl_jax.training.checkpoints import Checkpoints
from ocl_jax.training.record import Record

CHECKPOINT_SECONDS = 60.0

_BATCH_SIZE = 16
_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ProxyTuning(Method):
    """OpenACL's proxy loss (Eq. 2) on shifted views. A mirror could change a user's class.

    Attributes:
        images_at_once: How many of a batch's images go through the backbone together. The
            gradient is the whole batch's in any case.
    """

    images_at_once: int = _BATCH_SIZE

    def init_head(self, key: jax.Array, features: int) -> np.ndarray:
        """Room for the proxies, which start at the class means."""
        return np.zeros((self.num_classes, features), np.float32)

    def logits(self, state: State, features: jax.Array) -> jax.Array:
        """Scaled cosines to the proxies."""
        return losses.proxy_logits(features, state.params["head"])

    def loss(self, key: jax.Array, state: State, batches: Batches, task: Task) -> Loss:
        """The stored norm statistics stay, since a batch is small."""
        batch = batches["labeled"]
        padding = batch.images.shape[1] // 8
        views = augment.crop_and_flip(key, batch.pixels, padding=padding, flip=False)
        logits = self.logits(state, self._embed_in_parts(state, views))
        return self.cross_entropy(logits, batch, task), (state, {})

    def _embed_in_parts(self, state: State, views: jax.Array) -> jax.Array:
        if self.images_at_once >= len(views):
            return self.embed(state, views)
        one = jax.checkpoint(lambda view: self.embed(state, view[None])[0])
        return jax.lax.map(one, views, batch_size=self.images_at_once)


def finetuned(
    folder: Folder, backbone: Pretrained, memory: Examples, paths: dict[bytes, str], epochs: int
) -> tuple[Pretrained, Examples]:
    """The new backbone, and its features of the remembered images that are still at hand."""
    replay = memory[memory.replay]
    if len(set(replay.labels)) < 2:
        raise UserError("fine-tuning needs labeled images of at least two classes")
    paths = paths | {key: str(folder.image(key)) for key in memory[memory.labeled].key_list()}
    pixels = _pixels([paths[key] for key in replay.key_list()], backbone.image_size)
    embedder = Embedder(_train(backbone, replay, pixels, epochs, folder))
    kept = memory[np.array([key in paths for key in memory.key_list()])]
    if lost := len(memory) - len(kept):
        _log.warning("Forgot %d earlier unlabeled images, whose features no longer fit.", lost)
    fresh = [
        image
        for block in embedder.files(map(paths.__getitem__, kept.key_list()))
        for image in block
    ]
    if bad := next((image for image in fresh if image.error), None):
        raise UserError(f"cannot read {bad.path}: {bad.error}")
    return embedder.backbone, dataclasses.replace(
        kept, features=np.array([i.features for i in fresh])
    )


def as_task(
    backbone: Pretrained, pixels: np.ndarray, labels: np.ndarray, epochs: int
) -> tuple[Method, TaskData]:
    """The method that fine-tunes a backbone, and its one task."""
    classes = int(labels.max()) + 1
    method = ProxyTuning(
        num_classes=classes,
        num_tasks=1,
        class_il=True,
        backbone=backbone.clone(frozen=False),
        optimizer=Optimizer(name="adam"),
        learning_rate=backbone.weights.family.finetuning_rate,
        batch_size=_BATCH_SIZE,
        images_at_once=backbone.images_at_once(_BATCH_SIZE, gradients=True),
        epochs=epochs,
    )
    none = ImageSet.of(pixels[:0])
    return method, TaskData(Task.at(0, [0] * classes), ImageSet.of(pixels, labels), none, none, 0)


def _pixels(paths: list[str], size: int) -> np.ndarray:
    pixels = np.empty((len(paths), size, size, 3), np.uint8)
    for row, path in enumerate(paths):
        ((_, image),) = read([path], size)
        if isinstance(image, str):
            raise UserError(f"cannot read {path}: {image}; was the model folder copied whole?")
        pixels[row] = image
    return pixels


def _train(
    backbone: Pretrained, replay: Examples, pixels: np.ndarray, epochs: int, folder: Folder
) -> Pretrained:
    """Returns the tuned backbone, frozen again. The same call continues from its checkpoint."""
    method, data = as_task(backbone, pixels, replay.labels, epochs)
    classes = method.num_classes
    state = method.init(key_for(0, Purpose.INIT), pixels.shape[1:])
    means = unit(np.eye(classes, dtype=np.float32)[replay.labels].T @ unit(replay.features))
    state = state.replace(params={**state.params, "head": means})

    task = f"{backbone.digest} {epochs}".encode() + replay.keys.tobytes() + replay.labels.tobytes()
    checkpoints = Checkpoints(folder.checkpoint(hashlib.sha256(task).hexdigest()))
    if restored := checkpoints.restore(state):
        state = restored[0]
        _log.info("Continuing the fine-tuning from step %d.", state.step)
    total, saved = loop.count_steps(method, state, data), time.monotonic()
    with tqdm.tqdm(desc="Fine-tuning", total=total, leave=False, disable=None) as progress:
        for chunk in loop.train(method, state, data, 0, int(state.step)):
            state = chunk.state
            progress.update(chunk.steps_done - progress.n)
            if time.monotonic() - saved >= CHECKPOINT_SECONDS:
                checkpoints.save(state, Record())
                saved = time.monotonic()
    variables = {"params": state.params["backbone"], "batch_stats": state.batch_stats}
    return backbone.clone(frozen=False).with_variables(variables)
