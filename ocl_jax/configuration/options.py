"""The top fields of a config, and the groups that a class of the user's may replace."""

import dataclasses
import inspect
import math
from collections.abc import Callable
from typing import Any

import optax

from ocl_jax import _options
from ocl_jax._options import option
from ocl_jax.data import ScenarioBuilder
from ocl_jax.errors import UserError
from ocl_jax.methods import Method, OpenACLPlus
from ocl_jax.methods.offline.base import OfflineMethod
from ocl_jax.methods.offline.il2m import IL2M
from ocl_jax.methods.offline.lwf_mc import LwFMC
from ocl_jax.methods.online.refresh import Refresh
from ocl_jax.methods.optimizers import muon
from ocl_jax.methods.qud.plus import CILQUDPlus
from ocl_jax.models import ResNet
from ocl_jax.models.pretrained import Pretrained, load_pretrained

OPTIMIZERS = ("sgd", "adam", "muon", "own")

# The `optimizer` group of each class of ours that has another optimiser than its bases'.
_OPTIMIZER_GROUPS: dict[type, dict[str, Any]] = {
    Method: {},
    OpenACLPlus: {"name": "muon"},
    CILQUDPlus: {"name": "muon"},
    Refresh: {"weight_decay": 1e-4},
    OfflineMethod: {"momentum": 0.9, "weight_decay": 5e-4},
    IL2M: {"momentum": 0.9, "weight_decay": 1e-4},
    # iCaRL's 2e-5, for a loss that is summed over the outputs where theirs is a mean over 100.
    LwFMC: {"momentum": 0.9, "weight_decay": 2e-3},
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunOptions:
    """The fields at the top of a config."""

    seed: int = option(0, low=0, high=2**31 - 1)
    setting: str = option("task_il", choices=("task_il", "class_il"))
    preset: str = "paper"
    confidence_threshold: float = option(0.5, above=0, high=1)
    main_readout: str = ""
    checkpoint_seconds: float = option(60.0, low=0)

    def __post_init__(self) -> None:
        _options.check(self)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelOptions:
    """The `model` group: the fields of `ResNet`, or a pretrained backbone in its place."""

    name: str = "resnet"
    width: int = option(20, low=1)
    blocks: tuple[int, ...] = (2, 2, 2, 2)
    large_stem: bool = False
    strided_stem: bool = False
    preactivation: bool = False
    pixel_mean: tuple[float, ...] = (0.0, 0.0, 0.0)
    pixel_std: tuple[float, ...] = (1.0, 1.0, 1.0)
    bfloat16: bool = False
    pretrained: str = ""
    frozen: bool = False
    input_size: int = option(0, low=0)

    def __post_init__(self) -> None:
        _options.check(self)
        _options.check_blocks(self.blocks)
        for name, low in (("pixel_mean", -math.inf), ("pixel_std", 0)):
            values = getattr(self, name)
            sound = [isinstance(v, int | float) and low < v < math.inf for v in values]
            if sound != [True] * 3:
                wanted = "numbers above 0" if low == 0 else "numbers"
                raise UserError(f"{name} must be three {wanted}, one a channel, not {values}")
        if self.large_stem and self.strided_stem:
            raise UserError("large_stem and strided_stem exclude each other")
        if not self.pretrained and (self.frozen or self.input_size):
            raise UserError("frozen and input_size apply only with model.pretrained")

    def backbone(self) -> ResNet | Pretrained:
        """Makes the backbone, which may download its weights."""
        fields = dataclasses.asdict(self)
        del fields["name"]
        name, frozen, size = (fields.pop(key) for key in ("pretrained", "frozen", "input_size"))
        if not name:
            return ResNet(**fields)
        backbone = load_pretrained(name, frozen=frozen, image_size=size)
        return backbone.in_bfloat16() if self.bfloat16 else backbone


@dataclasses.dataclass(frozen=True, kw_only=True)
class OptimizerOptions:
    """The `optimizer` group. Weight decay is added to the gradient, as PyTorch does it.

    Attributes:
        own: What the name `own` stands for: the `optimizer` of the method's class.
    """

    name: str = option("sgd", choices=OPTIMIZERS)
    momentum: float = option(0.0, low=0, high=1)
    weight_decay: float = option(0.0, low=0)
    own: Callable[[Any], optax.GradientTransformation] | None = None

    def __post_init__(self) -> None:
        _options.check(self)
        if self.momentum and self.name != "sgd":
            raise UserError(f"momentum applies to sgd, not to {self.name}")

    def __call__(self, learning_rate: Any) -> optax.GradientTransformation:
        """The optimiser at a learning rate, which may be traced."""
        decay = optax.add_decayed_weights(self.weight_decay)
        if self.name == "own":
            assert self.own is not None
            own = self.own(learning_rate)
            return optax.chain(decay, own) if self.weight_decay else own
        if self.name == "muon":
            return optax.chain(decay, muon(learning_rate))
        if self.name == "adam":
            return optax.chain(decay, optax.adam(learning_rate))
        return optax.chain(decay, optax.sgd(learning_rate, self.momentum or None))


@dataclasses.dataclass(frozen=True, kw_only=True)
class UsualScenario(ScenarioBuilder):
    """The `scenario` group, unless it names one of the user's."""

    name: str = "usual"


@dataclasses.dataclass(frozen=True, kw_only=True)
class NoReadout:
    """The `readout` group, unless it names one of the user's."""

    name: str = "none"


def optimizer_group(method: type[Method]) -> dict[str, Any]:
    """The fields of the `optimizer` group that give a method its own optimiser; none for SGD."""
    nearest = next(c for c in method.__mro__ if c in _OPTIMIZER_GROUPS or _sets_optimizer(c))
    return dict(_OPTIMIZER_GROUPS.get(nearest, {"name": "own"}))


def own_optimizer(method: type[Method]) -> Callable[[Any], optax.GradientTransformation]:
    """The `optimizer` that a method's class sets, with an annotation or without."""
    nearest = next(filter(_sets_optimizer, method.__mro__))
    if "optimizer" in vars(nearest):
        return nearest.optimizer  # type: ignore[attr-defined]
    return nearest.__dataclass_fields__["optimizer"].default_factory()  # type: ignore[attr-defined]


def _sets_optimizer(cls: type) -> bool:
    return "optimizer" in vars(cls) or "optimizer" in inspect.get_annotations(cls)
