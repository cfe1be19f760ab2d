"""The Task-IL steps of ER and OpenACL. New tensors go to PyTorch's default device."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.training.twin.network import Backend, ResNet, pixels

if TYPE_CHECKING:  # A process of the twin must not wait for JAX.
    from ocl_jax import methods


class ER:
    """Trains with the hyperparameters of one of our methods."""

    def __init__(self, method: methods.ReplayMethod, backend: Backend) -> None:
        self.method, self.task_size = method, method.num_classes // method.num_tasks
        self.network, self.head = ResNet(method.backbone.width), self.make_head()
        trained = [*self.network.parameters(), *self.head.parameters()]
        self.optimizer = torch.optim.SGD(trained, method.learning_rate, fused=True)
        self.images = torch.zeros(method.memory_size, 32, 32, 3, dtype=torch.uint8)
        self.labels = torch.zeros(method.memory_size, dtype=torch.long)
        self.stored, self.features = 0, backend.fast(self.network)
        self.fast_loss = torch.compile(self.step_loss) if backend.compiled else self.step_loss

    def make_head(self) -> nn.Linear:
        """A linear layer."""
        return nn.Linear(8 * self.method.backbone.width, self.method.num_classes)

    def classify(self, logits: Tensor, labels: Tensor) -> Tensor:
        """The cross-entropy within each row's own task."""
        own = torch.arange(logits.shape[1]) // self.task_size == labels[:, None] // self.task_size
        return functional.cross_entropy(logits.masked_fill(~own, -torch.inf), labels)

    def step_loss(self, labeled: Tensor, replayed: Tensor, labels: Tensor) -> Tensor:
        """`labels` are those of the incoming images, then of the replayed ones."""
        return self.classify(self.head(self.features(torch.cat([labeled, replayed]))), labels)

    def step(self, images: Tensor, labels: Tensor, *unlabeled: Tensor) -> None:
        """Replays, updates and stores. Images are uint8, `[N, 32, 32, 3]`."""
        size, count = len(self.labels), self.method.replay_size
        drawn = torch.randperm(max(min(self.stored, size), count))[:count]
        self.optimizer.zero_grad()
        self.fast_loss(
            pixels(images),
            pixels(self.images[drawn]),
            torch.cat([labels, self.labels[drawn]]),
            *map(pixels, unlabeled),
        ).backward()
        self.optimizer.step()
        slots = (self.stored + torch.arange(len(labels))) % size
        self.images[slots], self.labels[slots] = images, labels
        self.stored += len(labels)


class OpenACL(ER):
    """Its head's weights are the proxies."""

    def make_head(self) -> nn.Linear:
        """The proxies."""
        return nn.Linear(8 * self.method.backbone.width, self.method.num_proxies, bias=False)

    def cosines(self, features: Tensor) -> Tensor:
        """Of each feature with each proxy."""
        return functional.normalize(features) @ functional.normalize(self.head.weight).T

    def step_loss(
        self, labeled: Tensor, replayed: Tensor, labels: Tensor, unlabeled: Tensor
    ) -> Tensor:
        """Draws the views."""
        method, x = self.method, torch.cat([labeled, unlabeled, unlabeled])
        x = views(x, method.crop_area, method.color_jitter, method.grayscale)
        return self.loss(torch.cat([labeled, x, replayed]), labels, len(labeled))

    def loss(self, x: Tensor, labels: Tensor, count: int) -> Tensor:
        """Takes two views of `count` labeled images, two unlabeled views and the replayed ones."""
        logits, replayed = self.method.scale * self.cosines(self.features(x)), len(labels) - count
        loss = self.classify(torch.cat([logits[:count], logits[-replayed:]]), labels)
        p = logits[:-replayed].softmax(1)
        contrast = self._contrast(p[: 2 * count], labels[:count])
        contrast = contrast + self._contrast(p[2 * count :], torch.arange(len(p) // 2 - count))
        return loss + self.method.contrast_weight * contrast

    def _contrast(self, views: Tensor, labels: Tensor) -> Tensor:
        views, labels = functional.normalize(views), labels.repeat(2)
        itself = torch.eye(len(views), dtype=torch.bool)
        logits = (views @ views.T / self.method.temperature).masked_fill(itself, -torch.inf)
        positives = (labels[:, None] == labels) & ~itself
        return -((logits.softmax(1) * positives).sum(1) / positives.sum(1)).log().mean()


def views(x: Tensor, crop_area: float, color_jitter: float, grayscale: float) -> Tensor:
    """A resized crop, a flip, colour jitter and greying."""
    area, aspect, left, top, mirror, jitter, grey = torch.rand(7, len(x))
    area = crop_area + (1 - crop_area) * area
    aspect = (1 / area).clamp(max=4 / 3) ** (2 * aspect - 1)
    width, height, zero = (area * aspect).sqrt(), (area / aspect).sqrt(), torch.zeros(len(x))
    rows = [width * (mirror - 0.5).sign(), zero, (2 * left - 1) * (1 - width)]
    rows += [zero, height, (2 * top - 1) * (1 - height)]
    grid = functional.affine_grid(torch.stack(rows, 1).view(-1, 2, 3), list(x.shape), False)
    x = functional.grid_sample(x, grid, padding_mode="border", align_corners=False)
    factors = 1 + color_jitter * (2 * torch.rand(3, len(x)) - 1) * (jitter < 0.8)
    factors[2] *= grey >= grayscale
    brightness, contrast, saturation = factors[..., None, None, None]
    luma = torch.tensor([0.299, 0.587, 0.114])[:, None, None]
    x = (x * brightness).clamp_(0, 1)
    x = torch.lerp(3 * (x * luma).mean((1, 2, 3), keepdim=True), x, contrast).clamp_(0, 1)
    return torch.lerp((x * luma).sum(1, keepdim=True), x, saturation).clamp_(0, 1)
