"""Sets a flag's limits by conformal ranks, so that it keeps to a false-alarm rate.

A new image passes the k-th highest of n scores of images like it with a chance of k / (n + 1).
"""

import dataclasses
import math
from collections.abc import Iterable, Iterator

import numpy as np
import scipy

from ocl_jax.learner.classifier.arrays import unit
from ocl_jax.learner.classifier.flag import Flag

_FOLDS = 5
_PILE_ONE_IN = 4  # Of the false alarms, which are set aside whether or not there is a pile.
_LEAST_EVIDENCE = 0.3  # Of the limit of strangeness.


def looks(features: np.ndarray, labels: np.ndarray) -> Iterator[np.ndarray]:
    """Masks `[N]` of folds, each with one cluster of every class that has several images.

    Labeled images come in shoots, and later ones from other shoots. A random fold would leave an
    image's near copies in the fit, and so promise too few false alarms.
    """
    folds = np.full(len(labels), -1)
    for number, label in enumerate(np.flatnonzero(np.bincount(labels) > 1)):
        points = unit(features[labels == label])
        tree = scipy.cluster.hierarchy.linkage(points, "ward")
        cluster = scipy.cluster.hierarchy.cut_tree(tree, min(_FOLDS, len(points)))[:, 0]
        folds[labels == label] = (cluster + number) % _FOLDS
    return (folds == fold for fold in np.unique(folds[folds >= 0]))


def calibrated(
    flag: Flag, trials: Iterable[tuple[Flag, np.ndarray]], pile: np.ndarray, rate: float
) -> tuple[Flag, float | None, int]:
    """Gives a flag the pile's spots, and its limits.

    Args:
        flag: Fitted to all labeled images.
        trials: Flags of the same classes, each with features of known images that it has not seen.
        pile: `[M, d]`, the unlabeled features in a random order.
        rate: The share of known classes' images that may be flagged.

    Returns:
        The flag; the false-alarm rate that it keeps to, or None if the trials have too few images
        for `rate`; and the number of those images.
    """
    spots = flag.neighborhoods(pile)
    found = [trial.with_spots(spots).scores(features) for trial, features in trials]
    count = sum(len(strangeness) for strangeness, _ in found)
    if not (alarms := math.floor(rate * (count + 1) + 1e-9)):
        return flag, None, count
    strangeness, evidence = map(np.concatenate, zip(*found, strict=True))
    for_pile = max(alarms // _PILE_ONE_IN, min(alarms - 1, 1))
    limits = np.full(2, _highest(strangeness, alarms - for_pile), np.float32)
    if for_pile:
        passed = np.argsort(strangeness)[: count - (alarms - for_pile)]
        limits[1] = max(_highest(evidence[passed], for_pile), _LEAST_EVIDENCE * limits[0])
        flag = flag.with_spots(spots)
    return dataclasses.replace(flag, limits=limits), alarms / (count + 1), count


def _highest(scores: np.ndarray, rank: int) -> float:
    """A little above the score of this rank, so that rounding cannot decide about its image."""
    return 1.0001 * float(np.sort(scores)[-rank])
