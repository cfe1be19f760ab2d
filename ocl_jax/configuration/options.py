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
    """The top-level fields of a config.

    Attributes:
        seed: Decides which images are labeled, the initial weights and every random draw. Methods
            that run with the same seed get the same split.
        setting: `task_il` classifies a test image among the classes of its own task, and `class_il`
            among all classes seen so far. Choose it with a config word, which also sets the replay
            protocol.
        preset: `digits`, `fast` and `small` mark a reduced run, which tables do not compare with a
            paper.
        confidence_threshold: The probability from which a prediction counts in the open-space risk
            (τ in the OpenACL paper, which gives no value).
        main_readout: The readout (decision rule) that `acc` and the other metrics describe, such as
            `class_means`. Empty means the method's own.
        checkpoint_seconds: The time between checkpoints.
    """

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
    """The backbone: a ResNet that is trained from scratch, or a pretrained network.

    Attributes:
        name: `resnet`; `fast`, a shallow network for CPUs; `identity`, whose features are its
            input; or the name of a registered backbone. All but `resnet` bring their own fields.
        width: The number of channels in the ResNet's first stage. Each later stage doubles it.
        blocks: The number of residual blocks in each stage.
        large_stem: Begin with ImageNet's 7x7 convolution and max-pool.
        strided_stem: Give the first 3x3 convolution a stride of 2, which quarters the work.
        preactivation: Normalise before each convolution, and not after the last.
        pixel_mean: Subtracted from each colour channel, inside the network.
        pixel_std: Divides each colour channel after that.
        bfloat16: Compute activations and convolutions, or a pretrained transformer's matrix
            products, in bfloat16. Weights, norm statistics, features and losses stay float32. On a
            CPU only a transformer gets faster, and only if the processor has AMX.
        pretrained: Use one of timm's ResNets or ViTs, or a DINOv2, in place of the ResNet. Give its
            Hugging Face name, or a folder with its `config.json` and `model.safetensors`; the
            results record it as typed. Lower the learning rate to fine-tune it.
        frozen: Do not train the pretrained backbone. Each image is then embedded once and cached,
            but each augmented view is embedded anew.
        input_size: The side to which the pretrained backbone resizes images. 0 means the side at
            which it was trained.
    """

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
    """The optimiser. A config that names none gets the method's usual one.

    Attributes:
        name: `muon` is Muon with momentum 0.9 for the convolutions and Adam at 0.3 of the learning
            rate for the other weights; it suits a rate near 0.01. `own` is the `optimizer` of the
            method's class. The name of a registered optimiser works too.
        momentum: The momentum of SGD.
        weight_decay: This multiple of each parameter is added to its gradient, as in PyTorch.
        own: The optimiser that the name `own` stands for.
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
    """The scenario that the `data` fields describe.

    Attributes:
        name: `usual`, or the name of a registered `ScenarioBuilder`, which then brings its own
            fields.
    """

    name: str = "usual"


@dataclasses.dataclass(frozen=True, kw_only=True)
class NoReadout:
    """No decision rule besides the method's own.

    Attributes:
        name: `none`, or the name of a registered `Readout`, which then brings its own fields.
    """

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
