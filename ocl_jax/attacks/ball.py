"""The set of images that an attack may return."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from ocl_jax import _checks


def projection(images: jax.Array, epsilon: float | jax.Array) -> Callable[[jax.Array], jax.Array]:
    """Returns the map to the nearest images that lie within `epsilon` of `images`, and in [0, 1].

    A pixel that is outside [0, 1] already is only kept within `epsilon`.
    """
    epsilon, inside = distance("epsilon", epsilon, images), _checks.is_pixel(images)
    low, high = (
        jnp.where(inside, jnp.clip(x, 0, 1), x) for x in (images - epsilon, images + epsilon)
    )
    return lambda x: jnp.clip(x, low, high)


def distance(name: str, value: float | jax.Array, images: jax.Array) -> float | jax.Array:
    """Checks a distance between pixels: one number, or an array that broadcasts to the images."""
    sizes = zip(reversed(jnp.shape(value)), reversed(images.shape), strict=False)
    if jnp.ndim(value) > images.ndim or any(own not in (1, size) for own, size in sizes):
        raise ValueError(f"{name} has shape {jnp.shape(value)}, unlike images of {images.shape}")
    return _checks.within(name, value, 0, 1, example="8 / 255")


def uphill(gradient: jax.Array) -> jax.Array:
    """Returns the gradient's sign, and 0 for a pixel whose gradient is NaN."""
    return jnp.where(jnp.isnan(gradient), 0, jnp.sign(gradient))


def per_image(values: jax.Array, images: jax.Array) -> jax.Array:
    """Reshapes `[N]` to broadcast against `[N, ...]`."""
    return values.reshape(-1, *[1] * (images.ndim - 1))


def choose(condition: jax.Array, new: jax.Array, old: jax.Array) -> jax.Array:
    """Returns each image of `new` where the `[N]` condition holds, and else that of `old`."""
    return jnp.where(per_image(condition, new), new, old)
