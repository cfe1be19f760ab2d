"""Dark experience replay, DER and DER++ (Buzzega et al., 2020).

Update: the incoming batch's cross-entropy, plus `logit_weight` times the mean squared distance of
replayed images' logits from those they had when they were stored. DER++ adds `label_weight` times
the cross-entropy of a second replayed batch. Each term has its own pass.

Departure: by default nothing is augmented, as in the other plain baselines; `crop_flip` is the
paper's `augmentation`. In Task-IL only the cross-entropies are confined to a task.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from ocl_jax._arrays import masked_mean
from ocl_jax._options import option
from ocl_jax.data.tasks import Batch, Task
from ocl_jax.methods.replay import ReplayMethod
from ocl_jax.methods.state import Batches, Loss, Scalars, State


@dataclasses.dataclass(frozen=True, kw_only=True)
class DER(ReplayMethod):
    """Dark experience replay: DER, or DER++ if `label_weight` is above 0.

    Attributes:
        logit_weight: The weight of the squared error on the stored logits (alpha in the paper).
        label_weight: The weight of the cross-entropy on the stored labels (beta in the paper).
    """

    logit_weight: float = option(0.3, low=0)
    label_weight: float = option(0.0, low=0)

    def init(self, key: jax.Array, image_shape: Sequence[int]) -> State:
        """Makes the untrained state, whose memory stores logits with each image."""
        return self.also_storing(super().init(key, image_shape), logits=jnp.zeros(self.num_classes))

    def loss(self, key: jax.Array, state: State, batches: Batches, task: Task) -> Loss:
        """Returns the cross-entropy plus the replay of logits and, in DER++, of labels."""
        logit_key, label_key = jax.random.split(key)
        incoming = batches["labeled"]
        features, state = self.forward(state, incoming.pixels, incoming.mask)
        logits = self.logits(state, features)
        loss, state = self.cross_entropy(logits, incoming, task), state.keeping(latest=logits)

        replayed, items = self.draw(logit_key, state, task, self.replay_size)
        features, state = self.forward(state, replayed.pixels, replayed.mask)
        errors = jnp.square(self.logits(state, features) - items["logits"]).mean(1)
        drift = masked_mean(errors, replayed.mask)
        if self.label_weight:
            second = {"labeled": self.replay(label_key, state, task)}
            replay_loss, (state, _) = super().loss(key, state, second, task)
            loss += self.label_weight * replay_loss
        return loss + self.logit_weight * drift, (state, {"logit_loss": drift})

    def items(self, state: State, batch: Batch) -> dict[str, Any]:
        """Returns a batch's images and labels to store, with their logits in the last update."""
        return {**super().items(state, batch), "logits": state.extras["latest"]}

    def step(
        self, key: jax.Array, state: State, batches: Batches, task: Task, *args: Any, **kwargs: Any
    ) -> tuple[State, Scalars]:
        """Trains on a batch and stores it. `extras["latest"]` carries its logits meanwhile."""
        room = jnp.zeros((len(batches["labeled"].mask), self.num_classes))
        state = state.keeping(latest=room)
        state, scalars = super().step(key, state, batches, task, *args, **kwargs)
        extras = {name: value for name, value in state.extras.items() if name != "latest"}
        return state.replace(extras=extras), scalars
