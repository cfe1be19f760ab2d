"""A pretrained network's weights, from the Hugging Face Hub or from a folder."""

import dataclasses
import functools
import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from flax import traverse_util

from ocl_jax.errors import UserError, describe
from ocl_jax.models.pretrained import dinov2, files, preprocessing, timm_resnet, timm_vit
from ocl_jax.models.pretrained.family import Family, Tree

FAMILIES: dict[str, Family] = {
    "resnet": timm_resnet.TimmResNet(),
    "dinov2": dinov2.DinoV2(),
    "timm_vit": timm_vit.TimmViT(),
}

_MALFORMED = (ValueError, TypeError, AttributeError, ArithmeticError, RecursionError)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Weights:
    """Arrays that compare and hash by their content, so that a module may hold them.

    Attributes:
        architecture: What `Family.read` gave, and the family's name as `kind`.
        arrays: float32, by paths such as `params/stem/kernel`.
        usual: The architecture as it is without the backbone's `preprocessor_config.json`, if it
            was just read from such files.
    """

    architecture: Tree
    arrays: Mapping[str, np.ndarray]
    usual: Tree | None = None

    @classmethod
    def of(cls, architecture: Tree, variables: Tree) -> "Weights":
        """Flattens a tree of `params` and `batch_stats`."""
        flat = traverse_util.flatten_dict(variables, sep="/")
        return cls(architecture, {k: np.ascontiguousarray(x, np.float32) for k, x in flat.items()})

    def with_usual_preprocessing(self) -> "Weights":
        """These weights as release 0.1.0 read them, which ignored `preprocessor_config.json`."""
        if self.usual is None or self.usual == self.architecture:
            return self
        return Weights(self.usual, self.arrays)

    @property
    def family(self) -> Family:
        """What runs these weights."""
        if (kind := self.architecture["kind"]) not in FAMILIES:
            raise UserError(
                f"the backbone is a {kind!r}; first import the file that registers that"
            )
        return FAMILIES[kind]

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
        # A user's own family is registered last, and so goes before ours.
        kind = next((k for k in reversed(FAMILIES) if FAMILIES[k].recognises(config)), None)
        if kind is None:
            known = ", and ".join(family.description or k for k, family in FAMILIES.items())
            raise UserError(
                f"the backbone {name} is of the kind "
                f"{config.get('model_type') or config.get('architecture')!r}; "
                f"the kinds that can be read are {known}"
            )
        # Timm keeps the preprocessing in `config.json`, and transformers in a file of its own.
        preprocessor = source.optional(files.PREPROCESSOR) if "model_type" in config else None
        tensors = safetensors.numpy.load_file(source.required(files.TENSORS))
        architecture, variables = FAMILIES[kind].read(config, tensors)
        weights = Weights.of({"kind": kind, **architecture}, variables)
        weights = _with_own_preprocessing(weights, preprocessor) if preprocessor else weights
    except KeyError as error:
        raise UserError(f"the backbone {name} is incomplete: it lacks {error}") from error
    except (OSError, *_MALFORMED, safetensors.SafetensorError) as error:
        raise UserError(f"the backbone {name} is damaged: {describe(error)}") from error
    if not all(np.isfinite(array).all() for array in weights.arrays.values()):
        raise UserError(f"the backbone {name} is damaged: its weights are not finite")
    return weights


def _with_own_preprocessing(weights: Weights, path: Path) -> Weights:
    usual = weights.architecture
    try:
        own = preprocessing.own_values(json.loads(path.read_bytes()), usual)
    except _MALFORMED as error:
        raise ValueError(f"{files.PREPROCESSOR}: {describe(error)}") from error
    return Weights(usual | own, weights.arrays, usual if usual["kind"] == "dinov2" else None)
