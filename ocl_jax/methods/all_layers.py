"""Features from a backbone's earlier layers as well as from its last.

With few labels the last layer fits little more than those images. The earlier ones still hold the
colours, the textures and their places that tell other images of a class from the rest.
"""

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from ocl_jax._arrays import join, unit
from ocl_jax.methods.moving_means import directions
from ocl_jax.methods.state import Network
from ocl_jax.models import layers, sharding

_LEAST = 1e-6  # Keeps the root's gradient finite, which attacks need.


@functools.partial(jax.jit, static_argnames=("backbone", "mirror"))
def features(backbone: nn.Module, network: Network, pixels: jax.Array, mirror: bool) -> jax.Array:
    """The backbone's own features and then a part for each of its maps, each part of length 1.

    A map's part is the root of each channel's mean over the upper and over the lower half. With
    `mirror`, the means also cover the mirror image. Only `resnet` and `fast` show maps, and only
    when trained from scratch.
    """
    variables = {"params": network["params"]["backbone"], "batch_stats": network["batch_stats"]}

    def pooled(x: jax.Array, mask: jax.Array) -> list[jax.Array]:
        last, shown = backbone.apply(variables, x, mask, False, mutable=[layers.MAPS])
        return [last, *map(_halves, jax.tree.leaves(shown))]

    def rows(x: jax.Array, mask: jax.Array) -> tuple[jax.Array, Any]:
        views = [pooled(view, mask) for view in ((x, x[:, :, ::-1]) if mirror else (x,))]
        last, *means = jax.tree.map(lambda *parts: sum(parts) / len(parts), *views)
        return join([unit(last), *(directions(jnp.sqrt(x + _LEAST)) for x in means)], -1), None

    return sharding.over_rows(rows, pixels, jnp.ones(len(pixels), bool))[0]


def _halves(activations: jax.Array) -> jax.Array:
    """`[H, W, N, C]` as `[N, 2 * C]`. An odd height's middle row is in both halves."""
    x, height = jax.nn.relu(layers.widen(activations)), len(activations)
    halves = x[: (height + 1) // 2], x[height // 2 :]
    return join([half.mean(layers.SPATIAL_AXES) for half in halves], -1)
