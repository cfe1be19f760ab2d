"""IL2M (Belouadah and Popescu, 2019).

Update: cross-entropy on the new and the stored images, with a new output layer for each task and a
rate divided by the task's number. When a new class wins, each old logit is scaled by how far its
class's mean logit has fallen since it was learned, and by how the networks' confidence compares.

The authors cut the rate on a plateau; here it falls at fixed epochs, as for the other methods. A
class whose statistics are not positive is left uncorrected, where their code would flip its sign.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ocl_jax._arrays import MASKED
from ocl_jax._options import option
from ocl_jax.data.tasks import ImageSet, Task, TaskData
from ocl_jax.methods.base import Phase
from ocl_jax.methods.inference import logits_of
from ocl_jax.methods.offline.exemplars import ExemplarMethod
from ocl_jax.methods.optimizers import Optimizer
from ocl_jax.methods.readout import Readout
from ocl_jax.methods.state import Figures, State

Statistics = dict[str, jax.Array]
"""For each class: its mean logit `then` and `now`, and the `confidence` of its task's network."""


class Rectified(Readout):
    """The head's logits with IL2M's correction."""

    name, title, attacked = "il2m", "Primary head + IL2M", False

    def scores(self, method: Any, state: State, features: jax.Array, task: Task) -> jax.Array:
        """Returns the head's logits `[N, C]`, with the old ones rescaled where a new class wins."""
        return rectify(method.logits(state, features), state.extras["il2m"], task)


@dataclasses.dataclass(frozen=True, kw_only=True)
class IL2M(ExemplarMethod):
    """Incremental learning with dual memory."""

    optimizer = Optimizer(momentum=0.9, weight_decay=1e-4)
    learning_rate: float = option(0.1, low=0)

    def init(self, key: jax.Array, image_shape: Sequence[int]) -> State:
        """Makes the untrained state, with IL2M's second memory: statistics of the logits."""
        return super().init(key, image_shape).keeping(il2m=no_statistics(self.num_classes))

    @property
    def main_readout(self) -> str:
        """The name of the readout with the corrected logits, by which IL2M predicts."""
        return "il2m"

    def own_readouts(self) -> Sequence[Readout]:
        """Lists the head's logits with IL2M's correction and without."""
        return Rectified(), Readout()

    def begin_task(self, key: jax.Array, state: State, data: TaskData) -> tuple[State, Figures]:
        """Replaces the whole output layer."""
        head = self.init_head(key, len(state.params["head"]["kernel"]))
        return super().begin_task(key, state.replace(params={**state.params, "head": head}), data)

    def phases(self, state: State, data: TaskData) -> Sequence[Phase]:
        """Lists the offline protocol's phase, at the rate divided by the task's number."""
        (phase,), number = super().phases(state, data), int(data.task.index) + 1
        return [
            dataclasses.replace(phase, learning_rates=lambda e: phase.learning_rates(e) / number)
        ]

    def end_task(self, key: jax.Array, state: State, data: TaskData) -> State:
        """Stores images, and measures the classes' logits."""
        state = super().end_task(key, state, data)
        return state.keeping(il2m=self._statistics(state, data))

    def picking_scores(self, state: State, data: TaskData, images: ImageSet) -> np.ndarray:
        """Returns the logits `[N, C]`, corrected as they would be if the task ended now."""
        logits = logits_of(self, state, images)
        return np.asarray(rectify(logits, self._statistics(state, data), data.task))

    def _statistics(self, state: State, data: TaskData) -> Statistics:
        images = self.training_images(state, data)
        logits = logits_of(self, state, images)
        return measure(state.extras["il2m"], logits, images.labels, data.task)


def no_statistics(num_classes: int) -> Statistics:
    """Returns IL2M statistics that correct no logit."""
    return {name: jnp.zeros(num_classes) for name in ("then", "now", "confidence")}


def measure(earlier: Statistics, logits: np.ndarray, labels: np.ndarray, task: Task) -> Statistics:
    """Returns IL2M's statistics, updated from the logits `[N, C]` of new and stored images."""
    new, count = np.asarray(task.current), len(task.current)
    own = np.bincount(labels, logits[np.arange(len(labels)), labels], count)
    now = (own / np.maximum(np.bincount(labels, minlength=count), 1)).astype(np.float32)
    confidence = logits[new[labels]][:, np.asarray(task.seen)].max(1).mean()
    return {
        "then": jnp.where(new, now, earlier["then"]),
        "now": jnp.asarray(now),
        "confidence": jnp.where(new, confidence, earlier["confidence"]),
    }


@jax.jit
def rectify(logits: jax.Array, statistics: Statistics, task: Task) -> jax.Array:
    """Returns logits `[N, C]` with the old ones rescaled, where the best seen class is new."""
    then, now, confidence = (statistics[name] for name in ("then", "now", "confidence"))
    latest = confidence[task.current.argmax()]
    usable = task.seen & ~task.current & (jnp.stack([then, now, confidence]) > 0).all(0)
    usable &= latest > 0
    factors = then * latest / jnp.where(usable, now * confidence, 1)
    says_new = task.current[jnp.where(task.seen, logits, MASKED).argmax(1)]
    return logits * jnp.where(says_new[:, None] & usable, factors, 1)
