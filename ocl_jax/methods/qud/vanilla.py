"""CIL-QUD's own baselines: its training without the query, with the auxiliary head and without.

Update: CIL-QUD's, on as many images a step. The regulariser sees stored images in place of queried
ones, and the memory grows by the rows that the queried batch would have held (footnote 3).
"""

import dataclasses
import math
from collections.abc import Callable
from typing import ClassVar

import numpy as np

from ocl_jax._options import option
from ocl_jax.data import plans
from ocl_jax.data.tasks import TaskData
from ocl_jax.methods.qud.heads import TwoHeads
from ocl_jax.methods.state import State


@dataclasses.dataclass(frozen=True, kw_only=True)
class VanillaAuxiliary(TwoHeads):
    """The paper's "Baseline + Auxiliary Classifier"."""

    @property
    def stored_per_class(self) -> int:
        """The usual slots, and each class's share of the queried batch's, rounded up."""
        return self.memory_per_class + math.ceil(self.distilled_batch_size / self.num_classes)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Vanilla(VanillaAuxiliary):
    """The paper's "Vanilla Baseline": one head learns from both labeled batches.

    Attributes:
        sampling: How the two labeled batches are drawn: one of each kind, both class-balanced, or
            both at random.
    """

    heads: ClassVar[tuple[str, ...]] = ("primary",)

    sampling: str = option("both", choices=("both", "balanced", "random"))

    def plan(self, state: State, data: TaskData) -> Callable[[np.random.Generator], plans.Plan]:
        """CIL-QUD's plan; unless `sampling` is `both`, its two labeled batches are of one kind."""
        usual = super().plan(state, data)
        replaced = {"balanced": "random", "random": "balanced"}.get(self.sampling)

        def plan(rng: np.random.Generator) -> plans.Plan:
            columns = usual(rng)
            if replaced and "balanced" in columns:
                columns[replaced] = usual(rng)[self.sampling]
            return columns

        return plan
