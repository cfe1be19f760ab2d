"""A search that uses no gradient, to show whether the gradients of an objective mislead."""

import jax
import jax.numpy as jnp

from ocl_jax.attacks.apgd import Judged
from ocl_jax.attacks.ball import choose, projection


def random_search(
    key: jax.Array, objective: Judged, images: jax.Array, *, epsilon: float | jax.Array, steps: int
) -> jax.Array:
    """Tries noise, then random squares of plus or minus `epsilon`, and keeps those that help.

    `objective` maps images `[N, H, W, C]` to the values to maximise, `[N]`, and to whether each is
    misclassified, `[N]`. Returns each image's first misclassified trial, or else its best.
    """
    count, height, width, channels = images.shape
    project = projection(images, epsilon)

    def attempt(step: jax.Array, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        best, best_value = carry
        draws = jax.random.uniform(jax.random.fold_in(key, step), (count, 1, 1, 2 + channels))
        reach = jnp.maximum(0.25 * (1 - step / steps), 0.5 / min(height, width))
        rows = jnp.abs((jnp.arange(height)[:, None, None] + 0.5) / height - draws[..., :1])
        columns = jnp.abs((jnp.arange(width)[:, None] + 0.5) / width - draws[..., 1:2])
        inside = (rows <= reach) & (columns <= reach) & (step > 0)
        tried = jnp.where(inside, project(images + epsilon * jnp.sign(draws[..., 2:] - 0.5)), best)
        value, wrong = objective(tried)
        value = jnp.where(wrong, jnp.inf, value)
        return choose(value > best_value, tried, best), jnp.maximum(value, best_value)

    noise = jnp.sign(jax.random.uniform(jax.random.fold_in(key, steps + 1), images.shape) - 0.5)
    start = project(images + epsilon * noise), jnp.full(count, -jnp.inf)
    return jax.lax.fori_loop(0, steps + 1, attempt, start)[0]
