"""Groups points on the unit sphere around the known classes' proxies and around novel ones.

These run once an update, on shapes that never recur, so they use NumPy and compile nothing.
Scikit-learn is slow to load, so only the functions that work on a pile import it.
"""

import collections

import numpy as np
import scipy

from ocl_jax.learner.classifier.arrays import unit

NEIGHBORS = 10
SMALLEST_GROUP = 5
ENOUGH_LABELS = 5

_MOST_LABELED = 2000
_MOST_REGIONS = 100
_KEPT_OF_A_REGION = 15
_NEARLY_BEST = 0.9
_CUT = 0.7  # Of the height that recovers the labels: a split class costs less than a mixed one.
_STRAY_LABELS = 0.25  # Of the share of labeled points that a part of a known class would have.
_HOPS = 3
_ROUNDS = 6


def to_the_rest(points: np.ndarray, sums: np.ndarray) -> np.ndarray:
    """Each point's cosine to the others of its group, given that group's sum with it."""
    return (points * unit(sums - points)).sum(1)


def nearest(
    points: np.ndarray, count: int = NEIGHBORS, itself: bool = False
) -> "scipy.sparse.csr_matrix":
    """`[N, N]`, with a 1 for each point's `count` nearest others, or those among which it is."""
    import sklearn.neighbors

    return sklearn.neighbors.kneighbors_graph(points, count, include_self=itself).astype(np.float32)


def smoothed(points: np.ndarray) -> np.ndarray:
    """Draws each point towards its neighbours, so that a group's members come together."""
    if len(points) <= 3 * NEIGHBORS:  # Its neighbours would be most of the points.
        return points
    graph = nearest(points)
    graph = graph + graph.T
    degrees, result = np.asarray(graph.sum(1)), points
    for _ in range(_HOPS):
        result = unit(points / 2 + graph @ result / degrees)
    return result


def find_novel(
    labeled: np.ndarray, labels: np.ndarray, unlabeled: np.ndarray, fineness: float = 1.0
) -> np.ndarray:
    """The clusters that have next to no labeled point, as masks of the unlabeled, `[K, M]`.

    The clusters are those of Ward's tree over all points, cut below the height at which it best
    recovers the labels, and divided by `fineness`.
    """
    if len(unlabeled) < SMALLEST_GROUP:
        return np.zeros((0, len(unlabeled)), bool)
    import sklearn.metrics

    rows = evenly(labels, _MOST_LABELED)
    points = np.concatenate([labeled[rows], unlabeled])
    distances = sklearn.metrics.euclidean_distances(points)
    pairs = scipy.spatial.distance.squareform(distances, checks=False)
    tree = scipy.cluster.hierarchy.linkage(pairs, "ward")
    height = _by_labels(tree, labels[rows]) or _by_silhouette(tree, distances)
    cluster = scipy.cluster.hierarchy.fcluster(tree, height / fineness, "distance")
    sizes = np.bincount(cluster)
    named = np.bincount(cluster[: len(rows)], minlength=len(sizes))
    is_novel = (sizes - named >= SMALLEST_GROUP) & (
        named <= _STRAY_LABELS * sizes * len(rows) / len(points)
    )
    return cluster[len(rows) :] == np.flatnonzero(is_novel)[:, None]


def thinned(points: np.ndarray, most: int) -> np.ndarray:
    """At most `most` rows of `[N, d]`, in order: some of every region, and then equal shares.

    The regions lie around points that are each the farthest from those before, so a rare class
    gets one of its own. Equal numbers would let a varied class crowd out a uniform one.
    """
    if len(points) <= most:
        return np.arange(len(points))
    regions, closeness = np.zeros(len(points), int), np.full(len(points), -np.inf)
    for region in range(min(most // (2 * _KEPT_OF_A_REGION) + 1, _MOST_REGIONS)):
        cosines = points @ points[closeness.argmin()]
        regions[cosines > closeness], closeness = region, np.maximum(closeness, cosines)
    places = ranks(regions)
    turns = (places - _KEPT_OF_A_REGION) / np.bincount(regions)[regions]
    return np.sort(np.argsort(turns, kind="stable")[:most])


def evenly(labels: np.ndarray, most: int) -> np.ndarray:
    """At most `most` rows, taken from each label in turn.

    >>> evenly(np.array([0, 0, 0, 1, 1]), 3)
    array([0, 3, 1])
    """
    return np.argsort(ranks(labels), kind="stable")[:most]


def ranks(labels: np.ndarray) -> np.ndarray:
    """How many earlier rows have each row's label."""
    order = np.argsort(labels, kind="stable")
    result = np.empty(len(labels), int)
    result[order] = np.arange(len(labels)) - np.searchsorted(labels[order], labels[order])
    return result


def _by_labels(tree: np.ndarray, labels: np.ndarray) -> float:
    """The height to cut at, by the F1 over pairs of the first leaves; 0 if they cannot tell."""
    sizes = np.unique(labels, return_counts=True)[1]
    alike = (sizes * (sizes - 1) // 2).sum()
    if len(sizes) < 2 or not alike:
        return 0.0
    counts = {leaf: collections.Counter([label]) for leaf, label in enumerate(labels.tolist())}
    right, joined, scores = 0, 0, []
    for node, children in enumerate(tree[:, :2].astype(int).tolist(), len(tree) + 1):
        a, b = (counts.pop(child, collections.Counter()) for child in children)
        right += sum(count * b[label] for label, count in a.items())
        joined += a.total() * b.total()
        counts[node] = a + b
        scores.append(right / (joined + alike))
    best = np.flatnonzero(np.array(scores) >= _NEARLY_BEST * max(scores))  # The peak is noisy.
    middle = np.sqrt(tree[best[0], 2] * tree[min(best[-1] + 1, len(tree) - 1), 2])
    return _CUT * middle * max(ENOUGH_LABELS / sizes.mean(), 1) ** 0.5  # Few labels cut too low.


def _by_silhouette(tree: np.ndarray, distances: np.ndarray) -> float:
    """The height that gives the most distinct clusters."""
    import sklearn.metrics

    most = max(len(tree) // SMALLEST_GROUP, 2)
    counts = np.unique(np.geomspace(2, most, 20).round().astype(int))

    def silhouette(height: float) -> float:
        cluster = scipy.cluster.hierarchy.fcluster(tree, height, "distance")
        if cluster.max() < 2:
            return -1.0
        return sklearn.metrics.silhouette_score(distances, cluster, metric="precomputed")

    return max((tree[-counts, 2] + tree[1 - counts, 2]) / 2, key=silhouette)


def shares(
    points: np.ndarray, anchors: np.ndarray, proxies: np.ndarray, scale: float
) -> np.ndarray:
    """Soft k-means from `proxies`. Returns each point's share in each proxy, `[N, P]`.

    `anchors`, `[C, d]`, are added to the sums of the first C proxies in every round.
    """
    anchors = np.pad(anchors, [(0, len(proxies) - len(anchors)), (0, 0)])
    result = np.zeros((len(points), len(proxies)), np.float32)
    for _ in range(_ROUNDS * bool(result.size)):
        result = scipy.special.softmax(scale * points @ proxies.T, axis=1) * proxies.any(1)
        proxies = unit(anchors + result.T @ points)
    return result
