"""The Task-IL step of OpenACL+, and a plain step of the fast backbone. Both use Muon."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.training.twin.network import Backend, FastNet, pixels
from benchmarks.training.twin.offline import shifted
from benchmarks.training.twin.online import ER, views

if TYPE_CHECKING:  # A process of the twin must not wait for JAX.
    from ocl_jax import methods


class Muon:
    """Orthogonalised Nesterov momentum for the kernels, and Adam for the rest."""

    def __init__(self, parameters: list[nn.Parameter], rate: float) -> None:
        self.kernels, self.rate = [p for p in parameters if p.ndim == 4], rate
        self.momenta = [torch.zeros_like(p) for p in self.kernels]
        self.adam = torch.optim.Adam([p for p in parameters if p.ndim < 4], 0.3 * rate, fused=True)

    def zero_grad(self) -> None:
        """Drops the gradients."""
        self.adam.zero_grad()
        for kernel in self.kernels:
            kernel.grad = None

    @torch.no_grad()
    def step(self) -> None:
        """Takes five rounds of Newton and Schulz for each kernel."""
        self.adam.step()
        for kernel, momentum in zip(self.kernels, self.momenta, strict=True):
            direction = kernel.grad.lerp(momentum.lerp_(kernel.grad, 0.1), 0.9).permute(0, 2, 3, 1)
            x = direction.flatten(1) / direction.norm()
            is_tall = len(x) > x.shape[1]
            x = x.T if is_tall else x
            for _ in range(5):
                gram = x @ x.T
                x = x.addmm(gram.addmm(gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
            update = (x.T if is_tall else x).reshape(direction.shape).permute(0, 3, 1, 2)
            kernel.sub_(update, alpha=self.rate)


class OpenACLPlus(ER):
    """Three passes a step, and a moving average of the network."""

    def __init__(self, method: methods.OpenACLPlus, backend: Backend) -> None:
        super().__init__(method, backend)
        self.projection = nn.Sequential(
            nn.Linear(self.head.in_features, 256, bias=False),
            nn.BatchNorm1d(256, affine=False, track_running_stats=False),
            nn.ReLU(),
            nn.Linear(256, 128, bias=False),
        )
        parts = nn.ModuleList([self.network, self.head, self.projection])
        self.optimizer = Muon(list(parts.parameters()), method.learning_rate)
        self.live = [x for x in parts.state_dict().values() if x.is_floating_point()]
        self.average = [x.clone() for x in self.live]

    def make_head(self) -> nn.Linear:
        """The proxies."""
        return nn.Linear(8 * self.method.backbone.width, self.method.num_classes, bias=False)

    def step(self, images: Tensor, labels: Tensor, *unlabeled: Tensor) -> None:
        """Also moves the average."""
        super().step(images, labels, *unlabeled)
        torch._foreach_lerp_(self.average, self.live, self.method.averaging)

    def step_loss(
        self, labeled: Tensor, replayed: Tensor, labels: Tensor, unlabeled: Tensor
    ) -> Tensor:
        """The loss in the first task."""
        method, x = self.method, torch.cat([labeled, replayed])
        logits = self._logits(self.features(views(x, method.crop_area, 0.0, 0.0)))
        loss = self.classify(logits, labels)
        loss = loss + functional.cross_entropy(logits[:, : self.task_size], labels)
        logits = self._logits(self._small(x, method.labeled_views))
        tiled = labels.repeat(method.labeled_views)
        loss = loss + method.view_label_weight * self.classify(logits, tiled)
        points = self.projection(self._small(unlabeled, method.unlabeled_views))
        points = functional.normalize(points).unflatten(0, (method.unlabeled_views, -1))
        cosines = points @ functional.normalize(points.sum(0) - points, dim=2).mT
        own = torch.arange(len(unlabeled)).repeat(method.unlabeled_views)
        return loss + functional.cross_entropy(cosines.flatten(0, 1) / method.temperature, own)

    def _logits(self, features: Tensor) -> Tensor:
        proxies = functional.normalize(self.head.weight)
        return self.method.scale * functional.normalize(features) @ proxies.T

    def _small(self, x: Tensor, count: int) -> Tensor:
        x = views(x.repeat(count, 1, 1, 1), self.method.view_crop_area, 0.4, 0.1)
        return self.features(functional.avg_pool2d(x, self.method.view_shrink))


class Fast:
    """A linear head on the fast backbone, trained on shifted and flipped images."""

    def __init__(self, method: methods.Method, backend: Backend) -> None:
        self.padding, self.network = method.crop_padding, FastNet(method.backbone.width)
        self.head = nn.Linear(2 * method.backbone.width, method.num_classes)
        trained = [*self.network.parameters(), *self.head.parameters()]
        self.features = backend.fast(self.network)
        self.optimizer = Muon(trained, method.learning_rate)

    def step(self, images: Tensor, labels: Tensor) -> None:
        """One update."""
        self.optimizer.zero_grad()
        logits = self.head(self.features(shifted(pixels(images), self.padding)))
        functional.cross_entropy(logits, labels).backward()
        self.optimizer.step()
