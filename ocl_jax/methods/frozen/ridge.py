"""Ridge regression on frozen features, and RanPAC (McDonnell et al., 2023) on random ones.

With h an image's features and y its one-hot label, each task adds to G = sum(h h') and
Q = sum(h y'), and the head is (G + penalty I)^-1 Q: as if all tasks were fitted at once.
RanPAC's h is relu(f W) for a fixed Gaussian W. The penalty is the power of ten with which four
fifths of the latest task best predict the rest.

Departures: the paper's Phase 1 takes place only if the backbone has an adapter; see `base.py`. The
penalties that are tried start at the least that float32 can add to G, not at 1e-8.
"""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
import scipy  # It loads a submodule only when that is used, which most runs never do.

from ocl_jax._arrays import exact_product
from ocl_jax._options import option
from ocl_jax.data.tasks import TaskData
from ocl_jax.methods.frozen.base import ClosedFormMethod
from ocl_jax.methods.inference import feature_width, features_of
from ocl_jax.methods.offline.exemplars import generator
from ocl_jax.methods.state import State

_LEAST_PENALTY = 2e-7  # As a share of G's trace. Rounding could leave G + penalty I indefinite.
_PENALTIES = 7
_HELD_OUT = 0.2
_SCORE_SCALE = 10.0  # Gives a softmax of the scores, which lie near 0 and 1, a useful range.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Ridge(ClosedFormMethod):
    """Ridge regression from the features to one-hot labels.

    Attributes:
        random_features: Above 0, the features first pass through a fixed random layer of this
            width. The state holds a square matrix of that side.
        penalty: The penalty on the head's squared weights. 0 chooses a power of ten on each task's
            images. It is at least 2e-7 of the Gram matrix's trace, below which rounding would
            decide the result.
    """

    random_features: int = option(0, low=0, high=10**6)
    penalty: float = option(0.0, low=0)

    def init_head(self, key: jax.Array, features: int) -> dict[str, jax.Array]:
        """Zeros."""
        kernel = jnp.zeros((self.random_features or features, self.num_classes))
        return super().init_head(key, features) | {"kernel": kernel}

    def init(self, key: jax.Array, image_shape: Sequence[int]) -> State:
        """Adds G and Q, the penalty in use, and any random layer."""
        state = super().init(key, image_shape)
        width = feature_width(self, state, image_shape)
        kernel = state.params["head"]["kernel"]
        return state.keeping(
            gram=jnp.zeros((len(kernel), len(kernel))),
            targets=jnp.zeros_like(kernel),
            penalty=jnp.float32(0),
            projection=jax.random.normal(jax.random.fold_in(key, 1), (width, self.random_features)),
        )

    def expanded(self, state: State, features: jax.Array) -> jax.Array:
        """The rows h."""
        if not self.random_features:
            return features
        return jax.nn.relu(exact_product(features, state.extras["projection"]))

    def logits(self, state: State, features: jax.Array) -> jax.Array:
        """The regression's outputs, scaled."""
        kernel = state.params["head"]["kernel"]
        return _SCORE_SCALE * exact_product(self.expanded(state, features), kernel)

    def end_task(self, key: jax.Array, state: State, data: TaskData) -> State:
        """Adds the task to G and Q, and solves for the head."""
        images = data.labeled.select(generator(key).permutation(len(data.labeled)))
        rows = np.asarray(self.expanded(state, jnp.asarray(features_of(self, state, images))))
        labels = (images.labels[:, None] == np.arange(self.num_classes)).astype(np.float32)
        gram = np.asarray(state.extras["gram"]) + rows.T @ rows
        targets = np.asarray(state.extras["targets"]) + rows.T @ labels
        least = _LEAST_PENALTY * (float(np.trace(gram, dtype=float)) or 1)
        penalty = max(self.penalty, least) if self.penalty else best_penalty(rows, labels, least)
        state = self.with_head(state, _solve(gram, penalty, targets))
        kept = {"gram": gram, "targets": targets, "penalty": np.float32(penalty)}
        return state.keeping(**jax.device_put(kept))


@dataclasses.dataclass(frozen=True, kw_only=True)
class RanPAC(Ridge):
    """Ridge regression on 10,000 random features."""

    random_features: int = option(10_000, low=0, high=10**6)


def best_penalty(rows: np.ndarray, labels: np.ndarray, least: float) -> float:
    """The power of ten, from `least` up, with which the first rows best predict the last fifth."""
    held = max(1, round(_HELD_OUT * len(rows)))
    known, asked, right = rows[:-held], rows[-held:], labels[:-held]
    if len(known) < known.shape[1]:  # The dual form then has the smaller matrix.
        gram, asked = known @ known.T, asked @ known.T
    else:
        gram, right = known.T @ known, known.T @ right
    penalties = 10 ** (np.ceil(np.log10(least)) + np.arange(_PENALTIES))
    errors = [np.square(asked @ _solve(gram, p, right) - labels[-held:]).sum() for p in penalties]
    return float(penalties[np.argmin(errors)])


def _solve(gram: np.ndarray, penalty: float, right: np.ndarray) -> np.ndarray:
    matrix = gram.copy()
    matrix[np.diag_indices_from(matrix)] += penalty
    return scipy.linalg.cho_solve(scipy.linalg.cho_factor(matrix.T, overwrite_a=True), right)
