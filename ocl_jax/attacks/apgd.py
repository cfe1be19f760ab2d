"""Auto-PGD (Croce and Hein, 2020): PGD with momentum, whose step halves when progress stalls."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ocl_jax import _checks
from ocl_jax.attacks.ball import choose, per_image, projection, uphill

Judged = Callable[[jax.Array], tuple[jax.Array, jax.Array]]

_MOMENTUM = 0.25
_ENOUGH_RISES = 0.75


class _Point(NamedTuple):
    images: jax.Array
    value: jax.Array
    gradient: jax.Array


class _Pace(NamedTuple):
    """Each image's step size, and what the next review of it needs."""

    step_size: jax.Array
    rises: jax.Array
    halved: jax.Array
    reviewed_best: jax.Array


class _Search(NamedTuple):
    step: jax.Array
    images: jax.Array
    last: _Point
    best: _Point
    pace: _Pace
    broken: jax.Array
    result: jax.Array


def apgd(
    key: jax.Array,
    objective: Judged,
    images: jax.Array,
    *,
    epsilon: float | jax.Array = 8 / 255,
    steps: int = 100,
) -> jax.Array:
    """Maximises a value for each image, with a step size of its own. Stops once all are broken.

    Args:
        key: A random key.
        objective: Maps images to the values to maximise, `[N]`, and to whether each image is
            misclassified, `[N]`. An image's outputs must not depend on the other images.
        images: Floats in [0, 1], `[N, ...]`.
        epsilon: The most that a pixel may change.
        steps: The budget, which also sets when the step size is reviewed. Static.

    Returns:
        For each image its first misclassified iterate, or else the one of highest value.

    Examples:
        >>> def objective(x):
        ...     return -((x[:, 0] - 0.6) ** 2), jnp.zeros(len(x), bool)
        >>> worst = apgd(jax.random.key(0), objective, jnp.full((1, 1), 0.5), epsilon=0.25)
        >>> round(float(worst[0, 0]), 2)
        0.6
    """
    images = _checks.pixels(images)
    _checks.shape("epsilon", epsilon, (), (1,))
    _checks.count("steps", steps, 0)
    project, windows = projection(images, epsilon), jnp.asarray(review_windows(steps))

    def advance(s: _Search) -> _Search:
        value, pull_back, wrong = jax.vjp(objective, s.images, has_aux=True)
        _checks.shape("the objective's values", value, images.shape[:1])
        wrong = _checks.mask("the objective's flags", wrong, images.shape[:1])
        here = _Point(s.images, value.astype(jnp.float32), pull_back(jnp.ones_like(value))[0])
        best = _where(here.value > s.best.value, here, s.best)
        result = choose(s.broken, s.result, choose(wrong, here.images, best.images))

        first = s.step == 0
        pace = s.pace._replace(rises=s.pace.rises + (~first & (here.value > s.last.value)))
        pace, go_back = _review(pace, best.value, windows[s.step])
        here = _where(go_back, best, here)._replace(value=here.value)

        x = here.images
        plain = project(x + per_image(pace.step_size, x) * uphill(here.gradient))
        momentum = jnp.where(first, 0, _MOMENTUM)
        following = project(x + (1 - momentum) * (plain - x) + momentum * (x - s.last.images))
        return _Search(s.step + 1, following, here, best, pace, s.broken | wrong, result)

    noise = jax.random.uniform(key, images.shape, images.dtype, -1, 1)
    noise /= per_image(jnp.abs(noise).reshape(len(images), -1).max(1) + 1e-12, noise)
    start, zeros = project(images + epsilon * noise), jnp.zeros(len(images))
    nowhere = _Point(start, zeros - jnp.inf, jnp.zeros_like(start))
    # `halved` starts true, which exempts the first review from the rule on the best value.
    pace = _Pace(zeros + 2 * epsilon, zeros, zeros == 0, nowhere.value)
    search = _Search(jnp.int32(0), start, nowhere, nowhere, pace, zeros > 0, start)
    return jax.lax.while_loop(lambda s: (s.step <= steps) & ~s.broken.all(), advance, search).result


def review_windows(steps: int) -> np.ndarray:
    """Returns `[steps + 1]`: at each review of the step size, the steps since the last; else 0."""
    gap, shrink, shortest = (max(int(share * steps), 1) for share in (0.22, 0.03, 0.06))
    windows, step = np.zeros(steps + 1, np.int32), gap
    while step <= steps:
        windows[step] = gap
        gap = max(gap - shrink, shortest)
        step += gap
    return windows


def _review(pace: _Pace, best: jax.Array, window: jax.Array) -> tuple[_Pace, jax.Array]:
    """If a review is due, halves the step of the images that have stalled, and names them."""
    due = window > 0
    stalled = (pace.rises <= _ENOUGH_RISES * window) | (~pace.halved & (best <= pace.reviewed_best))
    step_size = jnp.where(stalled, pace.step_size / 2, pace.step_size)
    reviewed = _Pace(step_size, jnp.zeros_like(pace.rises), stalled, best)
    return jax.tree.map(lambda new, old: jnp.where(due, new, old), reviewed, pace), due & stalled


def _where(condition: jax.Array, new: _Point, old: _Point) -> _Point:
    return _Point(*(choose(condition, a, b) for a, b in zip(new, old, strict=True)))
