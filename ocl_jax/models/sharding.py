"""Splits a backbone's rows among the devices of a run. Everything else is the same on each.

The compiler adds the sums across devices, for gradients and for norm statistics, so any backbone
and any loss give what they give on one device.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

AXIS = "ocl_jax_rows"


def device_count() -> int:
    """How many devices share the rows. It is 1 outside a run, whatever the caller's own mesh."""
    return int(jax.sharding.get_abstract_mesh().shape.get(AXIS, 1))


def over_rows(
    function: Callable[[jax.Array, jax.Array], tuple[Any, Any]],
    pixels: jax.Array,
    mask: jax.Array,
) -> tuple[jax.Array, Any]:
    """Calls `function(pixels, mask)`, which returns features and anything else, in equal shares."""
    if device_count() == 1:
        return function(pixels, mask)

    def share(x: jax.Array) -> jax.Array:
        padding = [(0, -len(x) % device_count())] + [(0, 0)] * (x.ndim - 1)
        return jax.lax.with_sharding_constraint(jnp.pad(x, padding), PartitionSpec(AXIS))

    features, rest = function(share(whole(pixels)), share(whole(mask)))
    return whole(share(features))[: len(pixels)], rest


def paced(result: Any) -> Any:
    """Waits for a result if several CPU devices share the work, and returns it.

    JAX 0.10's CPU runtime runs programs on a pool of as few as one thread a device.
    With 32 programs in flight, the next launch blocks one of those threads, and a program that
    exchanges rows then waits for ever for its other part.
    """
    is_at_risk = device_count() > 1 and jax.default_backend() == "cpu"
    return jax.block_until_ready(result) if is_at_risk else result


def whole(tree: Any) -> Any:
    """Gives every device all of each array."""
    if device_count() == 1:
        return tree
    return jax.lax.with_sharding_constraint(tree, PartitionSpec())
