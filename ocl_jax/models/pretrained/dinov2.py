"""Reads DINOv2 (Oquab et al., 2024) as Hugging Face's transformers stores it."""

from collections.abc import Mapping

import numpy as np

from ocl_jax.models.pretrained.family import Tree
from ocl_jax.models.pretrained.settings import OF_TRANSFORMERS, unknown_settings
from ocl_jax.models.pretrained.transformer import Transformer, linear_layer, norm_layer, stacked

_LINEAR = {
    "query": "attention.attention.query",
    "key": "attention.attention.key",
    "value": "attention.attention.value",
    "mix": "attention.output.dense",
    "widen": "mlp.fc1",
    "narrow": "mlp.fc2",
}
_PLAIN = {
    "hidden_act": "gelu",
    "use_swiglu_ffn": False,
    "num_channels": 3,
    "qkv_bias": True,
    "apply_layernorm": True,
}
_ACCEPTED = (
    {"image_size", "patch_size", "num_attention_heads", "num_hidden_layers", "layer_norm_eps"}
    | {"hidden_size", "mlp_ratio", "layerscale_value", "use_mask_token"}
    | {"attention_probs_dropout_prob", "hidden_dropout_prob", "drop_path_rate"}
    | {"out_features", "out_indices", "stage_names", "reshape_hidden_states"}
)
_PIXELS = {"pixel_mean": [0.485, 0.456, 0.406], "pixel_std": [0.229, 0.224, 0.225]}  # ImageNet's.


class DinoV2(Transformer):
    """Hugging Face's `Dinov2Model`, alone or below a classifier."""

    description = "dinov2"
    spare_tensors = r"classifier\.(weight|bias)|(dinov2\.)?embeddings\.mask_token"

    def recognises(self, config: Tree) -> bool:
        return config.get("model_type") == "dinov2"

    def unsupported(self, config: Tree) -> list[str]:
        return unknown_settings(config, _ACCEPTED | OF_TRANSFORMERS, _PLAIN)

    def read(self, config: Tree, tensors: Mapping[str, np.ndarray]) -> tuple[Tree, Tree]:
        side, patch = min(224, config["image_size"]), config["patch_size"]
        shape = {"heads": config["num_attention_heads"], "epsilon": config["layer_norm_eps"]}
        root = "dinov2." if any(name.startswith("dinov2.") for name in tensors) else ""
        params = _convert(tensors, root, config["num_hidden_layers"])
        if len(params["patches"]["kernel"]) != patch:
            raise ValueError(f"its weights are not those of patch_size={patch}")
        return {"image_size": side, "smallest_size": patch, **_PIXELS, **shape}, {"params": params}


def _convert(tensors: Mapping[str, np.ndarray], root: str, depth: int) -> Tree:
    def block(prefix: str) -> Tree:
        parts: Tree = {k: linear_layer(tensors, prefix + theirs) for k, theirs in _LINEAR.items()}
        for i in (1, 2):
            parts[f"norm{i}"] = norm_layer(tensors, f"{prefix}norm{i}")
            parts[f"gain{i}"] = tensors[f"{prefix}layer_scale{i}.lambda1"]
        return parts

    return {
        "patches": linear_layer(tensors, f"{root}embeddings.patch_embeddings.projection"),
        "class_token": tensors[f"{root}embeddings.cls_token"].squeeze((0, 1)),
        "positions": tensors[f"{root}embeddings.position_embeddings"].squeeze(0),
        "blocks": stacked(block(f"{root}encoder.layer.{i}.") for i in range(depth)),
        "norm": norm_layer(tensors, f"{root}layernorm"),
    }
