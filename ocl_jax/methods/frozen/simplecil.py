"""SimpleCIL (Zhou et al., 2024): an image gets the class with the nearest mean feature, by cosine.

The backbone is never trained, so the order of the tasks makes no difference.
"""

import dataclasses
from collections.abc import Sequence
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from ocl_jax import losses
from ocl_jax._options import option
from ocl_jax.data.tasks import TaskData
from ocl_jax.methods.base import Method, Phase
from ocl_jax.methods.inference import features_of
from ocl_jax.methods.state import State


@dataclasses.dataclass(frozen=True, kw_only=True)
class ClosedFormMethod(Method):
    """A method that takes no step, and learns a task in `end_task`."""

    refuses_add_ons: ClassVar[str] = "it takes no training step"

    annealing: float = option(0.0, low=0, high=1)

    def phases(self, state: State, data: TaskData) -> Sequence[Phase]:
        """None."""
        return []

    def with_head(self, state: State, kernel: np.ndarray) -> State:
        """The state with these weights, `[d, C]`, as its head."""
        head = {"kernel": jnp.asarray(kernel, jnp.float32)}
        return state.replace(params={**state.params, "head": head})


@dataclasses.dataclass(frozen=True, kw_only=True)
class SimpleCIL(ClosedFormMethod):
    """The nearest class mean. Its head holds each class's sum, which has the mean's direction."""

    def init_head(self, key: jax.Array, features: int) -> dict[str, jax.Array]:
        """Empty sums."""
        return {"kernel": jnp.zeros((features, self.num_classes))}

    def logits(self, state: State, features: jax.Array) -> jax.Array:
        """Scaled cosines to the class means."""
        return losses.proxy_logits(features, state.params["head"]["kernel"].T)

    def end_task(self, key: jax.Array, state: State, data: TaskData) -> State:
        """Adds the task's features to their classes' sums."""
        sums = np.array(state.params["head"]["kernel"].T, float)
        np.add.at(sums, data.labeled.labels, features_of(self, state, data.labeled))
        return self.with_head(state, sums.T)
