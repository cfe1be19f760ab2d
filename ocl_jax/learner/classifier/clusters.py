"""Groups points on the unit sphere around the known classes' proxies and around novel ones.

These run once an update, on shapes that never recur, so they use NumPy and compile nothing.
"""

import numpy as np
import scipy.sparse
import scipy.special
import sklearn.neighbors

NEIGHBORS = 10
SMALLEST_GROUP = 5

_HOPS = 3
_CANDIDATES = 1000
_MOST_NOVEL = 200
_APART = 0.75  # A novel proxy's cosine to every other is below this.
_SCALE = 30.0
_ROUNDS = 6


def unit(x: np.ndarray) -> np.ndarray:
    """Scales each row to length 1. A zero row stays zero."""
    return x / np.maximum(np.linalg.norm(x, axis=-1, keepdims=True), 1e-9)


def neighbors(points: np.ndarray) -> scipy.sparse.csr_matrix:
    """`[N, N]`, with a 1 for each point's nearest others. It needs more than `NEIGHBORS` points."""
    return sklearn.neighbors.kneighbors_graph(points, NEIGHBORS).astype(np.float32)


def smoothed(points: np.ndarray) -> np.ndarray:
    """Draws each point towards its neighbours, so that a group's members come together."""
    if len(points) <= 3 * NEIGHBORS:  # Its neighbours would be most of the points.
        return points
    graph = neighbors(points)
    graph = graph + graph.T
    degrees, result = np.asarray(graph.sum(1)), points
    for _ in range(_HOPS):
        result = unit(points / 2 + graph @ result / degrees)
    return result


def find_novel(points: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Proxies for the dense places that are far from the `known` ones, `[K, d]`; K may be 0.

    Each in turn is the point that raises the points' cosines to their nearest proxies most.
    """
    blocks = np.array_split(points, len(points) // _CANDIDATES + 1)
    nearest = np.concatenate([(block @ known.T).max(1, initial=0) for block in blocks])
    far = np.flatnonzero(nearest < _APART)
    candidates = far[:: -(-len(far) // _CANDIDATES) or 1]
    cosines = points[candidates] @ points[far].T
    chosen: list[int] = []
    nearest, own = nearest[far], nearest[candidates]
    while len(chosen) < _MOST_NOVEL:
        gains = np.maximum(cosines - nearest, 0) * (cosines > _APART)
        usable = (own < _APART) & ((gains > 0).sum(1) >= SMALLEST_GROUP)
        if not usable.any():
            break
        best = np.argmax(gains.sum(1) * usable)
        chosen.append(candidates[best])
        nearest = np.maximum(nearest, cosines[best])
        own = np.maximum(own, points[candidates] @ points[candidates[best]])
    return points[np.array(chosen, int)]


def shares(points: np.ndarray, anchors: np.ndarray, proxies: np.ndarray) -> np.ndarray:
    """Soft k-means from `proxies`. Returns each point's share in each proxy, `[N, P]`.

    `anchors`, `[C, d]`, are added to the sums of the first C proxies in every round.
    """
    anchors = np.pad(anchors, [(0, len(proxies) - len(anchors)), (0, 0)])
    result = np.zeros((len(points), len(proxies)), np.float32)
    for _ in range(_ROUNDS * bool(result.size)):
        result = scipy.special.softmax(_SCALE * points @ proxies.T, axis=1) * proxies.any(1)
        proxies = unit(anchors + result.T @ points)
    return result
