"""Finds the groups of a pile that look like no known class."""

import dataclasses
import heapq
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from ocl_jax.learner.classifier import clusters
from ocl_jax.learner.classifier.clusters import unit
from ocl_jax.learner.inputs.features import Embedded
from ocl_jax.learner.storage.model import Model
from ocl_jax.learner.updating import intake

MOST_IMAGES = 20_000

# Cosines in the head's metric, chosen as docs/own_images.md says.
_LEAST_MEMBER = 0.45
_FIRST_BAR, _BAR_SLOPE, _LOWEST_BAR = 0.7, 0.22, 0.1
_LABELS_FOR_EACH_RIVAL = 10
_ENOUGH_MEMBERS = 30  # Or any part of a known class would convince in a large pile.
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
    candidates = _candidates(model, [image.path for image in kept], features) if kept else ()
    ranked = sorted(candidates, key=lambda pair: -pair[0])
    groups = [group for _, group in ranked[: convincing([evidence for evidence, _ in ranked])]]
    groups.sort(key=lambda g: -(len(g.paths) ** 0.5) * g.coherence * g.novelty)
    return Discovery(groups, count, skipped)


def _candidates(
    model: Model, paths: list[str], features: np.ndarray
) -> Iterator[tuple[float, Group]]:
    """The group of each novel proxy, and the evidence that it is no part of a known class."""
    points, known = np.asarray(model.head.project(features)), model.head.proxies
    smooth = clusters.smoothed(points)
    proxies = np.concatenate([known, clusters.find_novel(smooth, known)])
    shares = clusters.shares(smooth, _FIXED * known, proxies)[:, len(known) :]
    to_known = (points @ known.T).max(1, initial=0)
    labeled = np.asarray(model.head.project(model.examples.features[model.examples.labeled]))
    rival = max(0, len(labeled) // (_LABELS_FOR_EACH_RIVAL * len(known) or 1) - 1)
    for column in shares.T:
        rows = np.flatnonzero(column > 0.5)
        rows = rows[_similarities(points[rows]) > np.maximum(to_known[rows], _LEAST_MEMBER)]
        if len(rows) >= clusters.SMALLEST_GROUP:
            rows = rows[np.argsort(-_similarities(points[rows]))]
            similarities, centre = _similarities(points[rows]), unit(points[rows].sum(0))
            nearest = known @ centre
            group = Group(
                [paths[row] for row in rows],
                similarities.tolist(),
                float(similarities.mean()),
                1 - float(nearest.max()) if len(nearest) else 1.0,
                model.classes[nearest.argmax()] if len(nearest) else "",
            )
            # Labeled images that fit it as well as its members show it to be part of a class.
            rivals = np.sort(np.append(labeled @ centre, 0))[::-1]
            margin = group.coherence - float(rivals[rival])
            yield margin * min(len(rows), _ENOUGH_MEMBERS) ** 0.5, group


def convincing(evidence: Sequence[float]) -> int:
    """How many groups to report, of those with this evidence, the highest first.

    As in Benjamini and Hochberg's procedure, the bar falls with the rank: a weak group is shown
    beside several strong ones, but not alone.

    >>> convincing([0.5]), convincing([3.0, 2.0, 0.5, 0.1])
    (0, 3)
    """
    ranks = np.arange(1, len(evidence) + 1)
    bars = np.maximum(_FIRST_BAR - _BAR_SLOPE * np.log(ranks), _LOWEST_BAR)
    return int(ranks[np.array(evidence) > bars].max(initial=0))


def _similarities(points: np.ndarray) -> np.ndarray:
    return (points * unit(points.sum(0) - points)).sum(1)
