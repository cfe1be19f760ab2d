"""ResNet-18 under the names of ours, its folded form for inference, and the fast backbone."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

Folded = dict[str, tuple[Tensor, Tensor]]
_BLOCKS = {
    f"stage{stage}_block{block}": (stage, 2 if stage and not block else 1)
    for stage in range(4)
    for block in range(2)
}


@dataclasses.dataclass(frozen=True)
class Backend:
    """Where and how the twin runs."""

    device: str = "cpu"
    compiled: bool = False
    bfloat16: bool = False

    def fast(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """The function at this precision, and compiled if that is asked for."""
        if self.bfloat16:
            function = torch.autocast(self.device, torch.bfloat16)(function)
        return torch.compile(function) if self.compiled else function

    def tensor(self, array: np.ndarray) -> Tensor:
        """Sends images or labels to the device."""
        tensor = torch.from_numpy(array.astype(np.int64) if array.ndim == 1 else array)
        return tensor.to(self.device, non_blocking=True)


class _Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        self.norm1 = nn.BatchNorm2d(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.norm2 = nn.BatchNorm2d(outputs)
        self.projects = stride != 1
        if self.projects:
            self.shortcut = nn.Conv2d(inputs, outputs, 1, stride, bias=False)
            self.shortcut_norm = nn.BatchNorm2d(outputs)

    def forward(self, x: Tensor) -> Tensor:
        y = self.norm2(self.conv2(self.norm1(self.conv1(x)).relu_()))
        y += self.shortcut_norm(self.shortcut(x)) if self.projects else x
        return y.relu_()


class ResNet(nn.Module):
    """Images `[N, 3, H, W]` to pooled features, in training mode."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.stem = nn.Conv2d(3, width, 3, 1, 1, bias=False)
        self.stem_norm = nn.BatchNorm2d(width)
        for name, (stage, stride) in _BLOCKS.items():
            self.add_module(name, _Block((width << stage) // stride, width << stage, stride))
        self.to(memory_format=torch.channels_last)

    def forward(self, x: Tensor) -> Tensor:
        """The features."""
        x = self.stem_norm(self.stem(x.contiguous(memory_format=torch.channels_last))).relu_()
        for name in _BLOCKS:
            x = getattr(self, name)(x)
        return x.mean((2, 3)).to(self.stem.weight.dtype)

    @torch.no_grad()
    def folded(self) -> Folded:
        """Each convolution's weight and bias with its norm's running statistics folded in."""
        layers = [(n, m) for n, m in self.named_modules() if not list(m.children())]
        result = {}
        for (name, conv), (_, norm) in zip(layers[::2], layers[1::2], strict=True):
            scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
            weight = conv.weight * scale[:, None, None, None]
            result[name] = weight, norm.bias - norm.running_mean * scale
        return result


class FastNet(nn.Module):
    """Fixed filters on 2x2 patches, whose values do not matter to the time, and two stages."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("whitening", torch.randn(24, 3, 2, 2))
        for name, inputs, outputs in (
            *(("stage0_0", 24, width), ("stage0_1", width, width)),
            *(("stage1_0", width, 2 * width), ("stage1_1", 2 * width, 2 * width)),
        ):
            self.add_module(f"{name}_conv", nn.Conv2d(inputs, outputs, 3, 1, 1, bias=False))
            self.add_module(f"{name}_pool", nn.MaxPool2d(2) if name[-1] == "0" else nn.Identity())
            self.add_module(f"{name}_norm", nn.BatchNorm2d(outputs))
            self.add_module(f"{name}_relu", nn.ReLU(inplace=True))
        self.to(memory_format=torch.channels_last)

    def forward(self, x: Tensor) -> Tensor:
        """The features."""
        x = (x - 0.47).contiguous(memory_format=torch.channels_last)
        x = functional.conv2d(x, self.whitening, stride=2).relu_()
        for layer in self.children():
            x = layer(x)
        return x.mean((2, 3)).to(self.whitening.dtype)


def embed(folded: Folded, x: Tensor) -> Tensor:
    """The features in inference mode."""
    convolve = functools.partial(functional.conv2d, padding=1)
    x = convolve(x.contiguous(memory_format=torch.channels_last), *folded["stem"]).relu_()
    for name, (_, stride) in _BLOCKS.items():
        y = convolve(x, *folded[f"{name}.conv1"], stride=stride).relu_()
        y = convolve(y, *folded[f"{name}.conv2"])
        y += functional.conv2d(x, *folded[f"{name}.shortcut"], stride=2) if stride > 1 else x
        x = y.relu_()
    return x.mean((2, 3)).to(folded["stem"][0].dtype)


def pixels(images: Tensor) -> Tensor:
    """From uint8 `[N, H, W, 3]` to channels-last floats."""
    return images.permute(0, 3, 1, 2) / 255


def from_flax(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Tensor]:
    """Our backbone's parameters, or their gradients, under the twin's names and in its layout."""
    tensors = {}
    for name, value in tree.items():
        if isinstance(value, Mapping):
            tensors |= from_flax(value, f"{prefix}{name}.")
        else:
            tensor = torch.tensor(np.asarray(value))
            tensor = tensor.permute(3, 2, 0, 1) if name == "kernel" else tensor
            tensors[prefix + ("bias" if name == "bias" else "weight")] = tensor
    return tensors
