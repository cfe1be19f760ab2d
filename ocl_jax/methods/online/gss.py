"""GSS-Greedy, gradient-based sample selection (Aljundi et al., 2019). Class-IL only.

Update: one descent on the incoming batch, then another on a replayed one. An image's score is the
largest cosine of its gradient with those of some stored batches, so high means redundant. Once the
memory is full, a batch gets in only if its own score is negative. Each of its images then draws a
slot, in proportion to the slots' scores above the lowest, and takes it with probability
(s + 1) / (s + 1 + s' + 1), where s is the slot's score and s' its own.

Departure: each replayed batch is drawn afresh, not cut from one shuffle of the memory.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from ocl_jax import losses, memory
from ocl_jax._arrays import join, unit
from ocl_jax._options import MOST_IN_A_BATCH, MOST_REPEATS, option
from ocl_jax.data.tasks import Batch, Task
from ocl_jax.methods.replay import ReplayMethod
from ocl_jax.methods.state import Batches, Scalars, State

_FIRST_SCORE = 0.1


@dataclasses.dataclass(frozen=True, kw_only=True)
class GSS(ReplayMethod):
    """Gradient-based sample selection, in its greedy form.

    `extras["replaced"]` counts the places in the memory that were taken over.

    Attributes:
        reference_batches: The number of stored batches with whose gradients a new image's gradient
            is compared.
        reference_size: The number of images in each of those batches.
    """

    settings: ClassVar[tuple[str, ...]] = ("class_il",)

    reference_batches: int = option(10, low=1, high=MOST_REPEATS)
    reference_size: int = option(10, low=1, high=MOST_IN_A_BATCH)

    def init(self, key: jax.Array, image_shape: Sequence[int]) -> State:
        """Makes the untrained state, whose memory stores a score with each image."""
        state = self.also_storing(super().init(key, image_shape), scores=jnp.float32(0))
        return state.keeping(replaced=jnp.int32(0))

    def update(
        self,
        key: jax.Array,
        state: State,
        batches: Batches,
        task: Task,
        learning_rate: jax.Array | float,
        axis_name: str | None = None,
    ) -> tuple[State, Scalars]:
        """Descends on the incoming batch with any add-on, and then on a replayed batch."""
        key, replay_key = jax.random.split(key)
        state, scalars = super().update(key, state, batches, task, learning_rate, axis_name)
        replayed = {"labeled": self.replay(replay_key, state, task)}
        grads, state, second = self.gradient(self.loss, key, state, replayed, task, axis_name)
        scalars |= {"replay_loss": second["loss"], "replaced": 1.0 * state.extras["replaced"]}
        return self.descend(state, grads, learning_rate), scalars

    def store(
        self, key: jax.Array, state: State, items: dict[str, Any], mask: jax.Array, task: Task
    ) -> State:
        """Appends a batch to the memory while there is room, then replaces redundant images."""
        assert state.memory is not None
        old, (score_key, slot_key) = state.memory, jax.random.split(key)
        scores, whole = self.score(score_key, state, Batch(items["images"], items["labels"], mask))
        items = {**items, "scores": jnp.where(old.filled.any(), scores, _FIRST_SCORE)}
        fits = mask & (jnp.cumsum(mask) <= (~old.filled).sum())
        new = memory.add_to_ring(old, items, 0, mask=fits)
        slots, wins = contest(slot_key, old.items["scores"], scores)
        wins &= mask & old.filled.all() & (whole < 0)
        slots = jnp.where(wins, slots, self.memory_size)
        items = jax.tree.map(lambda x, y: x.at[slots].set(y, mode="drop"), new.items, items)
        state = state.keeping(replaced=state.extras["replaced"] + wins.sum())
        return state.replace(memory=new.replace(items=items))

    def score(self, key: jax.Array, state: State, batch: Batch) -> tuple[jax.Array, jax.Array]:
        """Returns each image's redundancy score `[N]`, and the whole batch's, in inference mode."""
        assert state.memory is not None

        def gradient(batch: Batch) -> jax.Array:
            def loss(params: Any) -> jax.Array:
                at = state.replace(params=params)
                logits = self.logits(at, self.embed(at, batch.pixels))
                return losses.cross_entropy(logits, batch.labels, mask=batch.mask)

            return ravel_pytree(jax.grad(loss)(state.params))[0]

        shape = self.reference_batches, self.reference_size
        items, mask = memory.sample(key, state.memory, shape[0] * shape[1])
        drawn = Batch(items["images"], items["labels"], mask)
        drawn = jax.tree.map(lambda x: x.reshape(*shape, *x.shape[1:]), drawn)
        references = unit(jax.lax.map(gradient, drawn))
        own = jax.lax.map(gradient, jax.tree.map(lambda x: x[:, None], batch))
        cosines = unit(join([own, own.sum(0, keepdims=True)])) @ references.T
        scores = jnp.where(drawn.mask.any(1), cosines, -1).max(1)
        return scores[:-1], scores[-1]


def contest(key: jax.Array, stored: jax.Array, scores: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Draws a distinct slot for each incoming score, and says which of them win theirs."""
    slot_key, chance_key = jax.random.split(key)
    # The floor serves the case in which all scores are equal.
    ranks = jnp.log(stored - stored.min() + 1e-30) + jax.random.gumbel(slot_key, stored.shape)
    ranks = jnp.pad(ranks, (0, max(len(scores) - len(stored), 0)), constant_values=-jnp.inf)
    slots = jax.lax.top_k(ranks, len(scores))[1]
    chance = jax.random.uniform(chance_key, scores.shape) * (stored[slots] + scores + 2)
    return slots, (slots < len(stored)) & (chance < stored[slots] + 1)
