"""A pretrained network's weights, from the Hugging Face Hub or from a folder."""

import dataclasses
import functools
import hashlib
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from flax import traverse_util

from ocl_jax.errors import UserError, describe
from ocl_jax.models.pretrained import dinov2, timm_resnet

_FILES = ("config.json", "model.safetensors")
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
# What every DINOv2 was trained with.
_IMAGENET = {"pixel_mean": [0.485, 0.456, 0.406], "pixel_std": [0.229, 0.224, 0.225]}


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Weights:
    """Arrays that compare and hash by their content, so that a module may hold them.

    Attributes:
        architecture: Plain JSON values: `kind`, `pixel_mean`, `pixel_std`, `image_size` (the side
            that it was trained at), `smallest_size`, and what that kind of network needs.
        arrays: float32, by paths such as `params/stem/kernel`.
    """

    architecture: Mapping[str, Any]
    arrays: Mapping[str, np.ndarray]

    @classmethod
    def of(cls, architecture: Mapping[str, Any], variables: dict[str, Any]) -> "Weights":
        """Flattens a tree of `params` and `batch_stats`."""
        flat = traverse_util.flatten_dict(variables, sep="/")
        return cls(architecture, {k: np.ascontiguousarray(x, np.float32) for k, x in flat.items()})

    @property
    def variables(self) -> dict[str, Any]:
        """The arrays as a tree of `params` and `batch_stats`."""
        return {"batch_stats": {}} | traverse_util.unflatten_dict(dict(self.arrays), sep="/")

    @functools.cached_property
    def digest(self) -> str:
        """The SHA-256 of the architecture and the arrays, whatever file they came from."""
        digest = hashlib.sha256(json.dumps(self.architecture, sort_keys=True).encode())
        for name, array in sorted(self.arrays.items()):
            digest.update(f"{name} {array.shape}".encode())
            digest.update(array.data)
        return digest.hexdigest()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Weights) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    def __repr__(self) -> str:
        return f"Weights({self.architecture['kind']}, {self.digest[:12]})"


def read(name: str) -> Weights:
    """Reads `config.json` and `model.safetensors` from a folder or, failing that, the Hub."""
    config_path, tensors_path = _locate(name)
    try:
        config = json.loads(config_path.read_bytes())
        weights = _convert(name, config, safetensors.numpy.load_file(tensors_path))
    except KeyError as error:
        raise UserError(f"the backbone {name} is incomplete: it lacks {error}") from error
    except (OSError, ValueError, TypeError, AttributeError, safetensors.SafetensorError) as error:
        raise UserError(f"the backbone {name} is damaged: {describe(error)}") from error
    if not all(np.isfinite(array).all() for array in weights.arrays.values()):
        raise UserError(f"the backbone {name} is damaged: its weights are not finite")
    return weights


def _convert(name: str, config: Mapping[str, Any], tensors: Mapping[str, np.ndarray]) -> Weights:
    kind = config.get("model_type") or config.get("architecture")
    if kind in timm_resnet.BLOCKS:
        blocks, trained = timm_resnet.BLOCKS[kind], config["pretrained_cfg"]
        architecture = {
            "kind": "resnet",
            "pixel_mean": trained["mean"],
            "pixel_std": trained["std"],
            "image_size": trained["input_size"][-1],
            "smallest_size": 1,
            "width": len(tensors["conv1.weight"]),
            "blocks": list(blocks),
        }
        return Weights.of(architecture, timm_resnet.convert(tensors, blocks))
    if kind == "dinov2" and not config.get("use_swiglu_ffn") and config["hidden_act"] == "gelu":
        architecture = {
            "kind": "dinov2",
            **_IMAGENET,
            "image_size": min(224, config["image_size"]),
            "smallest_size": config["patch_size"],
            "heads": config["num_attention_heads"],
            "epsilon": config["layer_norm_eps"],
        }
        params = dinov2.convert(tensors, config["num_hidden_layers"])
        return Weights.of(architecture, {"params": params})
    raise UserError(
        f"the backbone {name} is of the kind {kind!r}; the kinds that can be read are timm's "
        f"{' and '.join(timm_resnet.BLOCKS)}, and dinov2 with a GELU MLP"
    )


def _locate(name: str) -> list[Path]:
    folder = Path(name).expanduser()
    if name and folder.is_dir():
        for file in _FILES:
            if not (folder / file).is_file():
                raise UserError(f"the backbone folder {name} has no {file}")
        return [folder / file for file in _FILES]
    if not _HUB_NAME.fullmatch(name):
        raise UserError(
            f"the backbone {name!r} is neither a folder nor a Hugging Face name such as "
            "facebook/dinov2-small"
        )
    import huggingface_hub  # Slow to load, and a model folder never needs it.

    try:
        return [Path(huggingface_hub.hf_hub_download(name, file)) for file in _FILES]
    except Exception as error:  # Its HTTP library, and so its errors, vary with its version.
        raise UserError(
            f"the backbone {name} is not a folder, and Hugging Face did not give its "
            f"{' and '.join(_FILES)}: {describe(error)}"
        ) from error
