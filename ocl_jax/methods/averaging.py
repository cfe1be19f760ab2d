"""A moving average of any method's network, for everything but its training steps.

Between steps the state's own weights are the average, so evaluation, attacks and task boundaries
use it without knowing. A step swaps the trained weights in, and then out again.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from flax import struct

if TYPE_CHECKING:
    from ocl_jax.methods.base import Network, Scalars, State


class Average(struct.PyTreeNode):
    """What averaging adds to a state.

    Attributes:
        trained: The network that the optimiser moves.
        mean: The average, as the last step left it.
        rate: The share of the newest network in it, in the long run.
    """

    trained: "Network"
    mean: "Network"
    rate: jax.Array


def averaged_step(
    step: Callable[..., tuple["State", "Scalars"]], key: jax.Array, state: "State", *rest: Any
) -> tuple["State", "Scalars"]:
    """Calls a function like `Method.step`, on the trained network if the state has an average."""
    if (average := state.average) is None:
        return step(key, state, *rest)
    mean = {name: getattr(state, name) for name in average.mean}
    # What a task boundary has changed since, such as a new proxy, holds for both networks.
    trained = jax.tree.map(
        lambda now, then, own: jnp.where(now == then, own, now), mean, average.mean, average.trained
    )
    state, scalars = step(key, state.replace(**trained, average=average.replace(mean=mean)), *rest)
    trained = {name: getattr(state, name) for name in mean}
    # As in Adam's correction, the untrained network has no share.
    share = average.rate / (1 - (1 - average.rate) ** jnp.maximum(state.step, 1))
    mean = jax.tree.map(
        lambda old, new: (old + share * (new - old)).astype(old.dtype), mean, trained
    )
    return state.replace(**mean, average=average.replace(trained=trained, mean=mean)), scalars
