"""What a step takes and returns: the state that a method has learned, batches and scalars."""

from collections.abc import Mapping
from typing import Any

import jax
import optax
from flax import struct

from ocl_jax.data.tasks import Batch
from ocl_jax.memory import Memory

Batches = Mapping[str, Batch]
Scalars = dict[str, jax.Array]
Figures = dict[str, float | None]
Network = dict[str, Any]


class Average(struct.PyTreeNode):
    """What averaging adds to a state.

    Attributes:
        trained: The network that the optimiser moves.
        mean: The average, as the last step left it.
        rate: The share of the newest network in it, in the long run.
    """

    trained: Network
    mean: Network
    rate: jax.Array


class State(struct.PyTreeNode):
    """Everything that a method has learned. It is complete without the data it came from.

    Attributes:
        step: How many batches have been trained on.
        params: Trained arrays: `"backbone"` and `"head"`.
        batch_stats: The backbone's running statistics.
        opt_state: The optimiser's state.
        memory: The replay memory, if the method has one.
        extras: Whatever else the method keeps. Its shapes must not change.
        average: With `averaging`, the trained network; `params` and `batch_stats` are then its
            average, except within a step.
        class_means: With `class_means`, `[C, d]`.
        discriminant: With `discriminant`, `[d + 1, C]`: its weights, then its biases.
    """

    step: jax.Array
    params: dict[str, Any]
    batch_stats: Any
    opt_state: optax.OptState
    memory: Memory | None
    extras: dict[str, Any]
    average: Average | None = None
    class_means: jax.Array | None = None
    discriminant: jax.Array | None = None

    def keeping(self, **extras: Any) -> "State":
        """Returns this state with entries of `extras` added or replaced."""
        return self.replace(extras={**self.extras, **extras})


Loss = tuple[jax.Array, tuple[State, Scalars]]
"""The value to differentiate, the state after the forward pass, and values to log."""


def network(state: State) -> Network:
    """Returns a state's weights and norm statistics, as arguments for `state.replace`."""
    return {"params": state.params, "batch_stats": state.batch_stats}
