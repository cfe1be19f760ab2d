"""Continual-learning metrics.

An accuracy matrix `R` has a row for each stage of training and a column for each test task:
`R[i][j]` is the accuracy on task j after learning task i, and None or NaN where it was not
measured. Results are in the matrix's unit, and None where they are undefined: with one task, or
for joint training, whose matrix has one row.

Examples:
    >>> matrix = [[90], [70, 80], [60, 75, 85]]
    >>> round(final_accuracy(matrix), 2), forgetting(matrix)
    (73.33, 17.5)
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

__all__ = [
    "anytime_accuracy",
    "assignment_precision",
    "backward_transfer",
    "final_accuracy",
    "forgetting",
    "forward_transfer",
    "gem_backward_transfer",
    "open_space_risk",
    "pooled_accuracy",
]

Accuracies = list[float | None]
Row = Sequence[float | None] | np.ndarray
Matrix = Sequence[Row] | np.ndarray


def final_accuracy(matrix: Matrix) -> float | None:
    """Returns ACC: the mean of an accuracy matrix's last row."""
    return mean(_array(matrix)[-1])


def pooled_accuracy(matrix: Matrix, sizes: Sequence[int]) -> float | None:
    """Returns the final accuracy over all test images, given each task's count of them, `[T]`."""
    last = _array(matrix)[-1]
    if np.shape(sizes) != last.shape or not (np.asarray(sizes) >= 0).all():
        raise ValueError(f"sizes must be a count for each of the {len(last)} tasks, not {sizes}")
    weights = np.where(np.isnan(last), 0, sizes)
    return float(np.nansum(last * weights) / weights.sum()) if weights.any() else None


def anytime_accuracy(matrix: Matrix) -> float | None:
    """Returns AAA: the mean over a matrix's rows of the mean over the tasks learned so far."""
    r = _stages(matrix)
    if len(r) != r.shape[1]:
        return None
    return mean([mean(r[i, : i + 1]) for i in range(len(r))])


def backward_transfer(matrix: Matrix) -> float | None:
    """Returns OpenACL's Eq. 8: the mean over i > 0 of the mean over j <= i of R[i, j] - R[j, j]."""
    r = _stages(matrix)
    return mean([mean(r[i, : i + 1] - r.diagonal()[: i + 1]) for i in range(1, len(r))])


def gem_backward_transfer(matrix: Matrix) -> float | None:
    """Returns GEM's backward transfer: the mean over earlier tasks j of R[-1, j] - R[j, j]."""
    r = _stages(matrix)
    return mean([r[-1, j] - r[j, j] for j in range(len(r) - 1)])


def forgetting(matrix: Matrix) -> float | None:
    """Returns the mean over earlier tasks of their best earlier accuracy, less their final one."""
    r = _stages(matrix)
    return mean([np.fmax.reduce(r[j:-1, j]) - r[-1, j] for j in range(len(r) - 1)])


def forward_transfer(before_training: Row, untrained: Row) -> float | None:
    """OpenACL's Eq. 9: the mean gain over the untrained model, on every task but the first.

    Args:
        before_training: Each task's accuracy just before its first training step.
        untrained: Each task's accuracy at initialisation.
    """
    if len(before_training) == 1 and mean(before_training) is None:  # Joint training.
        return None
    before, start = _paired(before_training=before_training, untrained=untrained)
    return mean((before - start)[1:])


def assignment_precision(votes: ArrayLike, assigned: ArrayLike) -> float | None:
    """Of the images that vote for a class's proxy, the percentage from that class (OpenACL).

    Args:
        votes: `[classes, proxies]`, how many images of each new class are nearest each proxy.
        assigned: `[classes]`, the proxy given to each class.

    Returns:
        The mean over the classes whose proxy has a vote.
    """
    votes, assigned = np.asarray(votes, float), np.asarray(assigned)
    if votes.ndim != 2 or assigned.shape != votes.shape[:1]:
        raise ValueError(
            "votes and assigned must have shapes [classes, proxies] and [classes], not "
            f"{votes.shape} and {assigned.shape}"
        )
    if not (np.isfinite(votes) & (votes >= 0)).all():
        raise ValueError("votes must be counts, which are finite and not negative")
    if assigned.dtype.kind not in "iu" or not np.isin(assigned, range(votes.shape[1])).all():
        raise ValueError(f"assigned must be integers from 0 to {votes.shape[1] - 1}")
    received = votes[:, assigned]
    totals = received.sum(0)
    return mean(100 * received.diagonal()[totals > 0] / totals[totals > 0])


def open_space_risk(confidence: ArrayLike, novel: ArrayLike, threshold: float) -> float | None:
    """The percentage of confident probability mass on novel classes' images (OpenACL's Eq. 1).

    Args:
        confidence: `[N]`, the probability of each image's predicted class if that is a seen
            class, and 0 otherwise.
        novel: `[N]`, true for images of classes that have not been learned.
        threshold: The paper's tau.

    Returns:
        None when no image is novel, none is confident, or a confidence is NaN.
    """
    confidence, novel = _paired(confidence=confidence, novel=novel)
    if ((confidence < 0) | (confidence > 1 + 1e-5)).any() or not 0 <= threshold <= 1:
        raise ValueError("confidence and threshold must be probabilities, in [0, 1]")
    if not np.isin(novel, (0, 1)).all():
        raise ValueError("novel must hold true and false, not labels or indices")
    if np.isnan(confidence).any():
        return None
    novel = novel.astype(bool)
    mass = np.where(confidence >= threshold, confidence, 0)
    return float(100 * mass[novel].sum() / mass.sum()) if novel.any() and mass.any() else None


def _array(matrix: Matrix) -> np.ndarray:
    if not len(matrix) or any(np.array(row, float).ndim != 1 for row in matrix):
        raise ValueError("the matrix must have a row of accuracies for each stage, at least one")
    width = max(len(row) for row in matrix)
    return _finite([[*row, *[None] * (width - len(row))] for row in matrix], "the matrix")


def _stages(matrix: Matrix) -> np.ndarray:
    """Returns the matrix as an array, and refuses an extra row, which would shift its diagonal."""
    r = _array(matrix)
    if len(r) > max(r.shape[1], 1):
        raise ValueError(f"the matrix has {len(r)} stages but only {r.shape[1]} tasks")
    return r


def _paired(**rows: Row | ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    a, b = (_finite(row, name) for name, row in rows.items())
    if a.ndim != 1 or a.shape != b.shape:
        names = " and ".join(rows)
        raise ValueError(f"{names} must have one shape [N], not {a.shape} and {b.shape}")
    return a, b


def _finite(values: Matrix | Row | ArrayLike, name: str) -> np.ndarray:
    array = np.array(values, float)
    if np.isinf(array).any():
        raise ValueError(f"{name} must hold no infinity; None or NaN marks what was not measured")
    return array


def mean(values: Row) -> float | None:
    """The mean of the values that were measured."""
    array = np.array(values, float)
    measured = array[~np.isnan(array)]
    return float(measured.mean()) if measured.size else None
