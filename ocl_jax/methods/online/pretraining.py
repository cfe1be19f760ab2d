"""SimCLR on the whole unlabeled pool before the first task, as OpenACL gives AutoNovel and FACT."""

import dataclasses
import math
from collections.abc import Sequence
from typing import ClassVar

import jax
import numpy as np

from ocl_jax._options import MOST_IN_A_BATCH, MOST_REPEATS, option
from ocl_jax._text import counted
from ocl_jax.data import plans
from ocl_jax.data.tasks import Task, TaskData
from ocl_jax.errors import UserError
from ocl_jax.methods.add_ons import AddOn, simclr
from ocl_jax.methods.base import Phase
from ocl_jax.methods.replay import ReplayMethod
from ocl_jax.methods.state import Batches, Loss, Scalars, State


@dataclasses.dataclass(frozen=True, kw_only=True)
class PretrainedMethod(ReplayMethod):
    """A replay method whose backbone is first trained by SimCLR on the whole unlabeled pool.

    Attributes:
        pretraining_epochs: The number of epochs of SimCLR. 0 leaves the pre-training out.
        pretraining_batch_size: The batch size of SimCLR.
        pretraining_rate: SimCLR's first learning rate, which falls to 0.
        pretraining_temperature: The temperature of SimCLR's loss.
        pretraining_crop_area: The smallest share of an image that SimCLR's crops keep.
        flip: Mirror half of the augmented views.
    """

    uses_unlabeled: ClassVar[bool] = True

    pretraining_epochs: int = option(1, low=0, high=MOST_REPEATS)
    pretraining_batch_size: int = option(64, low=2, high=MOST_IN_A_BATCH)
    pretraining_rate: float = option(0.05, low=0)
    pretraining_temperature: float = option(0.1, above=0)
    pretraining_crop_area: float = option(0.08, above=0, high=1)
    flip: bool = True

    def disclosures(self) -> list[str]:
        """Lists what is beyond the protocol, such as pre-training on images of later tasks."""
        epochs = counted(self.pretraining_epochs, "epoch")
        note = f"{epochs} of SimCLR pre-training on the whole pool"
        return super().disclosures() + ([note] if self.pretraining_epochs else [])

    def check(self, tasks: Sequence[TaskData]) -> None:
        """Refuses pre-training without a pool."""
        if self.pretraining_epochs and not len(tasks[0].pool):
            raise UserError(
                "there are no unlabeled images to pre-train on; "
                "set --config.method.pretraining_epochs=0"
            )

    def phases(self, state: State, data: TaskData) -> Sequence[Phase]:
        """Lists a task's phases, of which the first task's begin with SimCLR pre-training."""
        if data.task.index or not self.pretraining_epochs:
            return super().phases(state, data)
        size, epochs = self.pretraining_batch_size, self.pretraining_epochs

        def plan(rng: np.random.Generator) -> plans.Plan:
            return {"pool": plans.shuffled(rng, data.pool, size, math.ceil(len(data.pool) / size))}

        def rates(done: np.ndarray) -> np.ndarray:
            return self.pretraining_rate * (1 - done / epochs)

        first = Phase(step=self.pretrain, plan=plan, epochs=epochs, learning_rates=rates)
        return [first, *super().phases(state, data)]

    def pretrain(
        self, key: jax.Array, state: State, batches: Batches, task: Task, rate: jax.Array | float
    ) -> tuple[State, Scalars]:
        """Takes one step of SimCLR on an unlabeled batch."""
        settings = AddOn(
            temperature=self.pretraining_temperature,
            crop_area=self.pretraining_crop_area,
            flip=self.flip,
        )

        def loss(key: jax.Array, state: State, batches: Batches, task: Task) -> Loss:
            value, state = simclr(key, settings, self, state, batches["pool"])
            return value, (state, {})

        grads, state, scalars = self.gradient(loss, key, state, batches, task)
        return self.descend(state, grads, rate).replace(step=state.step + 1), scalars
