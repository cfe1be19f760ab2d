"""OpenACL's Task-IL step in PyTorch, as a careful engineer would write it for speed.

Channels-last tensors, one forward pass, batched augmentation, and no host reads.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from ocl_jax.methods import OpenACL


class Block(nn.Module):
    """A basic residual block, with the names of ours."""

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
        """Adds the residual."""
        y = self.norm2(self.conv2(self.norm1(self.conv1(x)).relu_()))
        y += self.shortcut_norm(self.shortcut(x)) if self.projects else x
        return y.relu_()


class Network(nn.Module):
    """The reduced ResNet-18 and its proxies."""

    def __init__(self, proxies: int, width: int = 20) -> None:
        super().__init__()
        self.stem = nn.Conv2d(3, width, 3, 1, 1, bias=False)
        self.stem_norm = nn.BatchNorm2d(width)
        self.blocks, inputs = nn.ModuleDict(), width
        for stage in range(4):
            for block in range(2):
                stride = 2 if stage and not block else 1
                self.blocks[f"stage{stage}_block{block}"] = Block(inputs, width << stage, stride)
                inputs = width << stage
        self.head = nn.Parameter(torch.randn(proxies, inputs))

    def forward(self, x: Tensor) -> Tensor:
        """The cosine of each image's feature with each proxy."""
        x = self.stem_norm(self.stem(x.contiguous(memory_format=torch.channels_last))).relu_()
        for block in self.blocks.values():
            x = block(x)
        return functional.normalize(x.mean((2, 3))) @ functional.normalize(self.head).T


def from_flax(params: Mapping[str, Any]) -> dict[str, Tensor]:
    """Our parameters, or their gradients, under the twin's names and in its layout."""
    tensors = {"head": torch.tensor(np.asarray(params["head"]))}

    def visit(prefix: str, tree: Mapping[str, Any]) -> None:
        for name, value in tree.items():
            if isinstance(value, Mapping):
                visit(f"{prefix}{'blocks.' * name.startswith('stage')}{name}.", value)
            else:
                tensor = torch.tensor(np.asarray(value))
                tensor = tensor.permute(3, 2, 0, 1) if name == "kernel" else tensor
                tensors[prefix + ("bias" if name == "bias" else "weight")] = tensor

    visit("", params["backbone"])
    return tensors


class Twin:
    """Trains a `Network` with the hyperparameters of one of our methods."""

    def __init__(self, method: OpenACL, params: Mapping[str, Any]) -> None:
        self.method = method
        self.network = Network(method.num_proxies).to(memory_format=torch.channels_last)
        self.network.load_state_dict(self.network.state_dict() | from_flax(params))
        self.optimizer = torch.optim.SGD(self.network.parameters(), method.learning_rate)
        self.task_size = method.num_classes // method.num_tasks
        self.images = torch.zeros(method.memory_size, 32, 32, 3, dtype=torch.uint8)
        self.labels = torch.zeros(method.memory_size, dtype=torch.long)
        self.stored = 0

    def loss(self, pixels: Tensor, labels: Tensor, replayed_labels: Tensor) -> Tensor:
        """Takes two labeled views, two unlabeled views and the replayed images, in that order."""
        logits = self.method.scale * self.network(pixels)
        count, replayed = len(labels), len(replayed_labels)
        targets = torch.cat([labels, replayed_labels])
        own_task = torch.arange(logits.shape[1]) // self.task_size
        own_task = own_task == targets[:, None] // self.task_size
        supervised = torch.cat([logits[:count], logits[-replayed:]])
        loss = functional.cross_entropy(supervised.masked_fill(~own_task, -torch.inf), targets)
        p = logits[:-replayed].softmax(1)
        identities = torch.arange(len(p) // 2 - count)
        contrast = self._contrast(p[: 2 * count], labels) + self._contrast(
            p[2 * count :], identities
        )
        return loss + self.method.contrast_weight * contrast

    def step(self, images: Tensor, labels: Tensor, unlabeled: Tensor) -> None:
        """Augments, replays, updates and stores. Images are uint8, `[N, 32, 32, 3]`."""
        size = len(self.labels)
        drawn = torch.randperm(max(min(self.stored, size), self.method.replay_size))
        drawn = drawn[: self.method.replay_size]
        clean, others, replayed = (
            x.permute(0, 3, 1, 2) / 255 for x in (images, unlabeled, self.images[drawn])
        )
        views = self._views(torch.cat([clean, others, others]))
        self.optimizer.zero_grad()
        self.loss(torch.cat([clean, views, replayed]), labels, self.labels[drawn]).backward()
        self.optimizer.step()
        slots = (self.stored + torch.arange(len(labels))) % size
        self.images[slots], self.labels[slots] = images, labels
        self.stored += len(labels)

    def _contrast(self, views: Tensor, labels: Tensor) -> Tensor:
        views, labels = functional.normalize(views), labels.repeat(2)
        itself = torch.eye(len(views), dtype=torch.bool)
        logits = (views @ views.T / self.method.temperature).masked_fill(itself, -torch.inf)
        positives = (labels[:, None] == labels) & ~itself
        return -((logits.softmax(1) * positives).sum(1) / positives.sum(1)).log().mean()

    def _views(self, x: Tensor) -> Tensor:
        method = self.method
        area, aspect, left, top, mirror, jitter, grey = torch.rand(7, len(x))
        area = method.crop_area + (1 - method.crop_area) * area
        aspect = (1 / area).clamp(max=4 / 3) ** (2 * aspect - 1)
        width, height, zero = (area * aspect).sqrt(), (area / aspect).sqrt(), torch.zeros(len(x))
        rows = [width * (mirror - 0.5).sign(), zero, (2 * left - 1) * (1 - width)]
        rows += [zero, height, (2 * top - 1) * (1 - height)]
        grid = functional.affine_grid(torch.stack(rows, 1).view(-1, 2, 3), list(x.shape), False)
        x = functional.grid_sample(x, grid, padding_mode="border", align_corners=False)
        factors = 1 + method.color_jitter * (2 * torch.rand(3, len(x)) - 1) * (jitter < 0.8)
        factors[2] *= grey >= method.grayscale
        brightness, contrast, saturation = factors[..., None, None, None]
        luma = torch.tensor([0.299, 0.587, 0.114])[:, None, None]
        x = (x * brightness).clamp_(0, 1)
        x = torch.lerp(3 * (x * luma).mean((1, 2, 3), keepdim=True), x, contrast).clamp_(0, 1)
        return torch.lerp((x * luma).sum(1, keepdim=True), x, saturation).clamp_(0, 1)
