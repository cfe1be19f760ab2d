"""VR-MCL, variance-reduced meta continual learning (Wu et al., 2024).

Update: the weights take `inner_steps` steps on parts of the incoming batch, each weight at its own
learned rate. The meta loss is the mean, over those steps, of the loss on the incoming and replayed
images, and is differentiated through them. With g its gradient now, and g' its gradient at the
previous weights on the same images, the step is along m = g + `momentum` * (m - g').

Departures: the running statistics come from one plain pass an update, not two. In Task-IL each
row's softmax spans its own task.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import optax
from optax.projections import projection_l2_ball as clip_norm

from ocl_jax import losses
from ocl_jax._options import MOST_REPEATS, option
from ocl_jax.data.tasks import Batch, Task, TaskData
from ocl_jax.methods.online.parts import random_order
from ocl_jax.methods.replay import ReplayMethod
from ocl_jax.methods.state import Batches, Figures, Scalars, State


@dataclasses.dataclass(frozen=True, kw_only=True)
class VRMCL(ReplayMethod):
    """Variance-reduced meta-continual learning.

    Attributes:
        momentum: The momentum of the variance reduction (r in the paper).
        inner_steps: The number of inner steps on each batch.
        inner_rate: The first learning rate of the inner steps.
        inner_rate_step: The rate at which the inner learning rates are themselves learned.
        replay_weight: The weight of the replayed images in the meta loss.
    """

    beyond_protocol: ClassVar[tuple[str, ...]] = ("task boundaries",)
    refuses_add_ons: ClassVar[str] = "its step follows a meta-gradient, not the gradient of a loss"

    learning_rate: float = option(0.35, low=0)
    momentum: float = option(0.15, low=0, high=1)
    inner_steps: int = option(2, low=1, high=MOST_REPEATS)
    inner_rate: float = option(0.1, low=0)
    inner_rate_step: float = option(0.25, low=0)
    replay_weight: float = option(0.5, low=0)

    def init(self, key: jax.Array, image_shape: Sequence[int]) -> State:
        """Makes the untrained state, with inner rates, previous weights and a gradient estimate."""
        state = super().init(key, image_shape)
        return state.keeping(
            rates=optax.tree.full_like(state.params, self.inner_rate),
            previous=state.params,
            direction=optax.tree.zeros_like(state.params),
            started=jnp.bool_(False),
        )

    def begin_task(self, key: jax.Array, state: State, data: TaskData) -> tuple[State, Figures]:
        """Forgets the previous weights, but keeps the gradient estimate and the inner rates."""
        return state.keeping(previous=state.params), {}

    def update(
        self,
        key: jax.Array,
        state: State,
        batches: Batches,
        task: Task,
        learning_rate: jax.Array | float,
        axis_name: str | None = None,
    ) -> tuple[State, Scalars]:
        """Steps the weights and the inner rates."""
        replay_key, order_key = jax.random.split(key)
        incoming, kept = batches["labeled"], state.extras
        query = Batch.join([incoming, self.replay(replay_key, state, task)])
        chunks = _deal(order_key, incoming, self.inner_steps)

        def logits(params: Any, batch: Batch) -> jax.Array:
            at = state.replace(params=params)
            return self.logits(at, self.forward(at, batch.pixels, batch.mask)[0])

        def inner(params: Any, chunk: Batch) -> jax.Array:
            z = logits(params, chunk)
            return losses.cross_entropy(z, chunk.labels, mask=chunk.mask, class_mask=task.current)

        def outer(params: Any) -> jax.Array:
            return self.query_loss(logits(params, query), query, len(incoming.mask), task)

        differentiate = jax.value_and_grad(meta_loss, (0, 1))
        values, grads = jax.lax.map(
            lambda params: differentiate(params, kept["rates"], chunks, inner, outer),
            jax.tree.map(lambda *x: jnp.stack(x), state.params, kept["previous"]),
        )
        stats = self.forward(state, query.pixels, query.mask)[1].batch_stats
        if axis_name is not None:
            values, grads, stats = jax.lax.pmean((values, grads, stats), axis_name)
        (now, rates_now), (before, rates_before) = (
            jax.tree.map(lambda x, i=i: x[i], grads) for i in range(2)
        )
        correction = optax.tree.sub(kept["direction"], clip_norm(before))
        direction = optax.tree.add_scale(
            clip_norm(now), self.momentum * kept["started"], correction
        )
        rate_grads = clip_norm(optax.tree.add(clip_norm(rates_now), rates_before))
        state = state.replace(batch_stats=stats).keeping(
            rates=optax.tree.add_scale(kept["rates"], -self.inner_rate_step, rate_grads),
            previous=state.params,
            direction=direction,
            started=jnp.bool_(True),
        )
        return self.descend(state, direction, learning_rate), {"loss": values[0]}

    def query_loss(self, logits: jax.Array, query: Batch, incoming: int, task: Task) -> jax.Array:
        """Returns the meta loss's cross-entropy on a batch of incoming and replayed images.

        The first `incoming` rows compete with no past class, and the rest with no future one.
        """
        new, own = jnp.arange(len(logits)) < incoming, self.class_mask(query.labels, task)
        total = jnp.float32(0)
        for rows, classes, weight in (
            (new & query.mask, task.current | ~task.seen, 1),
            (~new & query.mask, task.seen, self.replay_weight),
        ):
            mean = losses.cross_entropy(logits, query.labels, mask=rows, class_mask=own & classes)
            total += weight * rows.sum() * mean
        return total / jnp.maximum(query.mask.sum(), 1)


def meta_loss(
    params: Any,
    rates: Any,
    chunks: Any,
    inner: Callable[[Any, Any], jax.Array],
    outer: Callable[[Any], jax.Array],
) -> jax.Array:
    """Returns the mean of `outer` after each step on `inner`, whose gradient is clipped to ±1."""

    def adapt(params: Any, chunk: Any) -> tuple[Any, jax.Array]:
        grads = jax.grad(inner)(params, chunk)
        params = jax.tree.map(lambda x, a, g: x - a * jnp.clip(g, -1, 1), params, rates, grads)
        return params, outer(params)

    return jax.lax.scan(adapt, params, chunks)[1].mean()


def _deal(key: jax.Array, batch: Batch, count: int) -> Batch:
    """Deals the real rows out to `count` chunks in random order, and pads them."""
    size = -(-len(batch.mask) // count)
    order = random_order(key, batch.mask)

    def deal(x: jax.Array) -> jax.Array:
        padded = jnp.pad(x[order], [(0, size * count - len(x))] + [(0, 0)] * (x.ndim - 1))
        return padded.reshape(size, count, *x.shape[1:]).swapaxes(0, 1)

    return jax.tree.map(deal, batch)
