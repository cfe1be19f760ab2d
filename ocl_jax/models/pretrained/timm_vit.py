"""Reads timm's plain vision transformers, such as ViT-B/16."""

import re
from collections.abc import Mapping

import numpy as np

from ocl_jax.models.pretrained.family import Tree
from ocl_jax.models.pretrained.transformer import Transformer, linear_layer, norm_layer, stacked

# Timm's config has the network's name, and not its number of heads.
_HEADS = {"tiny": 3, "small": 6, "base": 12, "large": 16}
_NAME = re.compile(rf"vit_({'|'.join(_HEADS)})_patch(8|16|32)_(224|384)")
_LINEAR = {"mix": "attn.proj", "widen": "mlp.fc1", "narrow": "mlp.fc2"}


class TimmViT(Transformer):
    """Those that are read from their class token, from tiny to large."""

    description = "timm's vit_base_patch16_224 and its other sizes"

    def recognises(self, config: Tree) -> bool:
        is_plain = config.get("global_pool", "token") == "token" and not config.get("model_args")
        return is_plain and bool(_NAME.fullmatch(str(config.get("architecture"))))

    def read(self, config: Tree, tensors: Mapping[str, np.ndarray]) -> tuple[Tree, Tree]:
        trained, size = config["pretrained_cfg"], config["architecture"].split("_")[1]
        depth = sum(name.endswith(".attn.qkv.weight") for name in tensors)
        params = {
            "patches": linear_layer(tensors, "patch_embed.proj"),
            "class_token": tensors["cls_token"][0, 0],
            "positions": tensors["pos_embed"][0],
            "blocks": stacked(_block(tensors, f"blocks.{i}.") for i in range(depth)),
            "norm": norm_layer(tensors, "norm"),
        }
        patch = len(params["patches"]["kernel"])
        pixels = {"pixel_mean": trained["mean"], "pixel_std": trained["std"]}
        sizes = {"image_size": trained["input_size"][-1], "smallest_size": patch}
        return pixels | sizes | {"heads": _HEADS[size], "epsilon": 1e-6}, {"params": params}


def _block(tensors: Mapping[str, np.ndarray], prefix: str) -> Tree:
    parts = {ours: linear_layer(tensors, prefix + theirs) for ours, theirs in _LINEAR.items()}
    joined = linear_layer(tensors, f"{prefix}attn.qkv")
    for third, name in enumerate(("query", "key", "value")):
        parts[name] = {kind: np.split(x, 3, -1)[third] for kind, x in joined.items()}
    return parts | {name: norm_layer(tensors, prefix + name) for name in ("norm1", "norm2")}
