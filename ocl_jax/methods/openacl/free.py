"""OpenACL-Free, a method of our own that stores no image. See `docs/openacl_free.md`.

Update: the terms of `background.py` on a crop of each labeled and unlabeled image, and those of
OpenACL+ on small views of both. The learning rate falls over the whole run, so that the features
settle. Moving means of all layers give the answers.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar

import jax

from ocl_jax import augment, losses
from ocl_jax._options import MOST_IN_A_BATCH, MOST_REPEATS, option
from ocl_jax.data.tasks import Batch, Task, TaskData
from ocl_jax.errors import UserError
from ocl_jax.methods.background import BackgroundMethod
from ocl_jax.methods.moving_means import MovingMeans, drift_samples, thinned
from ocl_jax.methods.openacl import single_look, small_views
from ocl_jax.methods.optimizers import Optimizer
from ocl_jax.methods.readout import Readout
from ocl_jax.methods.state import Batches, Loss, Scalars, State

_SETTLING_STEPS = 50


@dataclasses.dataclass(frozen=True, kw_only=True)
class OpenACLFree(BackgroundMethod):
    """OpenACL-Free, whose memory is the unlabeled stream.

    Without unlabeled images it distils on a second crop of the labeled ones.

    Attributes:
        settling: After n steps, the learning rate is divided by 1 + n / 50 to this power.
        crop_area: The smallest share of an image that its full-size view keeps.
        views: The number of small views of each image.
        view_shrink: Divides the sides of the small views. Use 1 for tiny images.
        view_crop_area: The smallest share of an image that a small view keeps.
        view_label_weight: The weight of the cross-entropy on the labeled images' small views.
        contrast_weight: The weight of the contrastive loss on all small views.
        temperature: The temperature of the contrastive loss.
        second_look: Measure the means on a task's images at its end. Otherwise their sums are
            gathered as the batches pass, and the previous task's network gives the answers.
    """

    uses_unlabeled: ClassVar[bool] = True
    beyond_protocol: ClassVar[tuple[str, ...]] = (
        "the previous task's network",
        "a projection head, in training only",
        "a mean feature for each class, and a covariance",
    )

    optimizer = Optimizer(name="muon")
    learning_rate: float = option(0.04, low=0)
    annealing: float = option(0.0, low=0, high=1)
    batch_size: int = option(25, low=1, high=MOST_IN_A_BATCH)
    updates_per_batch: int = option(2, low=1, high=MOST_REPEATS)
    averaging: float = option(0.05, low=0, high=1)
    feature_weight: float = option(3.0, low=0)
    all_layers: bool = True
    shrinkage: float = option(0.03, low=0)
    drift_ridge: float = option(1e-5, above=0)

    settling: float = option(0.5, low=0)
    crop_area: float = option(0.6, above=0, high=1)
    views: int = option(4, low=2, high=256)
    view_shrink: int = option(2, low=1)
    view_crop_area: float = option(0.2, above=0, high=1)
    view_label_weight: float = option(1.0, low=0)
    contrast_weight: float = option(2.0, low=0)
    temperature: float = option(0.15, above=0)
    second_look: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.second_look and self.num_tasks < 2:
            raise UserError(
                "second_look=false answers with the previous task's network, so it needs two tasks"
            )

    @property
    def _views(self) -> small_views.SmallViews:
        return small_views.SmallViews(self.view_shrink, self.view_crop_area, self.flip)

    def disclosures(self) -> list[str]:
        """Lists what the method uses beyond the protocol, with any second look at the images."""
        return [*super().disclosures(), *MovingMeans.beyond_protocol[: self.second_look]]

    def check(self, tasks: Sequence[TaskData]) -> None:
        """Refuses views without pixels, and a background without unlabeled images."""
        super().check(tasks)
        self._views.check(tasks[0])
        if self.background_weight and not all(len(data.pool) for data in tasks):
            raise UserError(
                "there are no unlabeled images to learn as the background; "
                "use the config word supervised, which has background_weight=0"
            )

    def init(self, key: jax.Array, image_shape: Sequence[int]) -> State:
        """Makes the untrained state; without `second_look`, with room for the sums."""
        state = super().init(key, image_shape)
        return state if self.second_look else single_look.init(state)

    def init_head(self, key: jax.Array, features: int) -> dict[str, jax.Array]:
        """Returns a direction for each class and for the background, and the projection head."""
        return small_views.init_head(key, "kernel", (features, self.num_classes + 1))

    def own_readouts(self) -> Sequence[Readout]:
        """Lists the moving means, and with `second_look` the head."""
        return super().own_readouts() if self.second_look else [self.moving_means]

    def _test_features(self, state: State, pixels: jax.Array, features: jax.Array) -> jax.Array:
        if not self.second_look:
            state = single_look.measuring(state)
            features = self.embed(state, pixels)
        return super()._test_features(state, pixels, features)

    def weights(self) -> dict[str, float]:
        """Returns the weight of each term of the loss."""
        views = {"view_label_loss": self.view_label_weight, "contrast_loss": self.contrast_weight}
        return super().weights() | views

    def loss(self, key: jax.Array, state: State, batches: Batches, task: Task) -> Loss:
        """Returns the loss, from one pass at full size and one over the small views."""
        crop_key, view_key = jax.random.split(key)
        labeled = batches["labeled"]
        batch, new = Batch.join([labeled, batches.get("unlabeled", labeled)]), len(labeled.mask)
        pixels = augment.random_view(
            crop_key,
            batch.pixels,
            crop_area=self.crop_area,
            flip=self.flip,
            color_jitter=0.0,
            grayscale=0.0,
        )
        features, trained = self.forward(state, pixels, batch.mask)
        taught = self.last_layer(state.replace(**state.extras["teacher"]), pixels[new:])
        terms = self.terms(state, features, taught, batch, (new, 0, new), task)
        for name in ("logit_loss", "feature_loss"):  # The first task's teacher knows nothing.
            terms[name] *= task.index > 0
        if self.view_label_weight or self.contrast_weight:
            batch, priors = batch if "unlabeled" in batches else labeled, self.priors(new, 0, task)
            views = self._views.features(view_key, self, state, batch, self.views)
            terms["contrast_loss"] = small_views.contrast(
                state, views, batch.mask, self.temperature
            )
            tiled = Batch.join([labeled] * self.views)
            logits = self.outputs(state, views[:, :new].reshape(len(tiled.mask), -1)) + priors
            terms["view_label_loss"] = losses.cross_entropy(logits, tiled.labels, mask=tiled.mask)
        return self.total(terms), (trained, terms)

    def descend(self, state: State, grads: Any, learning_rate: jax.Array | float) -> State:
        """Returns the state after one update, at a rate that falls with the steps of the run."""
        share = (1 + state.step / _SETTLING_STEPS) ** -self.settling
        return super().descend(state, grads, share * learning_rate)

    def step(
        self,
        key: jax.Array,
        state: State,
        batches: Batches,
        task: Task,
        learning_rate: jax.Array | float,
        axis_name: str | None = None,
    ) -> tuple[State, Scalars]:
        """Trains on one incoming batch and, without `second_look`, adds it to the sums."""
        if not self.second_look:
            state = single_look.gathered(self, state, batches, axis_name)
        return super().step(key, state, batches, task, learning_rate, axis_name)

    def end_task(self, key: jax.Array, state: State, data: TaskData) -> State:
        """Moves the old classes' means with the features' drift, and adds the new classes'."""
        if not self.second_look:
            return single_look.finished(self.moving_means, state)
        samples = drift_samples([data.labeled, thinned(data.stream)])
        return self.moving_means.updated(
            self, state, state.extras["teacher"], samples, data.labeled
        )
