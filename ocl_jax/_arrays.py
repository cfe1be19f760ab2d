"""Masked and normalised array arithmetic that stays finite, in value and in gradient."""

import jax
import jax.numpy as jnp

# Stands in for minus infinity, which would give NaN in `0 * log(0)`.
MASKED = -1e9


def full_mask(mask: jax.Array | None, length: int) -> jax.Array:
    """The mask as booleans, or all true when there is none."""
    return jnp.ones(length, bool) if mask is None else jnp.asarray(mask, bool)


def zero_masked_rows(x: jax.Array, mask: jax.Array) -> jax.Array:
    """Clears the masked rows of `[N, d]`, so that not even a NaN there reaches a gradient."""
    return jnp.where(mask[:, None], x, 0)


def masked_mean(values: jax.Array, mask: jax.Array) -> jax.Array:
    """The mean of the values under the mask, and 0 if there are none."""
    return jnp.where(mask, values, 0).sum() / jnp.maximum(mask.sum(), 1)


def unit(x: jax.Array) -> jax.Array:
    """Scales the last axis to length 1, in float32. A zero vector stays zero, with no gradient."""
    x = jnp.asarray(x, jnp.float32)
    squared = (x * x).sum(-1, keepdims=True)
    nonzero = ~(squared <= 1e-24)  # True for NaN, which must not be hidden.
    return jnp.where(nonzero, x * jax.lax.rsqrt(jnp.where(nonzero, squared, 1)), 0)


def cosine(a: jax.Array, b: jax.Array) -> jax.Array:
    """The cosine of every row of `[N, d]` with every row of `[M, d]`, as `[N, M]`."""
    return unit(a) @ unit(b).T
