"""Judges which novel groups of a pile are new classes, and which are parts of known ones."""

import dataclasses
from collections.abc import Iterable, Iterator

import numpy as np

from ocl_jax.learner.classifier import clusters
from ocl_jax.learner.classifier.arrays import unit
from ocl_jax.learner.classifier.clusters import to_the_rest
from ocl_jax.learner.classifier.grouping import Grouping

STRONG, WEAK = 0.4, -0.5
"""A group with weak evidence is reported beside one with strong evidence, but not alone."""

_LEAST_SHARE = 0.8
_RIVALS = 4
_CORE = 0.75
_ENOUGH_MEMBERS = 30  # Or any part of a known class would convince in a large pile.


@dataclasses.dataclass(frozen=True)
class Candidate:
    """A novel group.

    Attributes:
        rows: Its members among the unlabeled images, the most typical first.
        similarities: Each one's cosine to the mean of the others.
        cosines: `[C]`, those of its mean to the classes' proxies; -1 for a class without images.
        evidence: That it is a new class.
    """

    rows: np.ndarray
    similarities: np.ndarray
    cosines: np.ndarray
    evidence: float


def candidates(found: Grouping, labels: np.ndarray, classes: int) -> Iterator[Candidate]:
    """The novel groups of a grouping whose first points have these labels.

    Every ratio in the evidence is to something measured on the same images, so that it holds for
    other kinds of image, and for a pile that was photographed on another day than the labels.
    """
    labeled, pile = np.split(found.points, [len(labels)])
    shares, proxies = found.weights[len(labels) :], found.proxies[:classes]
    sums, is_used = np.eye(classes, dtype=np.float32)[labels].T @ labeled, proxies.any(1)
    to_labels = 1 - (pile @ unit(sums).T).max(1, initial=0)
    is_known, in_pile = shares[:, :classes].sum(1) > 0.5, shares[:, :classes].sum(0)
    if is_known.sum() >= clusters.SMALLEST_GROUP:
        usual = np.median(to_labels[is_known])
    else:  # The labels' own distances, where the pile has next to no image of their classes.
        own = 1 - to_the_rest(labeled, sums[labels])
        usual = np.median(own) if len(own) > is_used.sum() else 0.5
    for column in shares[:, classes:].T:
        rows = np.flatnonzero(column > _LEAST_SHARE)
        rows = rows[_similarities(pile[rows]) > 1 - to_labels[rows]]
        if len(rows) < clusters.SMALLEST_GROUP:
            continue
        rows = rows[np.argsort(-_similarities(pile[rows]), kind="stable")]
        similarities = _similarities(pile[rows])
        cosines = np.where(is_used, proxies @ unit(pile[rows].sum(0)), -1)
        nearest, *next_ones = np.sort(np.append(1 - cosines.clip(0), np.ones(_RIVALS + 1)))
        beside = in_pile[cosines.argmax()] if is_used.any() else 0
        ratios_and_powers = (
            # It is farther from the labels than the pile's known images are,
            (to_labels[rows].mean() / max(usual, 1e-3), 1.0),
            # and than its members are from each other.
            (to_labels[rows].mean() / max(1 - similarities.mean(), 1e-3), 0.5),
            # The nearest class is not much nearer than the next ones,
            (nearest / np.mean(next_ones[:_RIVALS]), 0.5),
            # and has its usual share of the pile besides.
            (min((beside + 1) / (in_pile.sum() / max(is_used.sum(), 1) + 1), 1), 1.0),
            (min(len(rows) / _ENOUGH_MEMBERS, 1), 0.3),
        )
        evidence = sum(power * np.log(ratio + 1e-9) for ratio, power in ratios_and_powers)
        yield Candidate(rows, similarities, cosines, float(evidence))


def core(candidate: Candidate, pile: np.ndarray, proxies: np.ndarray) -> Candidate:
    """The members that are clearly nearer to the others than to any of the classes' `proxies`."""
    points = pile[candidate.rows]
    to_class, is_kept = 1 - (points @ proxies.T).max(1, initial=0), np.ones(len(points), bool)
    for _ in range(2):
        others = unit(points[is_kept].sum(0) - points * is_kept[:, None])
        is_kept = 1 - (points * others).sum(1) < _CORE * to_class
    similarities = _similarities(points[is_kept])
    order = np.argsort(-similarities, kind="stable")
    rows = candidate.rows[is_kept][order]
    return dataclasses.replace(candidate, rows=rows, similarities=similarities[order])


def any_convinces(found: Iterable[Candidate]) -> bool:
    """Whether one has strong evidence."""
    return any(one.evidence > STRONG for one in found)


def _similarities(points: np.ndarray) -> np.ndarray:
    return to_the_rest(points, points.sum(0))
