"""Replay that also holds the features near a slow average of the network's own."""

import jax
import optax

from ocl_jax import losses
from ocl_jax.methods import ER, option
from ocl_jax.presets import online_config
from ocl_jax.training import register


@register("anchored_er")
class AnchoredER(ER):
    anchor_weight: float = option(0.5, low=0)  # --config.method.anchor_weight
    anchor_rate: float = option(0.01, low=0, high=1)

    def init(self, key, image_shape):
        state = super().init(key, image_shape)
        return state.keeping(anchor=state.params)  # Checkpointed with the rest.

    def loss(self, key, state, batches, task):
        loss, (state, scalars) = super().loss(key, state, batches, task)
        batch = self.replay(jax.random.fold_in(key, 1), state, task)
        anchored = self.embed(state.replace(params=state.extras["anchor"]), batch.pixels)
        drift = losses.feature_transfer(self.embed(state, batch.pixels), anchored, mask=batch.mask)
        return loss + self.anchor_weight * drift, (state, {**scalars, "drift": drift})

    def descend(self, state, grads, learning_rate):
        state = super().descend(state, grads, learning_rate)
        anchor = optax.incremental_update(state.params, state.extras["anchor"], self.anchor_rate)
        return state.keeping(anchor=anchor)


def get_config(words=""):
    return online_config("anchored_er", words, tuned_as="er")  # ER's tuned rates.
