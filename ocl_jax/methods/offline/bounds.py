"""Joint training on all classes at once: MT, and MTAT with adversarial training (CIL-QUD, S2).

The upper bounds learn from every labeled image, and the lower ones from the memory alone. MTAT's
upper bound also uses queried images, so it is in `qud/`.
"""

import dataclasses
from typing import ClassVar

import jax

from ocl_jax._options import MOST_REPEATS, option
from ocl_jax.data.tasks import ImageSet, TaskData
from ocl_jax.methods.offline.adversarial import AdversarialMethod
from ocl_jax.methods.offline.base import OfflineMethod
from ocl_jax.methods.offline.exemplars import ExemplarMethod
from ocl_jax.methods.state import Figures, State


@dataclasses.dataclass(frozen=True, kw_only=True)
class MTUpper(OfflineMethod):
    """Cross-entropy on all labeled images of all tasks."""

    merges_tasks: ClassVar[bool] = True


@dataclasses.dataclass(frozen=True, kw_only=True)
class MTLower(ExemplarMethod):
    """Cross-entropy on a full memory of randomly chosen images."""

    merges_tasks: ClassVar[bool] = True

    def begin_task(self, key: jax.Array, state: State, data: TaskData) -> tuple[State, Figures]:
        """Fills the memory with random images of every class, before any training."""
        return super().begin_task(key, self.store(key, state, data), data)

    def training_images(self, state: State, data: TaskData) -> ImageSet:
        """Returns the stored images, which are all that this bound learns from."""
        return self.stored(state, data.task.seen)

    def end_task(self, key: jax.Array, state: State, data: TaskData) -> State:
        """Restores the best epoch's network, and leaves the memory as it is."""
        return self.picked(state)


@dataclasses.dataclass(frozen=True, kw_only=True)
class MTATLower(MTLower, AdversarialMethod):
    """Adversarial training on a full memory of randomly chosen images."""

    epochs: int = option(80, low=1, high=MOST_REPEATS)
    drops: tuple[float, ...] = (0.5, 0.75)
