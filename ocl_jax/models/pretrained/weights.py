"""A pretrained network's weights, from the Hugging Face Hub or from a folder."""

import contextlib
import dataclasses
import functools
import hashlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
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

_MALFORMED = (ValueError, TypeError, AttributeError, ArithmeticError, RecursionError, IndexError)
_MOST_NAMED = 5


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Weights:
    """Arrays that compare and hash by their content, so that a module may hold them.

    Attributes:
        architecture: What `Family.read` gave, and the family's name as `kind`.
        arrays: float32, by paths such as `params/stem/kernel`.
    """

    architecture: Tree
    arrays: Mapping[str, np.ndarray]

    @classmethod
    def of(cls, architecture: Tree, variables: Tree) -> "Weights":
        """Flattens a tree of `params` and `batch_stats`."""
        flat = traverse_util.flatten_dict(variables, sep="/")
        return cls(architecture, {k: np.ascontiguousarray(x, np.float32) for k, x in flat.items()})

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
    """Reads a backbone whole, from a folder or else the Hub. The tensors are fetched last.

    Raises:
        UserError: It is missing or damaged, or has a setting or a tensor that would be ignored.
    """
    with reporting_damage(name):
        published = Published(name)
        _refuse(name, f"its {files.CONFIG} has", published.family.unsupported(published.config))
        if processor := published.processor():
            _refuse(name, f"its {files.PREPROCESSOR} has", preprocessing.unsupported(processor))
        weights, unread = published.weights(processor)
        _refuse(name, "no layer reads its tensors", unread)
    return weights


class Published:
    """A backbone's files, its `config`, and the `family` that recognises that config."""

    def __init__(self, name: str) -> None:
        self._name, self._files = name, files.locate(name)
        self.config = config = json.loads(self._files.required(files.CONFIG).read_bytes())
        # A user's own family is registered last, and so goes before ours.
        kind = next((k for k in reversed(FAMILIES) if FAMILIES[k].recognises(config)), None)
        if kind is None:
            known = ", and ".join(family.description or k for k, family in FAMILIES.items())
            raise UserError(
                f"the backbone {name} is of the kind "
                f"{config.get('model_type') or config.get('architecture')!r}; "
                f"the kinds that can be read are {known}"
            )
        self.kind, self.family = kind, FAMILIES[kind]

    def processor(self) -> Tree:
        """The content of any `preprocessor_config.json`. Timm has no such file."""
        path = self._files.optional(files.PREPROCESSOR) if "model_type" in self.config else None
        with _naming_the_processor():
            return dict(json.loads(path.read_bytes())) if path else {}

    def weights(self, processor: Tree) -> tuple[Weights, list[str]]:
        """The weights with this image processor, and the tensors that are wrongly left unread."""
        tensors = _Watched(safetensors.numpy.load_file(self._files.required(files.TENSORS)))
        architecture, variables = self.family.read(self.config, tensors)
        with _naming_the_processor():
            own = preprocessing.own_values(processor, architecture) if processor else {}
        types = {np.asarray(x).dtype.name for x in traverse_util.flatten_dict(variables).values()}
        if types & {"int8", "uint8"}:
            raise UserError(f"the backbone {self._name} is quantised; give a copy in floats")
        weights = Weights.of({"kind": self.kind, **architecture, **own}, variables)
        if not all(np.isfinite(array).all() for array in weights.arrays.values()):
            raise ValueError("its weights are not finite")
        spare = re.compile(self.family.spare_tensors)
        return weights, sorted(name for name in tensors.unread if not spare.fullmatch(name))


@contextlib.contextmanager
def reporting_damage(name: str) -> Iterator[None]:
    """Turns the errors of reading a backbone's files into a `UserError`."""
    try:
        yield
    except KeyError as error:
        raise UserError(f"the backbone {name} is incomplete: it lacks {error}") from error
    except (OSError, *_MALFORMED, safetensors.SafetensorError) as error:
        raise UserError(f"the backbone {name} is damaged: {describe(error)}") from error


class _Watched(Mapping[str, np.ndarray]):
    """Tensors by name, and the names of those that nobody has asked for."""

    def __init__(self, tensors: Mapping[str, np.ndarray]) -> None:
        self._tensors, self.unread = tensors, set(tensors)

    def __getitem__(self, name: str) -> np.ndarray:
        self.unread.discard(name)
        return self._tensors[name]

    def __contains__(self, name: object) -> bool:
        return name in self._tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)


def _refuse(name: str, cause: str, items: Sequence[str]) -> None:
    if items:
        more = f" and {len(items) - _MOST_NAMED} more" if len(items) > _MOST_NAMED else ""
        raise UserError(
            f"the backbone {name} is not supported: {cause} {', '.join(items[:_MOST_NAMED])}"
            f"{more}. Choose another, or give a copy without them if they do not affect its "
            "features, or register a Family that reads them"
        )


@contextlib.contextmanager
def _naming_the_processor() -> Iterator[None]:
    try:
        yield
    except _MALFORMED as error:
        raise ValueError(f"{files.PREPROCESSOR}: {describe(error)}") from error
