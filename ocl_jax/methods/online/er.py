"""Experience replay (Chaudhry et al., 2019).

Update: one step on the mean cross-entropy of the incoming and the replayed images, in one forward
pass. In Task-IL each row's softmax spans its own task.
"""

import dataclasses

import jax

from ocl_jax.data.tasks import Batch, Task
from ocl_jax.methods.replay import ReplayMethod
from ocl_jax.methods.state import Batches, Loss, State


@dataclasses.dataclass(frozen=True, kw_only=True)
class ER(ReplayMethod):
    """Experience replay."""

    def loss(self, key: jax.Array, state: State, batches: Batches, task: Task) -> Loss:
        """Returns the cross-entropy on the incoming batch joined with a replayed one."""
        both = Batch.join([batches["labeled"], self.replay(key, state, task)])
        return super().loss(key, state, {"labeled": both}, task)
