"""CIL-QUD (Chen et al., 2022): class-incremental learning with queried unlabeled data.

Update: Eq. 3, as `heads.py` has it, distilling on the images that the anchors fetched. After each
task come new anchors and a new query for all classes, which serves CEM now and distillation in the
next task. Every run reports both heads, CEM, and each head with IL2M's correction.

The teacher is kept, and sees each fresh view. With `frozen_views` an image keeps one view for the
whole task, which gives the targets that the authors record.
"""

import dataclasses
import logging
from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from ocl_jax import augment
from ocl_jax._options import option
from ocl_jax.data.tasks import ImageSet, Task, TaskData
from ocl_jax.methods.inference import features_of
from ocl_jax.methods.offline import il2m
from ocl_jax.methods.qud.cem_readout import CEM
from ocl_jax.methods.qud.heads import AuxiliaryHead, Parts, TwoHeads
from ocl_jax.methods.qud.query import QueryMethod
from ocl_jax.methods.readout import Readout
from ocl_jax.methods.state import Batches, Figures, State


class _RectifiedPrimary(il2m.Rectified):
    head: ClassVar[str] = "primary"

    def scores(self, method: Any, state: State, features: jax.Array, task: Task) -> jax.Array:
        logits = method.logits(state, features, self.head)
        return il2m.rectify(logits, state.extras["il2m"][self.head], task)


class _RectifiedAuxiliary(_RectifiedPrimary):
    name, title, head = "auxiliary_il2m", "Auxiliary head + IL2M", "auxiliary"


READOUTS = (Readout(), AuxiliaryHead(), CEM(), _RectifiedPrimary(), _RectifiedAuxiliary())


@dataclasses.dataclass(frozen=True, kw_only=True)
class CILQUD(TwoHeads, QueryMethod):
    """CIL-QUD: class-incremental learning that distils on queried unlabeled images.

    Attributes:
        frozen_views: Keep one view of each queried image for a whole task.
        neighbors: The number of nearest neighbours that vote for a task in CEM, the paper's
            classifier ensemble.
        readout: The readout that `acc` and the other metrics describe.
    """

    frozen_views: bool = False
    neighbors: int = option(50, low=1, high=10**6)
    readout: str = option("primary", choices=[readout.name for readout in READOUTS])

    def init(self, key: jax.Array, image_shape: Sequence[int]) -> State:
        """Makes the untrained state, with CEM's bank, IL2M's statistics and any frozen views."""
        state = super().init(key, image_shape)
        queried, size = state.extras["queried"], len(state.params["head"]["primary"]["kernel"])
        entries = len(queried) + queried.size
        return state.keeping(
            bank={
                "features": jnp.zeros((entries, size)),
                "tasks": jnp.full(entries, -1, jnp.int32),
            },
            il2m={head: il2m.no_statistics(self.num_classes) for head in self.heads},
            view_draws=jnp.zeros((queried.size if self.frozen_views else 0, 3)),
        )

    def check(self, tasks: Sequence[TaskData]) -> None:
        """Refuses tasks that cannot be learned, and warns if CEM has too many voters for a task."""
        super().check(tasks)
        fewest = min(int(data.task.current.sum()) for data in tasks)
        entries = fewest * (self.stored_per_class + self.queried_per_class)
        if self.neighbors > entries:
            logging.getLogger(__name__).warning(
                "Warning: CEM has %d voters, but a task has only %d anchors and queried images, so "
                "its accuracy will be poor; try --config.method.neighbors=%d.",
                *(self.neighbors, entries, max(entries // 5, 1)),
            )

    @property
    def main_readout(self) -> str:
        """The name of the readout that predicts, which the field `readout` chooses."""
        return self.readout

    def own_readouts(self) -> Sequence[Readout]:
        """Lists both heads, CEM, and both heads with IL2M's correction."""
        return READOUTS

    def views(self, key: jax.Array, state: State, batches: Batches) -> Parts:
        """Returns a random view of each batch, by the batch's name.

        With `frozen_views`, a queried image's label chooses its fixed view.
        """
        views = super().views(key, state, batches)
        if self.frozen_views and "distilled" in batches:
            batch = batches["distilled"]
            draws = state.extras["view_draws"][batch.labels]
            views["distilled"] = augment.drawn_crop_and_flip(
                draws, batch.pixels, self.crop_padding, self.flip
            )
        return views

    def begin_task(self, key: jax.Array, state: State, data: TaskData) -> tuple[State, Figures]:
        """Freezes the teacher and any views, and reports how many images are distilled on."""
        state, figures = super().begin_task(key, state, data)
        state = state.keeping(view_draws=jax.random.uniform(key, state.extras["view_draws"].shape))
        return state, {**figures, "queried_images": len(self.distilled_images(state, data))}

    def distilled_images(self, state: State, data: TaskData) -> ImageSet:
        """Returns the pool's images that the earlier classes' anchors fetched."""
        return self.queried_images(state, data, data.task.seen & ~data.task.current)

    def end_task(self, key: jax.Array, state: State, data: TaskData) -> State:
        """Picks the model and the anchors, queries the pool, and measures IL2M's statistics."""
        anchor_key, query_key = jax.random.split(key)
        state = super().end_task(anchor_key, state, data)
        found, own = self.run_query(query_key, state, data)
        tasks = np.where(data.task.seen, data.task.class_tasks, -1).repeat(self.stored_per_class)
        bank = {
            "features": jnp.concatenate([own, found.features.reshape(-1, own.shape[1])]),
            "tasks": jnp.concatenate(
                [tasks, jnp.where(found.rows < 0, -1, tasks[:, None]).ravel()]
            ),
        }
        labeled = self.training_images(state, data)
        features, statistics = features_of(self, state, labeled), {}
        for head, earlier in state.extras["il2m"].items():
            logits = np.asarray(self.logits(state, jnp.asarray(features), head))
            statistics[head] = il2m.measure(earlier, logits, labeled.labels, data.task)
        return state.keeping(queried=found.rows, bank=bank, il2m=statistics)
