"""SimpleCIL (Zhou et al., 2024): an image gets the class with the nearest mean feature, by cosine.

Without an adapter nothing is trained, so the order of the tasks makes no difference.
"""

import dataclasses

import jax
import numpy as np

from ocl_jax import losses
from ocl_jax.data.tasks import TaskData
from ocl_jax.methods.frozen.base import ClosedFormMethod
from ocl_jax.methods.inference import features_of
from ocl_jax.methods.state import State


@dataclasses.dataclass(frozen=True, kw_only=True)
class SimpleCIL(ClosedFormMethod):
    """The nearest class mean. Its head holds each class's sum, which has the mean's direction."""

    def logits(self, state: State, features: jax.Array) -> jax.Array:
        """Scaled cosines to the class means."""
        return losses.proxy_logits(features, state.params["head"]["kernel"].T)

    def end_task(self, key: jax.Array, state: State, data: TaskData) -> State:
        """Adds the task's features to their classes' sums."""
        sums = np.array(state.params["head"]["kernel"].T, float)
        np.add.at(sums, data.labeled.labels, features_of(self, state, data.labeled))
        return self.with_head(state, sums.T)
