"""LwF-MC (Li and Hoiem, 2017, in the form of Rebuffi et al., 2017), and LwF-MCMB with a memory.

Update: binary cross-entropy on independent sigmoids. An old class's target is the previous
network's sigmoid on the same view, for stored images too; any other class's is the one-hot label.

iCaRL's code averages over its 100 outputs at a rate of 2. We sum over the outputs at 0.02, which
is the same there and does not depend on the number of classes. That code also trains the outputs
of classes still to come, towards 0. Without `future_outputs` they are left out, which Adam needs:
it keeps lowering them at full speed, until a late class can no longer be learned.
"""

import dataclasses
from collections.abc import Sequence
from typing import ClassVar

import jax
import jax.numpy as jnp
import optax

from ocl_jax._arrays import masked_mean
from ocl_jax._options import MOST_REPEATS, option
from ocl_jax.data.tasks import Task, TaskData
from ocl_jax.methods.offline.base import OfflineMethod
from ocl_jax.methods.offline.exemplars import ExemplarMethod
from ocl_jax.methods.optimizers import Optimizer
from ocl_jax.methods.state import Batches, Figures, Loss, State, network


@dataclasses.dataclass(frozen=True, kw_only=True)
class LwFMC(OfflineMethod):
    """Learning without forgetting, with no stored image.

    Attributes:
        future_outputs: Train the outputs of future classes towards 0, as iCaRL's code does. The
            `fast` preset switches this off, since Adam lowers them so far that late classes cannot
            be learned.
    """

    trains_future_outputs: ClassVar[bool] = True
    refuses_recurring_classes: ClassVar[str] = "an old class's target comes from its teacher alone"

    # iCaRL's 2e-5, for a loss that is summed over the outputs where theirs is a mean over 100.
    optimizer = Optimizer(momentum=0.9, weight_decay=2e-3)
    learning_rate: float = option(0.02, low=0)
    epochs: int = option(70, low=1, high=MOST_REPEATS)
    drops: tuple[float, ...] = (0.7, 0.9)
    drop_factor: float = option(0.2, above=0, high=1)
    future_outputs: bool = True

    def init(self, key: jax.Array, image_shape: Sequence[int]) -> State:
        """Makes the untrained state, with a place for the previous task's network."""
        state = super().init(key, image_shape)
        return state.keeping(teacher=network(state))

    def begin_task(self, key: jax.Array, state: State, data: TaskData) -> tuple[State, Figures]:
        """Freezes the network as the teacher."""
        return super().begin_task(key, state.keeping(teacher=network(state)), data)

    def loss(self, key: jax.Array, state: State, batches: Batches, task: Task) -> Loss:
        """Returns the binary cross-entropy to the teacher on old classes, else to the label."""
        batch, teacher = batches["labeled"], state.replace(**state.extras["teacher"])
        pixels = self.view(key, batch)
        targets = jnp.where(
            task.seen & ~task.current,
            jax.nn.sigmoid(self.logits(teacher, self.embed(teacher, pixels))),
            jax.nn.one_hot(batch.labels, self.num_classes),
        )
        features, state = self.forward(state, pixels, batch.mask)
        errors = optax.sigmoid_binary_cross_entropy(self.logits(state, features), targets)
        sums = errors.sum(1, where=task.seen | self.future_outputs)
        return masked_mean(sums, batch.mask), (state, {})


@dataclasses.dataclass(frozen=True, kw_only=True)
class LwFMCMB(LwFMC, ExemplarMethod):
    """LwF-MC on the new images shuffled with randomly chosen stored ones."""
