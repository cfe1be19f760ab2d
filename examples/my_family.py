"""A pretrained family: the ViT of transformers, such as google/vit-base-patch16-224."""

import jax
import jax.numpy as jnp

from ocl_jax.models import Family
from ocl_jax.presets import online_config
from ocl_jax.training import register


@register("transformers_vit")
class ViT(Family):
    description = "the ViT of transformers"

    def recognises(self, config):
        return config.get("model_type") == "vit"

    def unsupported(self, config):
        return [] if config.get("hidden_act", "gelu") == "gelu" else ["another hidden_act"]

    def read(self, config, tensors):
        architecture = {
            "pixel_mean": [0.5] * 3,  # A preprocessor_config.json overrides these two.
            "pixel_std": [0.5] * 3,
            "image_size": config["image_size"],
            "smallest_size": config["patch_size"],
            "depth": config["num_hidden_layers"],
            "heads": config["num_attention_heads"],
            "epsilon": config["layer_norm_eps"],
        }
        # The classifier and the pooler may stay unread. Any other tensor that does is refused.
        own = {name.removeprefix("vit."): name for name in tensors}
        kept = ("embeddings.", "encoder.", "layernorm.")
        return architecture, {"params": {k: tensors[own[k]] for k in own if k.startswith(kept)}}

    def embed(self, architecture, variables, images, mask, train):
        params, count, side = variables["params"], len(images), architecture["smallest_size"]

        def linear(x, name):
            weight = params[f"{name}.weight"]
            return x @ weight.reshape(len(weight), -1).T + params[f"{name}.bias"]

        def norm(x, name):
            x = jax.nn.standardize(x, epsilon=architecture["epsilon"], algorithm="stable")
            return x * params[f"{name}.weight"] + params[f"{name}.bias"]

        across = images.shape[1] // side
        tiles = images.reshape(count, across, side, across, side, 3).transpose(0, 1, 3, 5, 2, 4)
        x = linear(tiles.reshape(count, across**2, -1), "embeddings.patch_embeddings.projection")
        x = jnp.concatenate([jnp.repeat(params["embeddings.cls_token"], count, 0), x], 1)
        x += params["embeddings.position_embeddings"]
        for layer in (f"encoder.layer.{i}" for i in range(architecture["depth"])):
            y, shape = (
                norm(x, f"{layer}.layernorm_before"),
                (*x.shape[:2], architecture["heads"], -1),
            )
            names = (f"{layer}.attention.attention.{name}" for name in ("query", "key", "value"))
            y = jax.nn.dot_product_attention(*(linear(y, name).reshape(shape) for name in names))
            x += linear(y.reshape(x.shape), f"{layer}.attention.output.dense")
            y = linear(norm(x, f"{layer}.layernorm_after"), f"{layer}.intermediate.dense")
            x += linear(jax.nn.gelu(y, approximate=False), f"{layer}.output.dense")
        return norm(x[:, 0], "layernorm"), {}  # It has no batch statistics.


def get_config(words=""):
    fields = {"model.pretrained": "google/vit-base-patch16-224", "model.frozen": True}
    return online_config("er", words, {"": fields})
