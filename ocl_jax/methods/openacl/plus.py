"""OpenACL+, a method of our own under OpenACL's protocol. See `docs/openacl_plus.md`.

Update: one step on three terms. Incoming and replayed images are classified by their cosine to the
proxies, within their task and among all seen classes. Small views of them are classified too. Small
views of the unlabeled images must each find the other views of their image. After a task, a linear
discriminant is fitted to the memory, and gives the answers. With few labels it can read all layers
(`all_layers.py`), and use moving means in that place.
"""

import dataclasses
from collections.abc import Sequence
from typing import ClassVar

import jax
import jax.numpy as jnp

from ocl_jax import augment, losses
from ocl_jax._options import option
from ocl_jax.data.tasks import Batch, Task, TaskData
from ocl_jax.errors import UserError
from ocl_jax.methods import all_layers
from ocl_jax.methods.base import Method
from ocl_jax.methods.inference import feature_width
from ocl_jax.methods.moving_means import MovingMeans
from ocl_jax.methods.openacl import small_views
from ocl_jax.methods.optimizers import Optimizer
from ocl_jax.methods.readout import Readout
from ocl_jax.methods.readouts import Discriminant
from ocl_jax.methods.replay import ReplayMethod
from ocl_jax.methods.state import Batches, Loss, State, network


class _DiscriminantOrProxies(Discriminant):
    """The proxies answer for the discriminant until it has been fitted to the task."""

    def scores(self, method: Method, state: State, features: jax.Array, task: Task) -> jax.Array:
        assert state.discriminant is not None
        is_fitted = (state.discriminant[:-1].any(0) & task.current).any()
        scores = super().scores(method, state, features, task)
        return jnp.where(is_fitted, scores, method.logits(state, features))


class _MovingMeansOrProxies(MovingMeans):
    """The proxies answer for the moving means until those have been fitted to the task."""

    def scores(self, method: Method, state: State, features: jax.Array, task: Task) -> jax.Array:
        is_fitted = (state.extras["gaussians"]["means"].any(1) & task.current).any()
        scores = super().scores(method, state, features, task)
        return jnp.where(is_fitted, scores, method.logits(state, features))


