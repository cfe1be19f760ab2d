"""ER-ACE, experience replay with an asymmetric cross-entropy (Caccia et al., 2022).

Update: the sum of two cross-entropies, each from its own pass. The replayed images' spans all
classes. The incoming images' spans only the classes in their batch, the highest class met so far
and those above it, so that new images do not push old classes away.

In Task-IL both are also confined to each row's task. The head is the authors': 10 times a cosine.
"""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from ocl_jax import losses
from ocl_jax.data.tasks import Task
from ocl_jax.methods.replay import ReplayMethod
from ocl_jax.methods.state import Batches, Loss, Scalars, State

_SCALE = 10.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class ERACE(ReplayMethod):
    """Experience replay with an asymmetric cross-entropy.

    Attributes:
        cosine_head: Classify by cosine, in place of a linear head.
    """

    cosine_head: bool = True

    def init(self, key: jax.Array, image_shape: Sequence[int]) -> State:
        """Makes the untrained state, with a place for the highest label met so far."""
        return super().init(key, image_shape).keeping(highest=jnp.int32(0))

    def init_head(self, key: jax.Array, features: int) -> dict[str, jax.Array]:
        """Returns the head's parameters, without a bias if `cosine_head` is set."""
        head = super().init_head(key, features)
        return {"kernel": head["kernel"]} if self.cosine_head else head

    def logits(self, state: State, features: jax.Array) -> jax.Array:
        """Returns logits `[N, C]`: with `cosine_head`, scaled cosines to the classes' weights."""
        if not self.cosine_head:
            return super().logits(state, features)
        return losses.proxy_logits(features, state.params["head"]["kernel"].T, scale=_SCALE)

    def loss(self, key: jax.Array, state: State, batches: Batches, task: Task) -> Loss:
        """Returns the incoming batch's masked cross-entropy plus a replayed batch's."""
        batch, classes = batches["labeled"], jnp.arange(self.num_classes)
        present = ((batch.labels == classes[:, None]) & batch.mask).any(1)
        allowed = present | (classes >= state.extras["highest"])
        features, state = self.forward(state, batch.pixels, batch.mask)
        incoming = losses.cross_entropy(
            self.logits(state, features),
            batch.labels,
            mask=batch.mask,
            class_mask=allowed & self.class_mask(batch.labels, task),
        )
        replayed = {"labeled": self.replay(key, state, task)}
        replay_loss, (state, _) = super().loss(key, state, replayed, task)
        return incoming + replay_loss, (state, {"replay_loss": replay_loss})

    def step(
        self,
        key: jax.Array,
        state: State,
        batches: Batches,
        task: Task,
        learning_rate: jax.Array | float,
        axis_name: str | None = None,
    ) -> tuple[State, Scalars]:
        """Notes the incoming batch's highest label, then trains on the batch and stores it."""
        batch = batches["labeled"]
        highest = jnp.maximum(state.extras["highest"], (batch.labels * batch.mask).max())
        if axis_name is not None:
            highest = jax.lax.pmax(highest, axis_name)
        state = state.keeping(highest=highest)
        return super().step(key, state, batches, task, learning_rate, axis_name)
