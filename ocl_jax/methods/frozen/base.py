"""What the methods in closed form share, and first-session adaptation (Panos et al., 2023).

If the backbone has an adapter, that learns from the first task's labels, with a head of cosines
that serves nothing else. It is then frozen, and every task is fitted to the adapted features.

Departures from RanPAC's Phase 1: Adam with a linear schedule, in place of SGD with a cosine one; a
head that starts at the class means; and views that are only shifted, since a mirror can change a
class.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from ocl_jax import augment, losses
from ocl_jax._arrays import unit
from ocl_jax._options import option
from ocl_jax.data.tasks import Task, TaskData
from ocl_jax.errors import UserError
from ocl_jax.methods.base import Method, Phase
from ocl_jax.methods.inference import features_of
from ocl_jax.methods.state import Batches, Figures, Loss, State
from ocl_jax.models.pretrained import Pretrained

FIRST_SESSION: dict[str, Any] = {
    "learning_rate": 1e-3,
    "annealing": 1.0,
    "batch_size": 16,
    "epochs": 10,
}
"""The options with which Adam trains low-rank adapters, in runs and in model folders."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class ClosedFormMethod(Method):
    """A method that learns a task in `end_task`. Its only steps train an adapter on the first."""

    refuses_add_ons: ClassVar[str] = "it learns in closed form"

    annealing: float = option(0.0, low=0, high=1)

    @property
    def adapts(self) -> bool:
        """Whether the backbone has an adapter, which the first task trains."""
        return isinstance(self.backbone, Pretrained) and bool(self.backbone.adapter)

    def check(self, tasks: Sequence[TaskData]) -> None:
        """Refuses a first task from which an adapter could learn nothing."""
        super().check(tasks)
        if self.adapts and tasks[0].task.index == 0 and tasks[0].task.current.sum() < 2:
            raise UserError("an adapter trains on the first task, which needs two classes or more")

    def disclosures(self) -> list[str]:
        """Adds the training of any adapter."""
        return super().disclosures() + ["an adapter trained on the first task"] * self.adapts

    def init_head(self, key: jax.Array, features: int) -> dict[str, jax.Array]:
        """Zeros for the `kernel`, `[d, C]`, and for the `proxies` that train any adapter."""
        proxies = {"proxies": jnp.zeros((self.num_classes, features))} if self.adapts else {}
        return {"kernel": jnp.zeros((features, self.num_classes))} | proxies

    def begin_task(self, key: jax.Array, state: State, data: TaskData) -> tuple[State, Figures]:
        """Before an adapter trains, puts each class's proxy at the mean of its features."""
        if not self.phases(state, data):
            return state, {}
        features = np.asarray(unit(jnp.asarray(features_of(self, state, data.labeled))))
        sums = np.zeros((self.num_classes, features.shape[1]), np.float32)
        np.add.at(sums, data.labeled.labels, features)
        return _with_in_head(state, proxies=unit(jnp.asarray(sums))), {}

    def phases(self, state: State, data: TaskData) -> Sequence[Phase]:
        """The usual one for an adapter's first task, and otherwise none."""
        return super().phases(state, data) if self.adapts and data.task.index == 0 else []

    def loss(self, key: jax.Array, state: State, batches: Batches, task: Task) -> Loss:
        """The cross-entropy of scaled cosines to the task's proxies, on shifted views."""
        batch = batches["labeled"]
        padding = batch.images.shape[1] // 8
        views = augment.crop_and_flip(key, batch.pixels, padding=padding, flip=False)
        features = self._embed_in_parts(state, views)
        logits = losses.proxy_logits(features, state.params["head"]["proxies"])
        loss = losses.cross_entropy(logits, batch.labels, mask=batch.mask, class_mask=task.current)
        return loss, (state, {})

    def with_head(self, state: State, kernel: np.ndarray) -> State:
        """The state with these weights, `[d, C]`, as its head."""
        return _with_in_head(state, kernel=jnp.asarray(kernel, jnp.float32))

    def _embed_in_parts(self, state: State, views: jax.Array) -> jax.Array:
        """Keeps a gradient within a card's memory. It is the whole batch's in any case."""
        assert isinstance(self.backbone, Pretrained)
        if (most := self.backbone.images_at_once(len(views), gradients=True)) == len(views):
            return self.embed(state, views)
        one = jax.checkpoint(lambda view: self.embed(state, view[None])[0])
        return jax.lax.map(one, views, batch_size=most)


def _with_in_head(state: State, **arrays: jax.Array) -> State:
    return state.replace(params={**state.params, "head": state.params["head"] | arrays})
