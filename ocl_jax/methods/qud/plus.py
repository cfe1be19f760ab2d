"""CIL-QUD+, a method of our own under CIL-QUD's protocol. See `docs/cil_qud_plus.md`.

Update: one pass over new, stored and queried images. A cosine head classifies the new and the
stored ones, with each class's share of the batch discounted. On the stored and the queried ones,
the old classes' logits and the features stay near the previous network's. A queried image also
counts, weakly, as an image of the old classes that the previous network sees in it, and each stored
image is blended with one that its class fetched. `gaussians.py` gives the answers.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import optax

from ocl_jax import augment, losses
from ocl_jax._arrays import MASKED, exact_product, join, masked_mean, split, unit
from ocl_jax._options import option
from ocl_jax.data import plans
from ocl_jax.data.tasks import Batch, ImageSet, Task, TaskData
from ocl_jax.errors import UserError
from ocl_jax.methods.inference import features_of
from ocl_jax.methods.offline.exemplars import ExemplarMethod
from ocl_jax.methods.optimizers import muon
from ocl_jax.methods.qud import gaussians
from ocl_jax.methods.qud.query import QueryMethod
from ocl_jax.methods.readout import Readout
from ocl_jax.methods.state import Batches, Figures, Loss, State, network

_SCALE = 8.0
# How much the distilled, the new and the stored images count when the drift is measured.
_DRIFT_WEIGHTS = (1.0, 0.2, 0.1)
_DRIFT_IMAGES = 5000


@dataclasses.dataclass(frozen=True, kw_only=True)
class CILQUDPlus(QueryMethod):
    """CIL-QUD+; `docs/configs.md` describes each field."""

    beyond_protocol: ClassVar[tuple[str, ...]] = (
        "a mean feature for each class, and a covariance",
    )

    optimizer: Callable[[Any], optax.GradientTransformation] = muon
    learning_rate: float = option(0.04, low=0)
    annealing: float = option(1.0, low=0, high=1)
    drops: tuple[float, ...] = ()
    epochs: int = option(4, low=1)
    batch_size: int = option(64, low=1)
    crop_padding: int = option(2, low=0, high=256)
    pick_model: bool = False

    query: str = option("knn", choices=("knn", "largest_logit", "random", "current"))
    queried_per_class: int = option(500, low=1)
    stored_batch_size: int = option(16, low=1)
    distilled_batch_size: int = option(48, low=1)
    regularizer_weight: float = option(1.0, low=0)
    feature_weight: float = option(0.5, low=0)
    label_weight: float = option(0.15, low=0)
    blend: float = option(0.5, low=0, high=1)
    stored_crop_area: float = option(0.5, above=0, high=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.distilled_batch_size < self.stored_batch_size:
            raise UserError("distilled_batch_size must be at least stored_batch_size, for blending")

    def check(self, tasks: Sequence[TaskData]) -> None:
        """The control that distils on the current task's images needs no pool."""
        (ExemplarMethod if self.query == "current" else QueryMethod).check(self, tasks)

    def disclosures(self) -> list[str]:
        """Adds the second view of each test image."""
        return super().disclosures() + (["a mirrored view of each test image"] if self.flip else [])

    # The model.

    def init(self, key: jax.Array, image_shape: Sequence[int]) -> State:
        """Adds a place for the previous network, and the Gaussians."""
        state = super().init(key, image_shape)
        blank = gaussians.empty(self.num_classes, len(state.params["head"]["kernel"]))
        return state.keeping(teacher=network(state), gaussians=blank)

    def init_head(self, key: jax.Array, features: int) -> dict[str, jax.Array]:
        """A direction for each class."""
        return {"kernel": jax.random.normal(key, (features, self.num_classes)) / features**0.5}

    def logits(self, state: State, features: jax.Array) -> jax.Array:
        """Scaled cosines."""
        weights = unit(state.params["head"]["kernel"].T).T
        return _SCALE * exact_product(gaussians.directions(features), weights)

    @property
    def main_readout(self) -> str:
        """The Gaussians."""
        return gaussians.MovingMeans.name

    def own_readouts(self) -> Sequence[Readout]:
        """The Gaussians, and the head."""
        return gaussians.MovingMeans(), Readout()

    def readouts(self, state: State, pixels: jax.Array, task: Task) -> dict[str, jax.Array]:
        """With `flip`, of the mean of the features of an image and of its mirror image."""
        features = self.embed(state, pixels)
        if self.flip:
            features = (features + self.embed(state, pixels[:, :, ::-1])) / 2
        return {one.name: one.scores(self, state, features, task) for one in self.own_readouts()}

    # One step.

    def loss(self, key: jax.Array, state: State, batches: Batches, task: Task) -> Loss:
        """Cross-entropy, and from the second task on the three terms on old images."""
        if "stored" not in batches:
            return super().loss(key, state, batches, task)
        new_key, old_key = jax.random.split(key)
        new, stored, distilled = (batches[name] for name in ("labeled", "stored", "distilled"))
        old_pixels, old_mask = self._old_views(old_key, stored, distilled)
        teacher, old = state.replace(**state.extras["teacher"]), task.seen & ~task.current
        taught_features = self.embed(teacher, old_pixels)
        taught = self.logits(teacher, taught_features)

        pixels, mask = join([self.view(new_key, new), old_pixels]), join([new.mask, old_mask])
        features, trained = self.forward(state, pixels, mask)
        logits, count = self.logits(state, features), len(new.mask)
        shares = jnp.where(old, len(stored.mask) / old.sum(), count / task.current.sum())
        adjusted = jnp.where(task.seen, logits + jnp.log(shares), MASKED)
        labeled = Batch.join([new, stored])
        of_labeled, of_distilled = split(adjusted, [len(labeled.mask), len(distilled.mask)])
        guesses = jax.nn.softmax(jnp.where(old, taught[len(stored.mask) :], MASKED))
        cosines = gaussians.directions(features[count:]) * gaussians.directions(taught_features)
        terms = {
            "labeled_loss": losses.cross_entropy(of_labeled, labeled.labels, mask=labeled.mask),
            "logit_loss": losses.distillation(
                logits[count:], taught, mask=old_mask, class_mask=old
            ),
            "feature_loss": masked_mean(1 - cosines.sum(1), old_mask),
            "guess_loss": masked_mean(
                optax.softmax_cross_entropy(of_distilled, guesses), distilled.mask
            ),
        }
        weights = 1, self.regularizer_weight, self.feature_weight, self.label_weight
        loss = sum(
            (w * term for w, term in zip(weights, terms.values(), strict=True)), jnp.zeros(())
        )
        return loss, (trained, terms)

    def _old_views(self, key: jax.Array, stored: Batch, distilled: Batch) -> tuple[jax.Array, ...]:
        """The stored images' views, each blended with a distilled one, and then all of those."""
        keys, count = jax.random.split(key, 3), len(stored.mask)
        others = self.view(keys[0], distilled)
        views, area = self.view(keys[1], stored), self.stored_crop_area
        if area < 1:
            views = augment.random_view(
                keys[1], stored.pixels, crop_area=area, flip=self.flip, grayscale=0.1
            )
        shares = self.blend * jax.random.uniform(keys[2], (count,)) * distilled.mask[:count]
        views += shares[:, None, None, None] * (others[:count] - views)
        return join([views, others]), join([stored.mask, distilled.mask])

    # One task.

    def begin_task(self, key: jax.Array, state: State, data: TaskData) -> tuple[State, Figures]:
        """Freezes the network as the teacher."""
        return super().begin_task(key, state.keeping(teacher=network(state)), data)

    def plan(self, state: State, data: TaskData) -> Callable[[np.random.Generator], plans.Plan]:
        """An epoch is one pass over the new images."""
        old, steps = (
            data.task.seen & ~data.task.current,
            math.ceil(len(data.labeled) / self.batch_size),
        )
        stored, distilled = self.exemplars(state, data, old), self._distilled(state, data)

        def plan(rng: np.random.Generator) -> plans.Plan:
            columns = {"labeled": plans.shuffled(rng, data.labeled, self.batch_size, steps)}
            if not len(stored):
                return columns
            own = plans.balanced(rng, stored, self.stored_batch_size, steps)
            rows = rng.integers(len(distilled), size=(steps, self.distilled_batch_size))
            if self.query != "current":  # They lie class by class. The first rows are for blending.
                first, each = rows[:, : self.stored_batch_size], self.queried_per_class
                first[:] = stored.labels[own.indices] * each + first % each
            return columns | {"stored": own, "distilled": plans.Column(distilled, rows)}

        return plan

    def end_task(self, key: jax.Array, state: State, data: TaskData) -> State:
        """Moves the Gaussians and adds the new ones, stores anchors, and queries the pool."""
        anchor_key, query_key = jax.random.split(key)
        state, old = super().end_task(anchor_key, state, data), data.task.seen & ~data.task.current
        fitted, teacher = state.extras["gaussians"], state.replace(**state.extras["teacher"])
        if old.any():
            sets = self._distilled(state, data), data.labeled, self.exemplars(state, data, old)
            samples = (
                images.select(slice(None, None, 1 + len(images) // _DRIFT_IMAGES))
                for images in sets
            )
            pairs = [[features_of(self, s, images) for s in (teacher, state)] for images in samples]
            fitted = gaussians.moved(
                fitted, [(w, x, y) for w, (x, y) in zip(_DRIFT_WEIGHTS, pairs, strict=True)]
            )
        features = features_of(self, state, data.labeled)
        state = state.keeping(
            gaussians=gaussians.with_classes(fitted, features, data.labeled.labels)
        )
        if not self._queries_after(data):
            return state
        return state.keeping(queried=self.run_query(query_key, state, data)[0].rows)

    def contact_sheet(self, state: State, data: TaskData) -> Batch | None:
        """That of a task after which it queried."""
        return super().contact_sheet(state, data) if self._queries_after(data) else None

    def _queries_after(self, data: TaskData) -> bool:
        return self.query != "current" and not data.task.seen.all()

    def _distilled(self, state: State, data: TaskData) -> ImageSet:
        if self.query == "current":
            return data.labeled
        return self.queried_images(state, data, data.task.seen & ~data.task.current)
