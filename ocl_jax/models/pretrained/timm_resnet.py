"""The plain ResNets of timm, which run as our `ResNet`."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from ocl_jax.models.pretrained import timm_config
from ocl_jax.models.pretrained.family import Family, Tree
from ocl_jax.models.resnet import ResNet

_BLOCKS = {"resnet18": (2, 2, 2, 2), "resnet34": (3, 4, 6, 3), "resnet50": (3, 4, 6, 3)}
_WITH_BOTTLENECKS = "resnet50"
_TRAINING_ARGUMENTS = ("drop_block_rate", "zero_init_last")
_PLAIN = {
    "act_layer": "relu",
    "norm_layer": "batchnorm2d",
    "global_pool": "avg",
    "output_stride": 32,
    "channels": [64, 128, 256, 512],
    "cardinality": 1,
    "base_width": 64,
    "stem_width": 64,
    "stem_type": "",
    "replace_stem_pool": False,
    "block_reduce_first": 1,
    "down_kernel_size": 1,
    "avg_down": False,
    "block_args": {},
}

_CONVOLUTIONS = {"conv1": "conv1", "conv2": "conv2", "conv3": "conv3", "shortcut": "downsample.0"}
_NORMS = {"norm1": "bn1", "norm2": "bn2", "norm3": "bn3", "shortcut_norm": "downsample.1"}


class TimmResNet(Family):
    """ResNet-18, ResNet-34 and ResNet-50."""

    description = "timm's resnet18, resnet34 and resnet50"
    spare_tensors = r"fc\.(weight|bias)|.*\.num_batches_tracked"

    def recognises(self, config: Tree) -> bool:
        return config.get("architecture") in _BLOCKS

    def unsupported(self, config: Tree) -> list[str]:
        layers = {"layers": list(_BLOCKS[config["architecture"]])}
        return timm_config.unsupported(config, _TRAINING_ARGUMENTS, _PLAIN | layers)

    def read(self, config: Tree, tensors: Mapping[str, np.ndarray]) -> tuple[Tree, Tree]:
        blocks = _BLOCKS[config["architecture"]]
        inputs = timm_config.preprocessing(config) | {"smallest_size": 1}
        shape = {"blocks": list(blocks), "width": len(tensors["conv1.weight"])}
        # Only where it is true, since the digests of stored runs cover the architecture.
        shape |= {"bottleneck": True} if config["architecture"] == _WITH_BOTTLENECKS else {}
        return inputs | shape, _convert(tensors, blocks, "bottleneck" in shape)

    def embed(
        self, architecture: Tree, variables: Tree, images: jax.Array, mask: jax.Array, train: bool
    ) -> tuple[jax.Array, Tree]:
        width, blocks = architecture["width"], tuple(architecture["blocks"])
        flags: Tree = {name: name in architecture for name in ("bottleneck", "bfloat16")}
        network: Any = ResNet(width, blocks, large_stem=True, parent=None, **flags)
        features, changed = network.apply(variables, images, mask, train, mutable=True)
        return features, changed["batch_stats"]

    def activations(self, architecture: Tree, params: Tree, side: int) -> tuple[int, int]:
        # All the later layers together hold about twice as much as the first, or 13 times.
        depth = 14 if "bottleneck" in architecture else 3
        return 4 * (side // 2) ** 2 * architecture["width"], depth


def _convert(tensors: Mapping[str, np.ndarray], blocks: Sequence[int], bottleneck: bool) -> Tree:
    """Returns `params` and `batch_stats`. The classifier is left out."""

    def layers(convolutions: Mapping[str, str], norms: Mapping[str, str]) -> tuple[Any, Any]:
        params = {
            ours: {"kernel": tensors[f"{theirs}.weight"].transpose(2, 3, 1, 0)}
            for ours, theirs in convolutions.items()
        }
        stats = {}
        for ours, theirs in norms.items():
            params[ours] = {"scale": tensors[f"{theirs}.weight"], "bias": tensors[f"{theirs}.bias"]}
            stats[ours] = {name: tensors[f"{theirs}.running_{name}"] for name in ("mean", "var")}
        return params, stats

    params, stats = layers({"stem": "conv1"}, {"stem_norm": "bn1"})
    for stage, count in enumerate(blocks):
        for block in range(count):
            has_shortcut = block == 0 and (stage > 0 or bottleneck)
            convolutions, norms = (
                {
                    ours: f"layer{stage + 1}.{block}.{theirs}"
                    for ours, theirs in names.items()
                    if (has_shortcut or "shortcut" not in ours) and (bottleneck or "3" not in ours)
                }
                for names in (_CONVOLUTIONS, _NORMS)
            )
            name = f"stage{stage}_block{block}"
            params[name], stats[name] = layers(convolutions, norms)
    return {"params": params, "batch_stats": stats}
