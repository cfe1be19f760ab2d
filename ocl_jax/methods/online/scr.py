"""Supervised contrastive replay (Mai et al., 2021).

Update: the supervised contrastive loss (Khosla et al., 2020) of the incoming and the replayed
images and of a random view of each, after a projection of two layers. An image gets the class whose
stored images' mean unit feature is nearest. As in the authors' experiments, each task ends with a
review: one pass over the memory at a tenth of the rate.

Departure: the views keep their hue.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from ocl_jax import augment
from ocl_jax._arrays import MASKED, cosine, join, masked_mean, zero_masked_rows
from ocl_jax._options import MOST_IN_A_BATCH, option
from ocl_jax.data import plans
from ocl_jax.data.tasks import Batch, ImageSet, Task, TaskData
from ocl_jax.errors import UserError
from ocl_jax.methods.base import Method, Phase
from ocl_jax.methods.readout import Readout
from ocl_jax.methods.readouts import ClassMeans
from ocl_jax.methods.replay import ReplayMethod
from ocl_jax.methods.state import Batches, Loss, Scalars, State
from ocl_jax.models import layers

_PROJECTED = 128
_REVIEW_RATE = 0.1


class _Projection(nn.Module):
    @nn.compact
    def __call__(self, features: jax.Array) -> jax.Array:
        hidden = nn.relu(nn.Dense(features.shape[1], kernel_init=layers.kernel_init)(features))
        return nn.Dense(_PROJECTED, kernel_init=layers.kernel_init)(hidden)


@dataclasses.dataclass(frozen=True, kw_only=True)
class SCR(ReplayMethod):
    """Supervised contrastive replay.

    Attributes:
        temperature: The temperature of the contrastive loss.
        crop_area: The smallest share of an image that its view keeps.
        flip: Mirror half of the augmented views.
        review: End each task with a pass over the memory, at a tenth of the learning rate.
    """

    refuses_add_ons: ClassVar[str] = "it trains no classifier"

    learning_rate: float = option(0.1, low=0)
    annealing: float = option(0.0, low=0, high=1)
    replay_size: int = option(100, low=1, high=MOST_IN_A_BATCH)
    class_means: bool = True

    temperature: float = option(0.1, above=0)
    crop_area: float = option(0.2, above=0, high=1)
    flip: bool = True
    review: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.class_means:
            raise UserError("class_means must stay on, since SCR has no other classifier")

    def disclosures(self) -> list[str]:
        """Lists what the method uses beyond the protocol, such as its review of the memory."""
        return super().disclosures() + ["a pass over its memory after each task"] * self.review

    def init_head(self, key: jax.Array, features: int) -> Any:
        """Returns the parameters of the two-layer projection head."""
        return _Projection().init(key, jnp.zeros((1, features)))

    def logits(self, state: State, features: jax.Array) -> jax.Array:
        """Returns scaled cosines `[N, C]` to the class means, which are renewed after each task."""
        return ClassMeans().scores(self, state, features, None)  # type: ignore[arg-type]

    def own_readouts(self) -> Sequence[Readout]:
        """Lists the nearest class mean, which is SCR's only decision rule."""
        return (ClassMeans(),)

    def loss(self, key: jax.Array, state: State, batches: Batches, task: Task) -> Loss:
        """Returns the supervised contrastive loss of incoming and replayed images and their views.

        The images and the views each have a pass, and so norm statistics, of their own.
        """
        replay_key, view_key = jax.random.split(key)
        batch = batches.get("reviewed")
        if batch is None:
            batch = Batch.join([batches["labeled"], self.replay(replay_key, state, task)])
        view = augment.random_view(view_key, batch.pixels, crop_area=self.crop_area, flip=self.flip)
        plain, state = self.forward(state, batch.pixels, batch.mask)
        viewed, state = self.forward(state, view, batch.mask)
        points: Any = _Projection().apply(state.params["head"], join([plain, viewed]))
        labels, mask = join([batch.labels] * 2), join([batch.mask] * 2)
        return supervised_contrast(points, labels, mask, self.temperature), (state, {})

    def review_step(self, *arguments: Any, **named: Any) -> tuple[State, Scalars]:
        """Trains on a batch of stored images, without storing it again."""
        return Method.step(self, *arguments, **named)

    def phases(self, state: State, data: TaskData) -> Sequence[Phase]:
        """Lists the pass over the task's stream, and then any review of the memory."""
        if not self.review:
            return super().phases(state, data)
        offered = len(data.labeled) if data.class_sizes is None else data.class_sizes.sum()
        steps = max(1, min(self.memory_size, self.epochs * int(offered)) // self.replay_size)

        assert state.memory is not None
        # Steps are counted while the memory is empty. Indexing copies what training will reuse.
        slots = np.flatnonzero(state.memory.filled) if state.memory.filled.any() else [0]
        items = (np.asarray(state.memory.items[name])[slots] for name in ("images", "labels"))
        stored = ImageSet.of(*items)
        review = Phase(
            step=self.review_step,
            plan=lambda rng: {"reviewed": plans.shuffled(rng, stored, self.replay_size, steps)},
            epochs=1,
            learning_rates=lambda epochs: np.full(len(epochs), _REVIEW_RATE * self.learning_rate),
        )
        return [*super().phases(state, data), review]


def supervised_contrast(
    points: jax.Array, labels: jax.Array, mask: jax.Array, temperature: float
) -> jax.Array:
    """Each row of `[N, d]` must pick every other row of its class among all the others, by cosine.

    >>> same = jnp.ones((3, 2)), jnp.zeros(3), jnp.ones(3, bool)
    >>> round(float(supervised_contrast(*same, temperature=0.1)), 3)  # log 2
    0.693
    """
    points, others = zero_masked_rows(points, mask), mask & ~jnp.eye(len(mask), dtype=bool)
    positives = others & (labels[:, None] == labels)
    logs = jax.nn.log_softmax(jnp.where(others, cosine(points, points) / temperature, MASKED))
    totals = jnp.where(positives, logs, 0).sum(1)
    return -masked_mean(totals / jnp.maximum(positives.sum(1), 1), mask)
