"""An adapter of your own: RanPAC's bottleneck beside each block's MLP, after AdaptFormer."""

import jax
import jax.numpy as jnp

from ocl_jax.models import Adapter
from ocl_jax.presets import online_config
from ocl_jax.training import register


@register("bottleneck")
class Bottleneck(Adapter):
    hidden: int = 64  # --config.adapter.hidden

    def init(self, key, depth, width):
        down = jax.random.normal(key, (depth, width, self.hidden)) * width**-0.5
        return {"down": down, "up": jnp.zeros((depth, self.hidden, width))}  # At first it adds 0.

    def change(self, params, block, part, inputs, outputs):
        if part != "mlp":
            return outputs
        return outputs + 0.1 * jax.nn.relu(inputs @ params["down"][block]) @ params["up"][block]


def get_config(words=""):
    fields = {
        "adapter.name": "bottleneck",
        "optimizer.name": "adam",
        "method.learning_rate": 1e-3,
    }
    return online_config("ranpac", f"frozen,dinov2_small,{words}", {"": fields})
