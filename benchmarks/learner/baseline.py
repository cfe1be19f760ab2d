"""What a few lines of scikit-learn make of a model folder's features."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
import sklearn.cluster
import sklearn.linear_model

from benchmarks.learner.banks import classes_of
from ocl_jax.learner import Learner
from ocl_jax.learner.classifier.arrays import unit


class Baseline:
    """Logistic regression, the distance to the nearest labeled image, and HDBSCAN."""

    def __init__(self, learner: Learner, labeled: list[Path], rate: float = 0.05) -> None:
        self._model = learner._model()
        features = self._features(labeled)
        self._regression = sklearn.linear_model.LogisticRegression(max_iter=1000)
        self._regression.fit(features, classes_of(labeled))
        self._points = unit(features)
        left_out = 1 - np.sort(self._points @ self._points.T)[:, -2]
        self.threshold = np.quantile(left_out, 1 - rate)

    def labels(self, paths: list[Path]) -> np.ndarray:
        """Each file's class."""
        return self._regression.predict(self._features(paths))

    def novelty(self, paths: list[Path]) -> np.ndarray:
        """Each file's cosine distance to the nearest labeled image."""
        return 1 - (unit(self._features(paths)) @ self._points.T).max(1)

    def groups(self, pile: list[Path]) -> list[list[Path]]:
        """The pile's clusters, the most novel first."""
        hdbscan = sklearn.cluster.HDBSCAN(min_cluster_size=5, algorithm="brute", copy=True)
        cluster, novelty = hdbscan.fit_predict(unit(self._features(pile))), self.novelty(pile)
        order = sorted(range(cluster.max() + 1), key=lambda c: -novelty[cluster == c].mean())
        return [[pile[row] for row in np.flatnonzero(cluster == c)] for c in order]

    def _features(self, paths: Iterable[Path]) -> np.ndarray:
        """The model's blend, at the length of the backbone's own features."""
        blocks, blend = self._model.embedder.files(map(str, paths)), self._model.blend
        features = np.array([image.features for block in blocks for image in block])
        lengths = np.linalg.norm(features[:, : blend.centres.shape[1]], axis=1, keepdims=True)
        return lengths * unit(blend(features))
