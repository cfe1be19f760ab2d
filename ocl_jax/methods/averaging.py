"""A moving average of any method's network, for everything but its training steps.

Between steps the state's own weights are the average, so evaluation, attacks and task boundaries
use it without knowing. The trained weights are swapped in for a chunk of steps, and out after it.
"""

import jax
import jax.numpy as jnp

from ocl_jax.methods.diagnostics import require_same_layout
from ocl_jax.methods.state import State


def swap_in(state: State) -> State:
    """Returns the state with the trained network in place of the average, ready for steps."""
    if (average := state.average) is None:
        return state
    mean = {name: getattr(state, name) for name in average.mean}
    require_same_layout(state.replace(**average.mean), state, "with averaging, the method")
    # What a task boundary has changed since, such as a new proxy, holds for both networks.
    trained = jax.tree.map(
        lambda now, then, own: jnp.where(now == then, own, now), mean, average.mean, average.trained
    )
    return state.replace(**trained, average=average.replace(mean=mean))


def averaged(state: State) -> State:
    """Returns the state with its average moved towards the trained network, after a step."""
    if (average := state.average) is None:
        return state
    trained = {name: getattr(state, name) for name in average.mean}
    # As in Adam's correction, the untrained network has no share.
    share = average.rate / (1 - (1 - average.rate) ** jnp.maximum(state.step, 1))
    mean = jax.tree.map(
        lambda old, new: (old + share * (new - old)).astype(old.dtype), average.mean, trained
    )
    return state.replace(average=average.replace(mean=mean))


def swap_out(state: State) -> State:
    """Returns the state with the average in place of the trained network, after some steps."""
    if (average := state.average) is None:
        return state
    trained = {name: getattr(state, name) for name in average.mean}
    return state.replace(**average.mean, average=average.replace(trained=trained))
