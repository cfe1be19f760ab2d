"""DVC, dual view consistency (Gu et al., 2022).

Update: one descent on D(incoming) + D(replayed). D is the cross-entropy of an image and a view of
it, plus an agreement term: a small network Q predicts a distribution from both sets of logits, the
two softmaxes are drawn to it by an L1 distance, and all three batch means are spread by their
entropy. Of `candidates` stored images, those are replayed whose head gradient would grow most
after a step on the incoming batch.

Departures: the agreement term also acts on the unlabeled batch, as OpenACL extends it. Each image
draws its own view, without hue. Scoring and unlabeled passes leave the running statistics alone.
"""

import dataclasses
import functools
from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp

from ocl_jax import augment
from ocl_jax._arrays import MASKED, join, masked_mean, split, stack
from ocl_jax._options import MOST_IN_A_BATCH, option
from ocl_jax.data.tasks import Batch, Task
from ocl_jax.errors import UserError
from ocl_jax.methods.online.parts import entropy_of_mean
from ocl_jax.methods.replay import ReplayMethod
from ocl_jax.methods.state import Batches, Loss, Scalars, State
from ocl_jax.models.layers import kernel_init


class _Q(nn.Module):
    @nn.compact
    def __call__(self, both: jax.Array) -> jax.Array:
        hidden = nn.relu(nn.Dense(128, kernel_init=kernel_init)(both))
        return nn.Dense(both.shape[1] // 2, kernel_init=kernel_init)(hidden)


@dataclasses.dataclass(frozen=True, kw_only=True)
class DVC(ReplayMethod):
    """Replay with dual view consistency.

    Attributes:
        distance_weight: The weight of the L1 distance in the agreement between two views (λ in the
            paper).
        unlabeled_weight: The weight of the loss on the unlabeled batch.
        candidates: The number of stored images from which those to replay are chosen.
        crop_area: The smallest share of an image that a view keeps.
        flip: Mirror half of the augmented views.
    """

    uses_unlabeled: ClassVar[bool] = True

    distance_weight: float = option(4.0, low=0)
    unlabeled_weight: float = option(1.0, low=0)
    candidates: int = option(50, low=1, high=MOST_IN_A_BATCH)
    crop_area: float = option(0.2, above=0, high=1)
    flip: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.candidates < self.replay_size:
            raise UserError(f"candidates must be at least replay_size, {self.replay_size}")

    def init_head(self, key: jax.Array, features: int) -> Any:
        """Returns the parameters of the linear head and of the agreement network Q."""
        key, q_key = jax.random.split(key)
        q = _Q().init(q_key, jnp.zeros((1, 2 * self.num_classes)))
        return {**super().init_head(key, features), "q": q}

    def loss(self, key: jax.Array, state: State, batches: Batches, task: Task) -> Loss:
        """Returns the two-view loss of the incoming batch, plus the unlabeled batch's agreement."""
        key, unlabeled_key = jax.random.split(key)
        view = self._view(key, batches["labeled"])
        loss, (state, scalars) = self._dual_loss(view, key, state, batches, task)
        if (unlabeled := batches.get("unlabeled")) is not None:
            _, logits, _ = self._passes(state, unlabeled, self._view(unlabeled_key, unlabeled))
            loss += self.unlabeled_weight * self._agreement(state, logits, unlabeled.mask)
        return loss, (state, scalars)

    def update(
        self,
        key: jax.Array,
        state: State,
        batches: Batches,
        task: Task,
        learning_rate: jax.Array | float,
        axis_name: str | None = None,
    ) -> tuple[State, Scalars]:
        """Looks a step ahead to choose what to replay, and then descends on both gradients."""
        key, draw_key, view_key = jax.random.split(key, 3)
        grads, state, scalars = self.gradient(self.loss, key, state, batches, task, axis_name)
        drawn, _ = self.draw(draw_key, state, task, self.candidates)
        view = self._view(view_key, drawn)
        growth = self.interference(state, grads, learning_rate, drawn, view, task)
        rows = jax.lax.top_k(jnp.where(drawn.mask, growth, -jnp.inf), self.replay_size)[1]
        replayed, view = jax.tree.map(lambda x: x[rows], (drawn, view))
        loss = functools.partial(self._dual_loss, view)
        more, state, second = self.gradient(
            loss, key, state, {"labeled": replayed}, task, axis_name
        )
        scalars["loss"] += second["loss"]
        return self.descend(state, jax.tree.map(jnp.add, grads, more), learning_rate), scalars

    def interference(
        self, state: State, grads: Any, rate: Any, batch: Batch, view: jax.Array, task: Task
    ) -> jax.Array:
        """Returns `[N]`: how much a step would add to the L1 norm of each image's head gradient."""

        def norms(size: jax.Array) -> jax.Array:
            params = jax.tree.map(lambda x, g: x - size * g, state.params, grads)
            features, (logits, _), _ = self._passes(state.replace(params=params), batch, view)
            p = jax.nn.softmax(jnp.where(self.class_mask(batch.labels, task), logits, MASKED))
            errors = p - jax.nn.one_hot(batch.labels, self.num_classes)
            return jnp.abs(errors).sum(1) * jnp.abs(features).sum(1)

        before, after = jax.lax.map(norms, jnp.array([0, rate]))
        return after - before

    def _view(self, key: jax.Array, batch: Batch) -> jax.Array:
        return augment.random_view(key, batch.pixels, crop_area=self.crop_area, flip=self.flip)

    def _passes(
        self, state: State, batch: Batch, view: jax.Array
    ) -> tuple[jax.Array, list[jax.Array], State]:
        """Returns a batch's features, the logits of its images and views, and the new state."""
        pixels = jnp.concatenate([batch.pixels, view])
        features, state = self.forward(state, pixels, jnp.tile(batch.mask, 2))
        return features[: len(view)], split(self.logits(state, features), [len(view)] * 2), state

    def _dual_loss(
        self, view: jax.Array, key: jax.Array, state: State, batches: Batches, task: Task
    ) -> Loss:
        batch = batches["labeled"]
        _, logits, state = self._passes(state, batch, view)
        term = self._agreement(state, logits, batch.mask)
        loss = sum((self.cross_entropy(z, batch, task) / 2 for z in logits), term)
        return loss, (state, {"agreement": term})

    def _agreement(self, state: State, logits: list[jax.Array], mask: jax.Array) -> jax.Array:
        q: Any = _Q().apply(state.params["head"]["q"], join(logits, 1))
        return agreement(jax.nn.softmax(stack([*logits, q])), mask, self.distance_weight)


def agreement(distributions: jax.Array, mask: jax.Array, weight: float) -> jax.Array:
    """Returns DVC's agreement loss from `[3, N, C]`: two views' distributions and Q's."""
    distance = jnp.abs(distributions[:2] - distributions[2]).mean((0, 2))
    spread = jax.vmap(entropy_of_mean, (0, None))(distributions, mask).mean()
    return weight * masked_mean(distance, mask) - spread