@dataclasses.dataclass(frozen=True, kw_only=True)
class OpenACLPlus(ReplayMethod):
    """OpenACL+: proxies, many small views, Muon, a moving average and a linear discriminant.

    Attributes:
        discriminant: Predict with a linear discriminant that is fitted to the stored images after
            each task, and not with the proxies.
        scale: Multiplies the cosines to the proxies.
        seen_weight: The weight of the cross-entropy among all classes seen so far.
        crop_area: The smallest share of a labeled image that its full-size view keeps.
        flip: Mirror half of the augmented views.
        labeled_views: The number of small views of each labeled image.
        unlabeled_views: The number of small views of each unlabeled image.
        view_shrink: Divides the sides of the small views. Use 1 for tiny images, or for a backbone
            that takes only one size.
        view_crop_area: The smallest share of an image that a small view keeps.
        view_label_weight: The weight of the cross-entropy on the labeled images' small views.
        contrast_weight: The weight of the contrastive loss on the unlabeled images' small views.
        labeled_contrast_weight: The weight of the same loss on the labeled images' small views.
        temperature: The temperature of the contrastive loss.
        all_layers: Give the readouts the features of the backbone's earlier layers too. With
            `flip` they are averaged over an image and its mirror image.
        moving_means: Predict with class means that are measured on all of a task's labeled images
            at its end, and that follow the features' drift in later tasks. Use it when the memory
            holds only part of the labeled images.
        soft_label_weight: How much an unlabeled image counts in the moving means of its task's
            classes, where a labeled one counts 1. Keep it at 0 unless each task's unlabeled images
            show that task's classes.
    """

    uses_unlabeled: ClassVar[bool] = True
    beyond_protocol: ClassVar[tuple[str, ...]] = ("a projection head, in training only",)

    optimizer = Optimizer(name="muon")
    learning_rate: float = option(0.01, low=0)
    annealing: float = option(0.0, low=0, high=1)
    averaging: float = option(0.02, low=0, high=1)
    discriminant: bool = True

    scale: float = option(8.0, above=0)
    seen_weight: float = option(1.0, low=0)
    crop_area: float = option(0.7, above=0, high=1)
    flip: bool = True

    labeled_views: int = option(4, low=2, high=256)
    unlabeled_views: int = option(8, low=2, high=256)
    view_shrink: int = option(2, low=1)
    view_crop_area: float = option(0.2, above=0, high=1)
    view_label_weight: float = option(0.5, low=0)
    contrast_weight: float = option(1.0, low=0)
    labeled_contrast_weight: float = option(0.0, low=0)
    temperature: float = option(0.15, above=0)

    all_layers: bool = False
    moving_means: bool = False
    soft_label_weight: float = option(0.0, low=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.soft_label_weight and not self.moving_means:
            raise UserError("soft_label_weight needs moving_means=true, whose means it refines")

    def disclosures(self) -> list[str]:
        """Lists what the method uses beyond the protocol, with its readouts for few labels."""
        mirrored = ["a mirrored view of each test image"] if self.all_layers and self.flip else []
        means = MovingMeans.beyond_protocol if self.moving_means else ()
        return [*super().disclosures(), *mirrored, *means]

    def check(self, tasks: Sequence[TaskData]) -> None:
        """Refuses views that would have no pixels."""
        super().check(tasks)
        self._views.check(tasks[0])

    def init(self, key: jax.Array, image_shape: Sequence[int]) -> State:
        """Makes the untrained state; with `moving_means`, with Gaussians and an older network."""
        state = super().init(key, image_shape)
        if not self.moving_means:
            return state
        width = self._embedded_width(state, image_shape, len(state.params["head"]["proxies"]))
        return MovingMeans().init(self, state, width)

    def _embedded_width(self, state: State, image_shape: Sequence[int], own: int) -> int:
        return feature_width(self, state, image_shape) if self.all_layers else own

    def embed(self, state: State, pixels: jax.Array) -> jax.Array:
        """Returns the backbone's features `[N, d]`, with `all_layers` joined by earlier layers'."""
        if self.all_layers:
            return all_layers.features(self.backbone, network(state), pixels, self.flip)
        return super().embed(state, pixels)

    def init_head(self, key: jax.Array, features: int) -> dict[str, jax.Array]:
        """Returns a proxy for each class, and the two layers of the projection head."""
        return small_views.init_head(key, "proxies", (features, self.num_classes))

    def logits(self, state: State, features: jax.Array) -> jax.Array:
        """Returns the scaled cosines `[N, C]` of features to the classes' proxies."""
        proxies = state.params["head"]["proxies"]
        return losses.proxy_logits(features[:, : len(proxies)], proxies.T, scale=self.scale)

    def class_mask(self, labels: jax.Array, task: Task) -> jax.Array:
        """Returns a mask `[N, C]` of the classes in each image's softmax, without future ones."""
        return super().class_mask(labels, task) & task.seen

    def loss(self, key: jax.Array, state: State, batches: Batches, task: Task) -> Loss:
        """Returns the loss, from one pass at full size and one over each kind of small view."""
        replay_key, crop_key, labeled_key, unlabeled_key = jax.random.split(key, 4)
        labeled = Batch.join([batches["labeled"], self.replay(replay_key, state, task)])
        pixels = augment.random_view(
            crop_key,
            labeled.pixels,
            crop_area=self.crop_area,
            flip=self.flip,
            color_jitter=0.0,
            grayscale=0.0,
        )
        features, state = self.forward(state, pixels, labeled.mask)
        logits = self.logits(state, features)
        among_seen = losses.cross_entropy(
            logits, labeled.labels, mask=labeled.mask, class_mask=task.seen
        )
        loss = self.cross_entropy(logits, labeled, task) + self.seen_weight * among_seen
        scalars = {"proxy_loss": loss}

        if self.view_label_weight or self.labeled_contrast_weight:
            views = self._views.features(labeled_key, self, state, labeled, self.labeled_views)
            scalars["view_label_loss"] = jax.vmap(
                lambda view: self.cross_entropy(self.logits(state, view), labeled, task)
            )(views).mean()
            loss += self.view_label_weight * scalars["view_label_loss"]
            if self.labeled_contrast_weight:
                loss += self.labeled_contrast_weight * self._contrast(state, views, labeled.mask)
        if (unlabeled := batches.get("unlabeled")) is not None:
            views = self._views.features(
                unlabeled_key, self, state, unlabeled, self.unlabeled_views
            )
            scalars["contrast_loss"] = self._contrast(state, views, unlabeled.mask)
            loss += self.contrast_weight * scalars["contrast_loss"]
        return loss, (state, scalars)

    def end_task(self, key: jax.Array, state: State, data: TaskData) -> State:
        """Updates any moving means."""
        if self.moving_means:
            return MovingMeans(soft_label_weight=self.soft_label_weight).fit(self, state, data)
        return state

    @property
    def main_readout(self) -> str:
        """The moving means, or else the discriminant, or else the proxies."""
        if self.moving_means:
            return MovingMeans.name
        return "discriminant" if self.discriminant else "primary"

    def own_readouts(self) -> Sequence[Readout]:
        """Lists the proxies, and the discriminant and the moving means if they are switched on."""
        optional = _DiscriminantOrProxies(), _MovingMeansOrProxies()
        return Readout(), *(readout for readout in optional if getattr(self, readout.name))

    @property
    def _views(self) -> small_views.SmallViews:
        return small_views.SmallViews(self.view_shrink, self.view_crop_area, self.flip)

    def _contrast(self, state: State, views: jax.Array, mask: jax.Array) -> jax.Array:
        return small_views.contrast(state, views, mask, self.temperature)
