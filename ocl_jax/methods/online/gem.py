"""Gradient episodic memory (Lopez-Paz and Ranzato, 2017).

Update: the incoming batch's gradient g, projected so that it raises no earlier task's loss. The
rows of G are the gradients on each earlier task's whole memory. If Gg has a negative entry, the
step is along g + G'v, where v minimises v'(GG' + ridge I)v / 2 + (Gg)'v over v >= margin.

Departures: the dual is solved in float32 by coordinate descent, whose residual is logged. In
Class-IL too, each task has a ring with an equal share of the memory.
"""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from ocl_jax._arrays import exact_product
from ocl_jax._options import option
from ocl_jax.data.tasks import Batch, Task
from ocl_jax.methods.replay import ReplayMethod
from ocl_jax.methods.state import Batches, Scalars, State

_SWEEPS, _TOLERANCE = 2000, 1e-5
_SWEEPS_A_TURN = 10  # A GPU's host waits each time that the solver asks whether it is done.


@dataclasses.dataclass(frozen=True, kw_only=True)
class GEM(ReplayMethod):
    """Gradient episodic memory.

    It reads its whole memory in each step, so `replay_size` and `replay_current_task` have no
    effect.

    Attributes:
        margin: The lower bound on the projection's dual variables.
        ridge: Added to the diagonal of the projection's matrix.
    """

    beyond_protocol: ClassVar[tuple[str, ...]] = ("task boundaries", "its whole memory in a step")

    margin: float = option(0.5, low=0)
    ridge: float = option(1e-3, above=0)

    @property
    def ring_for_each_task(self) -> bool:
        """Always true, since GEM needs each task's own memory in Class-IL too."""
        return True

    def update(
        self,
        key: jax.Array,
        state: State,
        batches: Batches,
        task: Task,
        learning_rate: jax.Array | float,
        axis_name: str | None = None,
    ) -> tuple[State, Scalars]:
        """Descends along the projected gradient, which includes any add-on's."""
        assert state.memory is not None
        memory, size = state.memory, self.memory_size // self.num_tasks
        stored = Batch(memory.items["images"], memory.items["labels"], memory.filled)

        def add_row(k: jax.Array, carry: tuple[jax.Array, Any]) -> tuple[jax.Array, Any]:
            rows, before = carry[0], state.replace(batch_stats=carry[1])
            ring = jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, k * size, size), stored)
            ring = self._augmented(jax.random.fold_in(key, k), ring)
            grads, after, _ = self.gradient(self.loss, key, before, {"labeled": ring}, task)
            return rows.at[k].set(ravel_pytree(grads)[0]), after.batch_stats

        weights, unravel = ravel_pytree(state.params)
        rows = jnp.zeros((max(self.num_tasks - 1, 1), len(weights)))
        rows, stats = jax.lax.fori_loop(0, task.index, add_row, (rows, state.batch_stats))
        state = state.replace(batch_stats=stats)
        grads, state, scalars = self.gradient(self.objective, key, state, batches, task, axis_name)
        gradient, figures = project(ravel_pytree(grads)[0], rows, self.margin, self.ridge)
        return self.descend(state, unravel(gradient), learning_rate), scalars | figures


def project(
    gradient: jax.Array, rows: jax.Array, margin: float, ridge: float
) -> tuple[jax.Array, Scalars]:
    """Returns GEM's projection of a gradient `[P]` against rows `[K, P]`, and values to log.

    A zero row constrains nothing.
    """
    overlaps = exact_product(rows, gradient)

    def solve() -> tuple[jax.Array, jax.Array]:
        gram = exact_product(rows, rows.T) + ridge * jnp.eye(len(rows))
        dual, residual = _solve_dual(gram, overlaps, margin)
        return gradient + exact_product(dual, rows), residual

    violated = (overlaps < 0).any()
    projected, residual = jax.lax.cond(violated, solve, lambda: (gradient, jnp.float32(0)))
    return projected, {"projected": violated.astype(jnp.float32), "dual_residual": residual}


def _solve_dual(gram: jax.Array, linear: jax.Array, low: float) -> tuple[jax.Array, jax.Array]:
    """Returns the `v >= low` that minimises GEM's dual, and the largest move that is left."""

    def best(v: jax.Array) -> jax.Array:
        return jnp.maximum(v - ((gram * v).sum(1) + linear) / jnp.diag(gram), low)

    def improve(turn: jax.Array, v: jax.Array) -> jax.Array:
        return v.at[turn % len(v)].set(best(v)[turn % len(v)])

    def sweep(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        count, v = carry
        return count + _SWEEPS_A_TURN, jax.lax.fori_loop(0, _SWEEPS_A_TURN * len(v), improve, v)

    def residual(v: jax.Array) -> jax.Array:
        return jnp.abs(best(v) - v).max()

    start = jnp.int32(0), jnp.full_like(linear, low)
    _, v = jax.lax.while_loop(
        lambda c: (c[0] < _SWEEPS) & (residual(c[1]) > _TOLERANCE), sweep, start
    )
    return v, residual(v)
