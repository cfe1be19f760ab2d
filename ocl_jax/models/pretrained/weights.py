"""A pretrained network's weights, from the Hugging Face Hub or from a folder."""

import dataclasses
import functools
import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import safetensors.numpy
from flax import traverse_util

from ocl_jax.errors import UserError, describe
from ocl_jax.models.pretrained import dinov2, files, preprocessing, timm_resnet

_Source = files.LocalFiles | files.HubFiles
_MALFORMED = (ValueError, TypeError, AttributeError, ArithmeticError, RecursionError)
# What Meta's DINOv2s were trained with.
_IMAGENET = {"pixel_mean": [0.485, 0.456, 0.406], "pixel_std": [0.229, 0.224, 0.225]}


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Weights:
    """Arrays that compare and hash by their content, so that a module may hold them.

    Attributes:
        architecture: Plain JSON values: `kind`, `pixel_mean`, `pixel_std`, `image_size` (the side
            that it was trained at), `smallest_size`, and what that kind of network needs.
        arrays: float32, by paths such as `params/stem/kernel`.
        usual: The architecture as it is without the backbone's `preprocessor_config.json`, if it
            was just read from such files.
    """

    architecture: Mapping[str, Any]
    arrays: Mapping[str, np.ndarray]
    usual: Mapping[str, Any] | None = None

    @classmethod
    def of(cls, architecture: Mapping[str, Any], variables: dict[str, Any]) -> "Weights":
        """Flattens a tree of `params` and `batch_stats`."""
        flat = traverse_util.flatten_dict(variables, sep="/")
        return cls(architecture, {k: np.ascontiguousarray(x, np.float32) for k, x in flat.items()})

    def with_usual_preprocessing(self) -> "Weights":
        """These weights as release 0.1.0 read them, which ignored `preprocessor_config.json`."""
        if self.usual is None or self.usual == self.architecture:
            return self
        return Weights(self.usual, self.arrays)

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
    """Reads a backbone from a folder or, failing that, the Hub. The weights are fetched last."""
    source = files.locate(name)
    try:
        config = json.loads(source.required(files.CONFIG).read_bytes())
        kind = config.get("model_type") or config.get("architecture")
        if kind in timm_resnet.BLOCKS:
            weights = _read_resnet(source, config["pretrained_cfg"], timm_resnet.BLOCKS[kind])
        elif kind == "dinov2" and _is_plain_dinov2(config):
            weights = _read_dinov2(source, config)
        else:
            raise UserError(
                f"the backbone {name} is of the kind {kind!r}; the kinds that can be read are "
                f"timm's {' and '.join(timm_resnet.BLOCKS)}, and dinov2 with a GELU MLP, three "
                "channels and biased attention"
            )
    except KeyError as error:
        raise UserError(f"the backbone {name} is incomplete: it lacks {error}") from error
    except (OSError, *_MALFORMED, safetensors.SafetensorError) as error:
        raise UserError(f"the backbone {name} is damaged: {describe(error)}") from error
    if not all(np.isfinite(array).all() for array in weights.arrays.values()):
        raise UserError(f"the backbone {name} is damaged: its weights are not finite")
    return weights


def _read_resnet(source: _Source, trained: Mapping[str, Any], blocks: Sequence[int]) -> Weights:
    """Timm keeps the preprocessing in `config.json`, as `trained`."""
    architecture = {
        "kind": "resnet",
        "pixel_mean": trained["mean"],
        "pixel_std": trained["std"],
        "image_size": trained["input_size"][-1],
        "smallest_size": 1,
        "blocks": list(blocks),
    }
    tensors = safetensors.numpy.load_file(source.required(files.TENSORS))
    architecture["width"] = len(tensors["conv1.weight"])
    return Weights.of(architecture, timm_resnet.convert(tensors, blocks))


def _is_plain_dinov2(config: Mapping[str, Any]) -> bool:
    plain = {"hidden_act": "gelu", "use_swiglu_ffn": False, "num_channels": 3, "qkv_bias": True}
    return all(config.get(key) in (value, None) for key, value in plain.items())


def _read_dinov2(source: _Source, config: Mapping[str, Any]) -> Weights:
    usual = {
        "kind": "dinov2",
        **_IMAGENET,
        "image_size": min(224, config["image_size"]),
        "smallest_size": config["patch_size"],
        "heads": config["num_attention_heads"],
        "epsilon": config["layer_norm_eps"],
    }
    own, depth = {}, config["num_hidden_layers"]
    if path := source.optional(files.PREPROCESSOR):
        try:
            own = preprocessing.own_values(json.loads(path.read_bytes()), usual)
        except _MALFORMED as error:
            raise ValueError(f"{files.PREPROCESSOR}: {describe(error)}") from error
    params = dinov2.convert(safetensors.numpy.load_file(source.required(files.TENSORS)), depth)
    return dataclasses.replace(Weights.of(usual | own, {"params": params}), usual=usual)
