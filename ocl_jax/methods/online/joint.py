"""Joint: all tasks' labeled images, shuffled together and learned as one task.

Update: Single's. In Task-IL each row's softmax spans its own task. It is the upper bound, so it
makes four passes: in one, it would see each image less often than a method that replays.
"""

import dataclasses
from typing import ClassVar

from ocl_jax._options import MOST_REPEATS, option
from ocl_jax.methods.base import Method


@dataclasses.dataclass(frozen=True, kw_only=True)
class Joint(Method):
    """Training on all tasks at once."""

    merges_tasks: ClassVar[bool] = True
    beyond_protocol: ClassVar[tuple[str, ...]] = ("all tasks at once",)

    epochs: int = option(4, low=1, high=MOST_REPEATS)
