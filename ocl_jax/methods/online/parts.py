"""Pieces that several of the online baselines share."""

import jax
import jax.numpy as jnp

from ocl_jax._arrays import stack
from ocl_jax.data.tasks import Batch, Task
from ocl_jax.methods import views
from ocl_jax.methods.replay import ReplayMethod
from ocl_jax.methods.state import Batches, State


def entropy_of_mean(distributions: jax.Array, mask: jax.Array) -> jax.Array:
    """Returns the entropy of the mean of `[N, C]` over its real rows, and 0 if there are none."""
    mean = jnp.where(mask[:, None], distributions, 0).sum(0) / jnp.maximum(mask.sum(), 1)
    return -(mean * jnp.log(mean + 1e-12)).sum()


def random_order(key: jax.Array, mask: jax.Array) -> jax.Array:
    """Returns `[N]`: the real rows' positions in random order, and then the padding's."""
    return jnp.argsort(jnp.where(mask, jax.random.uniform(key, mask.shape), 2))


def all_rows(
    key: jax.Array, method: ReplayMethod, state: State, batches: Batches, task: Task
) -> tuple[Batch, Batch]:
    """Returns a batch of the incoming and replayed images, and one with any unlabeled ones too."""
    labeled = Batch.join([batches["labeled"], method.replay(key, state, task)])
    return labeled, Batch.join([labeled, *filter(None, [batches.get("unlabeled")])])


def two_views(
    key: jax.Array, method: ReplayMethod, state: State, batch: Batch, flip: bool
) -> tuple[jax.Array, State]:
    """Returns the features `[2, N, d]` of two weak views, each from its own pass, and the state."""
    features = []
    for view_key in jax.random.split(key):  # A compiled loop would copy every activation.
        view, state = method.forward(state, views.weak(view_key, batch.pixels, flip), batch.mask)
        features.append(view)
    return stack(features), state
