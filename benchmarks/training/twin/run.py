"""Inference, the query, k-means, and a whole OpenACL run with the evaluations that ours makes."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.training.twin.network import Backend, ResNet, embed, pixels
from benchmarks.training.twin.online import OpenACL
from ocl_jax.configuration.blueprint import Blueprint
from ocl_jax.data import ImageSet
from ocl_jax.data.scenarios.scenario import never_learned


def embedder(network: ResNet, backend: Backend) -> Callable[[ImageSet], Tensor]:
    """Makes a function from a set of images to their features."""
    function, size = backend.fast(embed), 50 if backend.device == "cpu" else 500

    @torch.no_grad()
    def features(images: ImageSet) -> Tensor:
        folded, batches = network.folded(), images.batches(size)
        rows = [function(folded, pixels(backend.tensor(batch.images))) for batch in batches]
        return torch.cat(rows)[: len(images)]

    return features


def query(anchors: Tensor, pool: Tensor, k: int) -> Tensor:
    """Each anchor in turn takes its `k` nearest rows that are left. The pool must fit in memory."""
    taken, picks = torch.zeros(len(pool)), []
    for distances in torch.cdist(anchors, pool):
        picks.append((distances + taken).topk(k, largest=False).indices)
        taken[picks[-1]] = torch.inf
    return torch.stack(picks)


def kmeans(points: Tensor, centroids: Tensor, rounds: int) -> tuple[Tensor, Tensor]:
    """Lloyd's rounds on the unit sphere."""
    points, centroids = functional.normalize(points), functional.normalize(centroids)
    for _ in range(rounds):
        sums = torch.zeros_like(centroids).index_add_(0, (points @ centroids.T).argmax(1), points)
        centroids = torch.where(sums.any(1, keepdim=True), functional.normalize(sums), centroids)
    return centroids, (points @ centroids.T).argmax(1)


def run(blueprint: Blueprint, twin: OpenACL, backend: Backend, folder: Path) -> float:
    """Learns every task, and returns the final accuracy."""
    scenario, method, size = blueprint.scenario, blueprint.method, twin.task_size
    features, rng = embedder(twin.network, backend), np.random.default_rng(0)

    @torch.no_grad()
    def accuracy(index: int) -> float:
        images = scenario.test[index]
        scores = twin.cosines(features(images))[:, index * size : (index + 1) * size]
        return 100 * float(np.mean(scores.argmax(1).cpu().numpy() + index * size == images.labels))

    row = [accuracy(index) for index in range(len(scenario.tasks))]
    for index, data in enumerate(scenario.tasks):
        accuracy(index)
        if index:
            sample = data.pool.select(rng.permutation(len(data.pool))[: method.kmeans_images])
            labels = backend.tensor(data.labeled.labels)
            _adapt(twin, index * size, features(data.labeled), labels, features(sample))
        accuracy(index)
        labeled = data.labeled.select(rng.permutation(len(data.labeled)))
        steps = len(labeled) // method.batch_size
        unlabeled = data.stream.batches(int(method.batch_size * data.unlabeled_ratio))
        for step, (a, b) in enumerate(zip(labeled.batches(method.batch_size), unlabeled)):  # noqa: B905
            twin.optimizer.param_groups[0]["lr"] = method.learning_rate * (1 - step / steps)
            twin.step(*map(backend.tensor, (a.images, a.labels, b.images)))
            if step == 0:
                accuracy(index)
        row = [accuracy(i) for i in range(index + 1)]
    twin.cosines(features(never_learned(scenario))).softmax(1).max(1)
    torch.save([twin.network.state_dict(), twin.head.weight, twin.images], folder / "last.pt")
    return float(np.mean(row))


@torch.no_grad()
def _adapt(twin: OpenACL, known: int, labeled: Tensor, labels: Tensor, sample: Tensor) -> None:
    """New classes take the free proxies that they vote for, and k-means renews the others."""
    proxies, method = twin.head.weight, twin.method
    for label in range(known, known + twin.task_size):
        winner = label + int(twin.cosines(labeled[labels == label])[:, label:].argmax(1).mode()[0])
        proxies[[label, winner]] = proxies[[winner, label]]
    known += twin.task_size
    start = torch.cat([proxies[:known], sample[: len(proxies) - known]])
    proxies[known:] = method.proxy_length * kmeans(sample, start, method.kmeans_rounds)[0][known:]
