"""Inference, the query, k-means, and a whole OpenACL run with the evaluations that ours makes."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.training.twin.network import Backend, ResNet, embed, pixels
from benchmarks.training.twin.online import OpenACL


def embedder(network: ResNet, backend: Backend) -> Callable[[np.ndarray], Tensor]:
    """Makes a function from uint8 images `[N, 32, 32, 3]` to their features."""
    function, size = backend.fast(embed), 50 if backend.device == "cpu" else 500

    @torch.no_grad()
    def features(images: np.ndarray) -> Tensor:
        folded, padded = network.folded(), np.concatenate([images, images[: -len(images) % size]])
        rows = [function(folded, pixels(batch)) for batch in backend.tensor(padded).split(size)]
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


def run(stream: Mapping[str, np.ndarray], backend: Backend, folder: Path) -> float:
    """Learns every task of what `whole_run.stream_of` gives, and returns the final accuracy."""
    torch.manual_seed(0)
    method = SimpleNamespace(**json.loads(str(stream["options"])))
    method.backbone = SimpleNamespace(width=method.width)
    twin, rng = OpenACL(method, backend), np.random.default_rng(0)
    features, size = embedder(twin.network, backend), twin.task_size

    @torch.no_grad()
    def accuracy(index: int) -> float:
        scores = twin.cosines(features(stream[f"test{index}"]))[:, index * size :][:, :size]
        predicted = scores.argmax(1).cpu().numpy() + index * size
        return 100 * float(np.mean(predicted == stream[f"test{index}_labels"]))

    row = [accuracy(index) for index in range(method.tasks)]
    for index in range(method.tasks):
        images, labels = stream[f"labeled{index}"], stream[f"labeled{index}_labels"]
        if index:
            accuracy(index)
            sample = stream["pool"][rng.permutation(len(stream["pool"]))[: method.kmeans_images]]
            _adapt(twin, index * size, features(images), backend.tensor(labels), features(sample))
            accuracy(index)
        steps, unlabeled = len(images) // method.batch_size, stream[f"stream{index}"]
        for step, rows in enumerate(np.array_split(rng.permutation(len(images)), steps)):
            others = unlabeled[step * method.unlabeled_size :][: method.unlabeled_size]
            twin.optimizer.param_groups[0]["lr"] = method.learning_rate * (1 - step / steps)
            twin.step(*map(backend.tensor, (images[rows], labels[rows], others)))
            if step == 0:
                accuracy(index)
        row = [accuracy(i) for i in range(index + 1)]
    twin.cosines(features(stream["novel"])).softmax(1).max(1)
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
