"""The steps of CIL-QUD with KD and of RCIL-QUD with RKD + RTC, in the second task."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.training.twin.network import Backend, ResNet, embed, pixels

if TYPE_CHECKING:  # A process of the twin must not wait for JAX.
    from ocl_jax import methods


def pgd(objective: Callable[[Tensor], Tensor], x: Tensor, epsilon: float, steps: int) -> Tensor:
    """Signed steps up a scalar function, from uniform noise."""
    low, high = (x - epsilon).clamp_(min=0), (x + epsilon).clamp_(max=1)
    x = (x + torch.empty_like(x).uniform_(-epsilon, epsilon)).clamp_(low, high)
    for _ in range(steps):
        (gradient,) = torch.autograd.grad(objective(x.requires_grad_()), x)
        x = x.detach().add_(gradient.sign_(), alpha=epsilon / 4).clamp_(low, high)
    return x


class CILQUD:
    """Trains with the hyperparameters of one of our methods."""

    def __init__(self, method: methods.CILQUD, backend: Backend) -> None:
        self.method, self.old = method, method.num_classes // method.num_tasks
        self.network, size = ResNet(method.backbone.width), 8 * method.backbone.width
        self.heads = nn.ModuleList(nn.Linear(size, 2 * self.old) for _ in range(2))
        trained = [*self.network.parameters(), *self.heads.parameters()]
        self.optimizer = torch.optim.SGD(
            trained, method.learning_rate, 0.9, weight_decay=5e-4, fused=True
        )
        self.features, self.embed = backend.fast(self.network), backend.fast(embed)
        self.freeze_teacher()

    def freeze_teacher(self) -> None:
        """Copies the network as it is."""
        self.teacher = self.network.folded()
        self.teacher_heads = [[p.detach().clone() for p in h.parameters()] for h in self.heads]

    def step(self, images: Tensor, labels: Tensor) -> None:
        """The balanced, random and queried images in a row, and the first two's labels."""
        self.optimizer.zero_grad()
        self.loss(shifted(pixels(images), self.method.crop_padding), labels).backward()
        self.optimizer.step()

    def loss(self, x: Tensor, labels: Tensor) -> Tensor:
        """Eq. 3."""
        return self.terms(self.features(x), labels, self.targets(x[len(labels) :]))

    @torch.no_grad()
    def targets(self, queried: Tensor) -> list[Tensor]:
        """Each teacher head's softened distribution over the old classes."""
        features = self.embed(self.teacher, queried)
        logits = (functional.linear(features, *head) for head in self.teacher_heads)
        return [(z[:, : self.old] / self.method.temperature).softmax(1) for z in logits]

    def terms(self, features: Tensor, labels: Tensor, targets: list[Tensor]) -> Tensor:
        """Each head's cross-entropy and distillation."""
        labeled, queried = features.split([len(labels), len(targets[0])])
        temperature, total = self.method.temperature, 0
        for head, x, y, p in zip(
            self.heads, labeled.chunk(2), labels.chunk(2), targets, strict=True
        ):
            kd = functional.cross_entropy(head(queried)[:, : self.old] / temperature, p)
            kd = self.method.regularizer_weight * temperature**2 * kd
            total = total + functional.cross_entropy(head(x), y) + kd
        return total


class RCILQUD(CILQUD):
    """One PGD loop over all rows, as in ours."""

    def loss(self, x: Tensor, labels: Tensor) -> Tensor:
        """Eq. 4."""
        queried, folded = x[len(labels) :], self.network.folded()
        targets = self.targets(queried)
        with torch.no_grad():
            clean = self.embed(folded, queried)

        def total(features: Tensor, clean: Tensor) -> Tensor:
            usual, consistent = features.split([len(x), len(queried)])
            loss = self.terms(usual, labels, targets)
            for head in self.heads:
                log_q, log_p = (head(z).log_softmax(1) for z in (consistent, clean))
                divergence = functional.kl_div(log_q, log_p, reduction="batchmean", log_target=True)
                loss = loss + self.method.consistency_weight * divergence
            return loss

        worst = pgd(
            lambda rows: total(self.embed(folded, rows), clean),
            torch.cat([x, queried]),
            self.method.epsilon,
            self.method.attack_steps,
        )
        return total(*self.features(torch.cat([worst, queried])).split([len(worst), len(queried)]))


def shifted(x: Tensor, pad: int) -> Tensor:
    """A crop from the image on black, and a flip."""
    count = len(x)
    x = functional.pad(x, [pad] * 4).permute(0, 2, 3, 1)
    rows, columns = torch.randint(2 * pad + 1, (2, count, 1)) + torch.arange(32)
    columns = torch.where(torch.rand(count, 1) < 0.5, columns.flip(1), columns)
    crops = x[torch.arange(count)[:, None, None], rows[:, :, None], columns[:, None]]
    return crops.permute(0, 3, 1, 2)
