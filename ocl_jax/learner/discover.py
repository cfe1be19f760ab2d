"""Finds the groups of a pile that look like no known class."""

import dataclasses
import heapq
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from ocl_jax.learner import clusters, intake
from ocl_jax.learner.clusters import unit
from ocl_jax.learner.features import Embedded
from ocl_jax.learner.model import Model

MOST_IMAGES = 20_000

# Cosines in the head's metric, chosen as docs/own_images.md says.
_APART = 0.75
_LEAST_MEMBER = 0.45
_LEAST_EVIDENCE = 0.25
_LABELS_FOR_EACH_RIVAL = 10
_FIXED = 1e6  # The weight that keeps the classes' proxies where they are.


@dataclasses.dataclass(frozen=True)
class Group:
    """Images that resemble each other, and no known class.

    Attributes:
        paths: Its files, the most typical first.
        similarities: Each one's cosine to the mean of the others.
        coherence: The mean of those.
        novelty: 1 less the cosine of its mean to the nearest class's proxy.
        nearest_class: That class, or nothing if the model has none.
    """

    paths: Sequence[str]
    similarities: Sequence[float]
    coherence: float
    novelty: float
    nearest_class: str


@dataclasses.dataclass(frozen=True)
class Discovery:
    """What a pile holds.

    Attributes:
        groups: The most promising first, by `sqrt(size) * coherence * novelty`. Empty if there
            is nothing new.
        images: How many files were read.
        skipped: The reason for each file that could not be.
    """

    groups: Sequence[Group]
    images: int
    skipped: Mapping[str, str]


def discover(model: Model, paths: Iterable[str]) -> Discovery:
    """Streams the pile, and groups the `MOST_IMAGES` that the model is least sure of."""
    skipped: dict[str, str] = {}
    count = 0

    def scored() -> Iterator[tuple[float, Embedded]]:
        nonlocal count
        for block in intake.readable(model.embedder, paths, skipped):
            count += len(block)
            scores = model.classify(np.array([image.features for image in block]))[1]
            yield from zip(scores.tolist(), block, strict=True)

    # By key, so that a copy counts once and the files' order does not matter.
    lowest = heapq.nsmallest(MOST_IMAGES, scored(), key=lambda pair: (pair[0], pair[1].key))
    kept = [image for _, image in sorted({image.key: image for _, image in lowest}.items())]
    features = np.array([image.features for image in kept])
    groups = _groups(model, [image.path for image in kept], features) if kept else []
    groups.sort(key=lambda g: -(len(g.paths) ** 0.5) * g.coherence * g.novelty)
    return Discovery(groups, count, skipped)


def _groups(model: Model, paths: list[str], features: np.ndarray) -> list[Group]:
    points, known = np.asarray(model.head.project(features)), model.head.proxies
    labeled = np.asarray(model.head.project(model.examples.features[model.examples.labeled]))
    smooth = clusters.smoothed(points)
    proxies = np.concatenate([known, clusters.find_novel(smooth, known, _APART)])
    shares = clusters.shares(smooth, _FIXED * known, proxies)[:, len(known) :]
    bar = (points @ known.T).max(1, initial=_LEAST_MEMBER)
    groups = []
    for column in shares.T:
        rows = np.flatnonzero(column > 0.5)
        rows = rows[_similarities(points[rows]) > bar[rows]]
        if len(rows) < clusters.SMALLEST_GROUP:
            continue
        centre, similarities = unit(points[rows].sum(0)), _similarities(points[rows])
        nearest = known @ centre
        # Labeled images that fit it as well as its members do show it to be part of a known class.
        rivals = np.sort(np.append(labeled @ centre, 0))[::-1]
        rival = rivals[max(0, len(labeled) // (_LABELS_FOR_EACH_RIVAL * len(known) or 1) - 1)]
        if (similarities.mean() - rival) * len(rows) ** 0.5 > _LEAST_EVIDENCE:
            order = np.argsort(-similarities)
            groups.append(
                Group(
                    [paths[row] for row in rows[order]],
                    similarities[order].tolist(),
                    float(similarities.mean()),
                    1 - float(nearest.max(initial=0)),
                    model.classes[nearest.argmax()] if len(nearest) else "",
                )
            )
    return groups


def _similarities(points: np.ndarray) -> np.ndarray:
    return (points * unit(points.sum(0) - points)).sum(1)
