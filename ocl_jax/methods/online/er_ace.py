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
        """Adds the highest label met so far."""
        return super().init(key, image_shape).keeping(highest=jnp.int32(0))

    def init_head(self, key: jax.Array, features: int) -> dict[str, jax.Array]:
        """A cosine head has no bias."""
        head = super().init_head(key, features)
        return {"kernel": head["kernel"]} if self.cosine_head else head

    def logits(self, state: State, features: jax.Array) -> jax.Array:
        """Scaled cosines to the classes' weights."""
        if not self.cosine_head:
            return super().logits(state, features)
        return losses.proxy_logits(features, state.params["head"]["kernel"].T, scale=_SCALE)

    def loss(self, key: jax.Array, state: State, batches: Batches, task: Task) -> Loss:
        """The incoming term and the replayed one."""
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
        """Notes the batch's highest label, and takes the usual step."""
        batch = batches["labeled"]
        highest = jnp.maximum(state.extras["highest"], (batch.labels * batch.mask).max())
        if axis_name is not None:
            highest = jax.lax.pmax(highest, axis_name)
        state = state.keeping(highest=highest)
        return super().step(key, state, batches, task, learning_rate, axis_name)
