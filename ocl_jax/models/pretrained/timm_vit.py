"""Reads timm's plain vision transformers, such as ViT-B/16."""

import re
from collections.abc import Mapping

import numpy as np

from ocl_jax.models.pretrained import timm_config
from ocl_jax.models.pretrained.family import Tree
from ocl_jax.models.pretrained.transformer import Transformer, linear_layer, norm_layer, stacked

# Timm's config has the network's name, and not its number of heads.
_HEADS = {"tiny": 3, "small": 6, "base": 12, "large": 16}
_NAME = re.compile(rf"vit_({'|'.join(_HEADS)})_patch(8|16|32)_(224|384)")
_LINEAR = {"mix": "attn.proj", "widen": "mlp.fc1", "narrow": "mlp.fc2"}
_ARGUMENTS = (
    {"num_heads", "depth", "embed_dim", "mlp_ratio", "patch_size"}
    | {"dynamic_img_size", "dynamic_img_pad", "strict_img_size", "weight_init", "fix_init"}
    | {"pos_drop_rate", "patch_drop_rate", "proj_drop_rate", "attn_drop_rate"}
)
_PLAIN = (
    {"global_pool": "token", "act_layer": "gelu", "pos_embed": "learn", "reg_tokens": 0}
    | dict.fromkeys(("qkv_bias", "proj_bias", "class_token", "final_norm"), True)
    | dict.fromkeys(("qk_norm", "pre_norm", "fc_norm", "scale_attn_norm", "scale_mlp_norm"), False)
    | dict.fromkeys(("no_embed_class", "pool_include_prefix", "use_naflex"), False)
)


class TimmViT(Transformer):
    """Those that are read from their class token, from tiny to large."""

    description = "timm's vit_base_patch16_224 and its other sizes"
    spare_tensors = r"head\.(weight|bias)"

    def recognises(self, config: Tree) -> bool:
        return bool(_NAME.fullmatch(str(config.get("architecture"))))

    def unsupported(self, config: Tree) -> list[str]:
        size = (config.get("model_args") or {}).get("img_size")
        square = {"img_size": size[:1] * 2 if isinstance(size, list) else size}
        return timm_config.unsupported(config, _ARGUMENTS, _PLAIN | square)

    def read(self, config: Tree, tensors: Mapping[str, np.ndarray]) -> tuple[Tree, Tree]:
        arguments, size = config.get("model_args") or {}, config["architecture"].split("_")[1]
        depth = arguments.get("depth") or sum(name.endswith(".attn.qkv.weight") for name in tensors)
        params: Tree = {
            "patches": linear_layer(tensors, "patch_embed.proj"),
            "class_token": tensors["cls_token"].squeeze((0, 1)),
            "positions": tensors["pos_embed"].squeeze(0),
            "blocks": stacked(_block(tensors, f"blocks.{i}.") for i in range(depth)),
            "norm": norm_layer(tensors, "norm"),
        }
        architecture = timm_config.preprocessing(config) | {
            "smallest_size": len(params["patches"]["kernel"]),
            "heads": arguments.get("num_heads") or _HEADS[size],
            "epsilon": 1e-6,
        }
        if side := arguments.get("img_size"):
            architecture["image_size"] = int(np.max(side))
        return architecture, {"params": params}


def _block(tensors: Mapping[str, np.ndarray], prefix: str) -> Tree:
    parts = {ours: linear_layer(tensors, prefix + theirs) for ours, theirs in _LINEAR.items()}
    joined = linear_layer(tensors, f"{prefix}attn.qkv")
    for third, name in enumerate(("query", "key", "value")):
        parts[name] = {kind: np.split(x, 3, -1)[third] for kind, x in joined.items()}
    return parts | {name: norm_layer(tensors, prefix + name) for name in ("norm1", "norm2")}
