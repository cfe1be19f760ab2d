"""A readout that gives an image the class of its nearest stored image."""

import jax.numpy as jnp

from ocl_jax.methods import Readout, option, stored_features
from ocl_jax.presets import online_config
from ocl_jax.training import register


@register("nearest")
class Nearest(Readout):
    title = "Nearest stored image"
    per_class: int = option(10, low=1)  # --config.readout.per_class

    def init(self, method, state, width):
        return state.keeping(nearest=jnp.zeros((method.num_classes, self.per_class, width)))

    def fit(self, method, state, data):
        features, labels = stored_features(method, state, data)
        kept = state.extras["nearest"]
        for label in set(labels):
            own = unit(features[labels == label])
            kept = kept.at[label].set(jnp.resize(own, kept.shape[1:]))  # Too few are repeated.
        return state.keeping(nearest=kept)

    def scores(self, method, state, features, task):
        return 10 * jnp.einsum("nd,ckd->nck", unit(features), state.extras["nearest"]).max(2)


def unit(features):
    return features / jnp.sqrt(jnp.square(features).sum(1, keepdims=True) + 1e-12)


def get_config(words=""):
    variants = {"": {"readout.name": "nearest"}, "main": {"main_readout": "nearest"}}
    return online_config("er", words, variants, tuned_as="er")
