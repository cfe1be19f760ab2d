"""OpenACL (Exploiting Open-World Data for Adaptive Continual Learning).

Update: one step on `L_p + lambda * L_c`. `L_p` (Eq. 2) classifies labeled and replayed images by
their cosine to the proxies. `L_c` (Eqs. 4 and 5) asks two views of an image, and all views of a
class, to spread over the proxies alike. Before each task but the first, every new class takes the
free proxy that its images vote for (Eqs. 6 and 7), and k-means renews the other free proxies.

The defaults depart from the text where `docs/openacl.md` says so; the config word `literal` undoes
that.
"""

import dataclasses
from collections.abc import Sequence
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from ocl_jax import augment, losses, metrics
from ocl_jax._arrays import join, split
from ocl_jax._options import MOST_REPEATS, option
from ocl_jax.data.tasks import Batch, Task, TaskData
from ocl_jax.errors import UserError
from ocl_jax.methods.inference import features_of
from ocl_jax.methods.openacl import proxies
from ocl_jax.methods.replay import ReplayMethod
from ocl_jax.methods.state import Batches, Figures, Loss, Scalars, State

_proxy_logits = jax.jit(losses.proxy_logits, static_argnames="scale")  # One program, not twenty.


@dataclasses.dataclass(frozen=True, kw_only=True)
class OpenACL(ReplayMethod):
    """OpenACL, whose head is a pool of proxies for the seen classes and for novel ones.

    Attributes:
        num_proxies: The number of proxies. There must be one for each learned class, unless the
            pool grows.
        proxy_growth: Add this many proxies whenever 80% of them are assigned to classes.
        proxy_init: How the initial proxies are drawn. `uniform` and `normal` ones have length 1;
            `xavier` and `kaiming` ones are uniform, at their usual scales.
        scale: Multiplies the cosines to the proxies (s in Eqs. 2 and 3).
        temperature: The temperature of the contrastive losses (κ in Eqs. 4 and 5).
        contrast_weight: The weight of the contrastive losses (λ).
        sum_labeled_contrast: Sum Eq. 5 over the views, in place of averaging it.
        clean_labeled_view: Do not augment the first view of a labeled image, which Eq. 2
            classifies.
        separate_replay: Replay in a second update, and not together with the incoming batch.
        proxy_length: Scales the initial proxies and the k-means centroids. Only their directions
            are used, so shorter proxies just turn faster.
        crop_area: The smallest share of an image that a view keeps.
        flip: Mirror half of the augmented views.
        color_jitter: A view scales brightness, contrast and saturation by factors within this of 1.
        grayscale: The share of views that lose their colour.
        allocate: Before a task, give each new class the proxy that its images vote for.
        random_collisions: Give a proxy that several classes want to a random one of them, and not
            to the one with most votes.
        kmeans: Renew the free proxies by k-means before each task but the first.
        kmeans_images: The most unlabeled images that k-means clusters.
        kmeans_rounds: The number of rounds of k-means.
    """

    uses_unlabeled: ClassVar[bool] = True
    beyond_protocol: ClassVar[tuple[str, ...]] = (
        "task boundaries",
        "a reading of each task's labeled images before training on them",
    )

    num_proxies: int = option(100, low=1, high=20_000)
    proxy_growth: int = option(0, low=0, high=20_000)
    proxy_init: str = option("uniform", choices=tuple(proxies.INITIALIZERS))
    scale: float = option(10.0, above=0)

    temperature: float = option(0.07, above=0)
    contrast_weight: float = option(0.2, low=0)
    sum_labeled_contrast: bool = False
    clean_labeled_view: bool = True
    separate_replay: bool = False
    proxy_length: float = option(0.4, above=0)

    crop_area: float = option(0.5, above=0, high=1)
    flip: bool = True
    color_jitter: float = option(0.4, low=0, high=1)
    grayscale: float = option(0.2, low=0, high=1)

    allocate: bool = True
    random_collisions: bool = False
    kmeans: bool = True
    kmeans_images: int = option(1000, low=1)
    kmeans_rounds: int = option(20, low=1, high=MOST_REPEATS)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.num_proxies < self.num_classes and not self.proxy_growth:
            raise UserError(
                f"num_proxies must be at least {self.num_classes}, one for each class, not "
                f"{self.num_proxies}; or let the pool grow with proxy_growth"
            )

    def init_head(self, key: jax.Array, features: int) -> jax.Array:
        """Returns every proxy that the run can come to use, `[P, d]`."""
        capacity = proxies.pool_size(self.num_proxies, self.proxy_growth, self.num_classes)
        return self.proxy_length * proxies.INITIALIZERS[self.proxy_init](key, (capacity, features))

    def init(self, key: jax.Array, image_shape: Sequence[int]) -> State:
        """Makes the untrained state, with a mask `[P]` of the proxies that are in use."""
        state = super().init(key, image_shape)
        active = jnp.arange(len(state.params["head"])) < self.num_proxies
        return state.keeping(active=active)

    def logits(self, state: State, features: jax.Array) -> jax.Array:
        """Returns scaled cosines `[N, P]` to the classes' proxies, and then to the free ones."""
        pool, active = state.params["head"], state.extras["active"]
        return _proxy_logits(features, pool, scale=self.scale, proxy_mask=active)

    def loss(self, key: jax.Array, state: State, batches: Batches, task: Task) -> Loss:
        """Returns the loss of Eqs. 2, 4 and 5, from one pass over all views and replayed images."""
        keys = jax.random.split(key, 5)
        labeled, unlabeled = batches["labeled"], batches.get("unlabeled")
        first = labeled.pixels if self.clean_labeled_view else self._view(keys[0], labeled)
        parts = {
            "labeled": (first, labeled.mask),
            "labeled_twin": (self._view(keys[1], labeled), labeled.mask),
        }
        if unlabeled is not None:
            parts["unlabeled"] = self._view(keys[2], unlabeled), unlabeled.mask
            parts["unlabeled_twin"] = self._view(keys[3], unlabeled), unlabeled.mask
        supervised = {"labeled": labeled}
        if not self.separate_replay:
            supervised["replay"] = replay = self.replay(keys[4], state, task)
            parts["replay"] = replay.pixels, replay.mask

        pixels, masks = zip(*parts.values(), strict=True)
        features, state = self.forward(state, jnp.concatenate(pixels), jnp.concatenate(masks))
        lengths = [len(mask) for mask in masks]
        logits = dict(zip(parts, split(self.logits(state, features), lengths), strict=True))

        proxy_loss = self.cross_entropy(
            join([logits[name] for name in supervised]),
            Batch.join(list(supervised.values())),
            task,
        )
        p = {name: jax.nn.softmax(rows) for name, rows in logits.items()}
        contrast = losses.labeled_contrast(
            p["labeled"],
            p["labeled_twin"],
            labeled.labels,
            temperature=self.temperature,
            mask=labeled.mask,
        )
        if self.sum_labeled_contrast:
            contrast *= 2 * labeled.mask.sum()
        if unlabeled is not None:
            contrast += losses.unlabeled_contrast(
                p["unlabeled"],
                p["unlabeled_twin"],
                temperature=self.temperature,
                mask=unlabeled.mask,
            )
        scalars = {"proxy_loss": proxy_loss, "contrast_loss": contrast}
        return proxy_loss + self.contrast_weight * contrast, (state, scalars)

    def update(
        self,
        key: jax.Array,
        state: State,
        batches: Batches,
        task: Task,
        learning_rate: jax.Array | float,
        axis_name: str | None = None,
    ) -> tuple[State, Scalars]:
        """Makes one update and, with `separate_replay`, another on the memory (Algorithm 1)."""
        key, replay_key = jax.random.split(key)
        state, scalars = super().update(key, state, batches, task, learning_rate, axis_name)
        if self.separate_replay:
            grads, state, replayed = self.gradient(
                self._replay_loss, replay_key, state, batches, task, axis_name
            )
            state = self.descend(state, grads, learning_rate)
            scalars["loss"] += replayed["loss"]
        return state, scalars

    def begin_task(self, key: jax.Array, state: State, data: TaskData) -> tuple[State, Figures]:
        """Grows the pool, gives each new class a proxy, and renews the free ones."""
        vote_key, sample_key, kmeans_key = jax.random.split(key, 3)
        pool = state.params["head"]
        arriving = (
            data.task.current if data.recurring is None else data.task.current & ~data.recurring
        )
        spare = (0, len(pool) - self.num_classes)
        seen, new = np.pad(data.task.seen, spare), np.pad(arriving, spare)
        size = proxies.pool_size(self.num_proxies, self.proxy_growth, int(seen.sum()))
        active, known = (np.arange(len(pool)) < size) | seen, seen & ~new
        state = state.keeping(active=jnp.asarray(active))
        figures: Figures = {"proxies": size}
        if not known.any():
            return state, figures

        if self.allocate and new.any():
            free = active & ~known
            # Rows of no class, so that tasks of similar length share a compilation.
            padding = 0, -len(data.labeled) % 1024
            features = np.pad(features_of(self, state, data.labeled), [padding, (0, 0)])
            labels = np.pad(data.labeled.labels, padding, constant_values=-1)
            votes, similarity = proxies.count_votes(features, labels, pool, free)
            winners = proxies.elect(vote_key, votes, similarity, new, free, self.random_collisions)
            pool, known = proxies.move_to_class_rows(pool, winners, free), seen
            votes, winners = np.asarray(votes)[new], np.asarray(winners)[new]
            figures["assignment_precision"] = metrics.assignment_precision(votes, winners)
            figures["proxies_with_votes"] = int(votes.any(0).sum())
        if self.kmeans:
            images = data.pool if len(data.pool) else data.labeled
            rng = np.random.default_rng(np.asarray(jax.random.bits(sample_key, (2,))))
            sample = images.select(rng.permutation(len(images))[: self.kmeans_images])
            features = features_of(self, state, sample)
            pool = proxies.reinitialize(
                kmeans_key, pool, features, known, active, self.kmeans_rounds, self.proxy_length
            )
        state = state.replace(params={**state.params, "head": pool})
        if self.allocate or self.kmeans:
            # Momentum would belong to the proxies that used to be in these rows.
            state = state.replace(opt_state=self.optimizer(self.learning_rate).init(state.params))
        return state, figures

    def _view(self, key: jax.Array, batch: Batch) -> jax.Array:
        return augment.random_view(
            key,
            batch.pixels,
            crop_area=self.crop_area,
            flip=self.flip,
            color_jitter=self.color_jitter,
            grayscale=self.grayscale,
        )

    def _replay_loss(self, key: jax.Array, state: State, batches: Batches, task: Task) -> Loss:
        replay = self.replay(key, state, task)
        features, state = self.forward(state, replay.pixels, replay.mask)
        return self.cross_entropy(self.logits(state, features), replay, task), (state, {})
