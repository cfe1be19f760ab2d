"""The top fields of a config, and the groups that a class of the user's may replace."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import optax

from ocl_jax import _options
from ocl_jax._options import option
from ocl_jax.data import ScenarioBuilder
from ocl_jax.errors import UserError
from ocl_jax.methods import Method
from ocl_jax.methods.optimizers import Optimizer
from ocl_jax.models import ResNet
from ocl_jax.models.pretrained.backbone import Pretrained, checked_backbone
from ocl_jax.models.pretrained.weights import Weights, read


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunOptions:
    """The top-level fields of a config.

    Attributes:
        seed: Decides which images are labeled, the initial weights and every random draw. Methods
            that run with the same seed get the same split.
        setting: `task_il` classifies a test image among the classes of its own task, and `class_il`
            among all classes seen so far. Choose it with a config word, which also sets the replay
            protocol.
        preset: `digits` and `fast` mark a reduced run, which tables do not compare with a paper.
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
            Hugging Face name, with `@REVISION` to pin one, or a folder with its `config.json` and
            `model.safetensors`; the results record it as typed. To fine-tune, lower the rate.
        frozen: Do not train the pretrained backbone. Each image is then embedded once and cached,
            but each augmented view is embedded anew.
        input_size: The side to which the pretrained backbone resizes images. 0 means the side at
            which it was trained.
    """

    name: str = "resnet"
    width: int = option(20, low=1, high=4096)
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

    def backbone(self, reader: Callable[[str], Weights] = read) -> ResNet | Pretrained:
        """Makes the backbone. For a pretrained one, `reader` may download its weights."""
        fields = dataclasses.asdict(self)
        del fields["name"]
        name, frozen, size = (fields.pop(key) for key in ("pretrained", "frozen", "input_size"))
        if not name:
            return ResNet(**fields)
        backbone = checked_backbone(name, reader(name), frozen=frozen, image_size=size)
        return backbone.in_bfloat16() if self.bfloat16 else backbone


@dataclasses.dataclass(frozen=True, kw_only=True)
class NoAdapter:
    """A few trained arrays inside a pretrained backbone, which itself is then frozen.

    Attributes:
        name: `none`; `low_rank`; or the name of a registered `Adapter`. The last two bring their
            own fields.
    """

    name: str = "none"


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
        name: `none`; `moving_means`; or the name of a registered `Readout`. The last two
            bring their own fields.
    """

    name: str = "none"


def optimizer_group(method: type[Method]) -> dict[str, Any]:
    """The `optimizer` fields that give a method its class's optimiser; none for plain SGD."""
    if not isinstance(own := class_optimizer(method), Optimizer):
        return {"name": "own"}
    plain = _options.defaults(Optimizer)
    return {name: value for name, value in _options.values(own).items() if value != plain[name]}


def class_optimizer(method: type[Method]) -> Callable[[Any], optax.GradientTransformation]:
    """The default of a method's field `optimizer`."""
    field: Any = method.__dataclass_fields__["optimizer"]
    return field.default_factory() if field.default is dataclasses.MISSING else field.default
