"""Projected gradient descent (Madry et al., 2018)."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from ocl_jax import _checks
from ocl_jax.attacks.ball import distance, projection, uphill


def pgd(
    key: jax.Array,
    objective: Callable[[jax.Array], jax.Array],
    images: jax.Array,
    *,
    epsilon: float | jax.Array = 8 / 255,
    steps: int | jax.Array = 10,
    step_size: float | jax.Array | None = None,
) -> jax.Array:
    """Takes signed steps up a function of the images, and returns the last iterate.

    It always starts from uniform noise. A regulariser that compares a model with itself is at its
    minimum on the clean image, where the gradient is zero and an attack would never move.

    Args:
        key: A random key.
        objective: Maps images to a scalar, or to an array whose sum is maximised.
        images: Floats in [0, 1], of any shape.
        epsilon: The most that a pixel may change.
        steps: How many steps to take. May be traced.
        step_size: By default `epsilon / 4`, or `2.5 * epsilon / steps` with fewer than 10 steps.

    Returns:
        Images of the same shape. No gradient passes through them, to anything.

    Examples:
        >>> worst = pgd(jax.random.key(0), lambda x: x[0] - x[1], jnp.full(2, 0.5), epsilon=0.25)
        >>> worst.tolist()
        [0.75, 0.25]
    """
    images = jax.lax.stop_gradient(_checks.pixels(images))
    project = projection(images, epsilon)
    _checks.integers("steps", steps)
    _checks.within("steps", steps, 0)
    if step_size is None:
        step_size = default_step_size(epsilon, steps)
    else:
        step_size = distance("step_size", step_size, images)
    # Cuts off the weights that `objective` closes over, or an outer `grad` would enter the loop.
    total, closed_over = jax.closure_convert(lambda x: jnp.sum(objective(x)), images)
    closed_over = jax.lax.stop_gradient(closed_over)

    def ascend(_: jax.Array, x: jax.Array) -> jax.Array:
        return project(x + step_size * uphill(jax.grad(total)(x, *closed_over))).astype(x.dtype)

    noise = jax.random.uniform(key, images.shape, images.dtype, -1, 1)
    start = _checks.nan_unless(steps >= 0, project(images + epsilon * noise)).astype(images.dtype)
    return jax.lax.stop_gradient(jax.lax.fori_loop(0, steps, ascend, start))


def default_step_size(epsilon: float | jax.Array, steps: int | jax.Array) -> jax.Array:
    """Returns a quarter of `epsilon`, or more if so few steps could not cross the whole ball."""
    return epsilon * 2.5 / jnp.clip(steps, 1, 10)
