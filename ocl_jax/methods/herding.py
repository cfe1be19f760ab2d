"""The choice of exemplars that both forms of iCaRL make."""

import numpy as np


def herding(rows: np.ndarray, count: int) -> np.ndarray:
    """Returns the positions of up to `count` rows of `[N, d]`, in the order of their picking.

    Each pick keeps the mean of the picked rows nearest the mean of all.
    """
    offsets, picks = rows - rows.mean(0), np.zeros(min(count, len(rows)), np.int64)
    total = np.zeros(rows.shape[1])
    for i in range(len(picks)):
        distances = np.square(total + offsets).sum(1)
        distances[picks[:i]] = np.inf
        picks[i] = distances.argmin()
        total += offsets[picks[i]]
    return picks
