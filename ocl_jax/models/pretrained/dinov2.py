"""Reads DINOv2 (Oquab et al., 2024) as Hugging Face's transformers stores it."""

from collections.abc import Mapping

import numpy as np

from ocl_jax.models.pretrained.family import Tree
from ocl_jax.models.pretrained.transformer import Transformer, linear_layer, norm_layer, stacked

_LINEAR = {
    "query": "attention.attention.query",
    "key": "attention.attention.key",
    "value": "attention.attention.value",
    "mix": "attention.output.dense",
    "widen": "mlp.fc1",
    "narrow": "mlp.fc2",
}
_PLAIN = {"hidden_act": "gelu", "use_swiglu_ffn": False, "num_channels": 3, "qkv_bias": True}
_PIXELS = {"pixel_mean": [0.485, 0.456, 0.406], "pixel_std": [0.229, 0.224, 0.225]}  # ImageNet's.


class DinoV2(Transformer):
    """Hugging Face's `Dinov2Model`."""

    description = "dinov2 with a GELU MLP, three channels and biased attention"

    def recognises(self, config: Tree) -> bool:
        is_plain = all(config.get(key) in (value, None) for key, value in _PLAIN.items())
        return config.get("model_type") == "dinov2" and is_plain

    def read(self, config: Tree, tensors: Mapping[str, np.ndarray]) -> tuple[Tree, Tree]:
        side, patch = min(224, config["image_size"]), config["patch_size"]
        shape = {"heads": config["num_attention_heads"], "epsilon": config["layer_norm_eps"]}
        params = _convert(tensors, config["num_hidden_layers"])
        return {"image_size": side, "smallest_size": patch, **_PIXELS, **shape}, {"params": params}


def _convert(tensors: Mapping[str, np.ndarray], depth: int) -> Tree:
    def block(prefix: str) -> Tree:
        parts: Tree = {k: linear_layer(tensors, prefix + theirs) for k, theirs in _LINEAR.items()}
        for i in (1, 2):
            parts[f"norm{i}"] = norm_layer(tensors, f"{prefix}norm{i}")
            parts[f"gain{i}"] = tensors[f"{prefix}layer_scale{i}.lambda1"]
        return parts

    return {
        "patches": linear_layer(tensors, "embeddings.patch_embeddings.projection"),
        "class_token": tensors["embeddings.cls_token"][0, 0],
        "positions": tensors["embeddings.position_embeddings"][0],
        "blocks": stacked(block(f"encoder.layer.{i}.") for i in range(depth)),
        "norm": norm_layer(tensors, "layernorm"),
    }
