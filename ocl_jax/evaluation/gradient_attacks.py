"""The gradient attacks on a batch of test images, each compiled once for a method."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from ocl_jax import attacks
from ocl_jax._arrays import MASKED
from ocl_jax.data.tasks import Batch, Task
from ocl_jax.evaluation.clean import candidates
from ocl_jax.methods import Method, State
from ocl_jax.methods.readouts import all_scores


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def attack_head(
    method: Method,
    readout: str,
    attack: str,
    steps: int,
    state: State,
    task: Task,
    epsilon: jax.Array,
    step_size: jax.Array,
    key: jax.Array,
    batch: Batch,
) -> jax.Array:
    """Runs `pgd`, `apgd_ce` or `apgd_dlr` on one readout's scores."""
    classes, labels = candidates(method, task), batch.labels

    def objective(pixels: jax.Array) -> tuple[jax.Array, jax.Array]:
        scores = all_scores(method, state, pixels, task)[readout][:, : method.num_classes]
        scores = jnp.where(classes, scores, MASKED)
        values = attacks.dlr(scores, labels) if attack == "apgd_dlr" else _log_odds(scores, labels)
        return values, (scores.argmax(1) != labels) | ~batch.mask

    if attack == "pgd":
        settings: dict[str, Any] = {"epsilon": epsilon, "steps": steps, "step_size": step_size}
        return attacks.pgd(key, lambda pixels: objective(pixels)[0], batch.pixels, **settings)
    return attacks.apgd(key, objective, batch.pixels, epsilon=epsilon, steps=steps)


@functools.partial(jax.jit, static_argnums=(0, 1))
def has_gradient(method: Method, readout: str, state: State, task: Task, batch: Batch) -> jax.Array:
    """Whether a readout's scores give an attack any direction."""

    def objective(pixels: jax.Array) -> jax.Array:
        scores = all_scores(method, state, pixels, task)[readout][:, : method.num_classes]
        return _log_odds(jnp.where(candidates(method, task), scores, MASKED), batch.labels).sum()

    return (jnp.abs(jax.grad(objective)(batch.pixels)) > 0).any()


def _log_odds(scores: jax.Array, labels: jax.Array) -> jax.Array:
    """The log-odds of an error, of which the cross-entropy is the softplus.

    The two have the same order and the same gradient signs, so an attack is the same on either.
    But the cross-entropy of a confident model rounds to 0, and would make it look robust.
    """
    right = labels[:, None] == jnp.arange(scores.shape[1])
    return jax.nn.logsumexp(jnp.where(right, MASKED, scores), 1) - (scores * right).sum(1)
