"""Regularisers that keep a model close to a teacher, or to itself (CIL-QUD, Eqs. 1, 2 and 7)."""

import jax
import jax.numpy as jnp

from ocl_jax import _checks
from ocl_jax._arrays import MASKED, masked_mean, zero_masked_rows


def distillation(
    logits: jax.Array,
    teacher_logits: jax.Array,
    *,
    temperature: float = 2.0,
    mask: jax.Array | None = None,
    class_mask: jax.Array | None = None,
) -> jax.Array:
    """KD: the cross-entropy to the teacher's softened softmax, times the temperature squared.

    Its minimum is that multiple of the teacher's entropy, not 0. No gradient reaches the teacher.

    Args:
        logits: `[N, C]`.
        teacher_logits: `[N, C]`.
        temperature: Divides both sets of logits.
        mask: `[N]`, false for rows to leave out.
        class_mask: `[C]` or `[N, C]`: the classes in both softmaxes, which are the old ones. With
            none at all, as in a first task, the loss is 0.

    Examples:
        >>> round(float(distillation(jnp.zeros((1, 2)), jnp.zeros((1, 2)))), 3)  # 4 log 2
        2.773
    """
    mask, student, teacher = _paired(logits, jax.lax.stop_gradient(teacher_logits), mask)
    temperature = _checks.positive("temperature", temperature)
    log_q, log_p = (_log_softmax(z / temperature, class_mask) for z in (student, teacher))
    loss = temperature**2 * masked_mean(-(jnp.exp(log_p) * log_q).sum(1), mask)
    if class_mask is None:
        return loss
    # With no class both softmaxes are uniform, which gives a constant and no gradient.
    return loss - jnp.where(jnp.asarray(class_mask).any(), 0, jax.lax.stop_gradient(loss))


def feature_transfer(
    features: jax.Array, teacher_features: jax.Array, *, mask: jax.Array | None = None
) -> jax.Array:
    """Feature transfer (FT): the mean absolute difference from the teacher's features.

    Args:
        features: `[N, d]`.
        teacher_features: `[N, d]`. No gradient reaches them.
        mask: `[N]`, false for rows to leave out.

    Examples:
        >>> float(feature_transfer(jnp.array([[1.0, -3.0]]), jnp.zeros((1, 2))))
        2.0
    """
    mask, student, teacher = _paired(features, jax.lax.stop_gradient(teacher_features), mask)
    difference = student - teacher
    # `jnp.abs` has slope 1 at 0, which would push a student away from an equal teacher.
    return masked_mean((difference * jnp.sign(difference)).mean(1), mask)


def consistency(
    logits: jax.Array,
    clean_logits: jax.Array,
    *,
    mask: jax.Array | None = None,
    class_mask: jax.Array | None = None,
) -> jax.Array:
    """TRADES's divergence, KL(clean softmax || perturbed softmax). Gradients reach both.

    Args:
        logits: Of the perturbed images, `[N, C]`.
        clean_logits: Of the clean images, `[N, C]`.
        mask: `[N]`, false for rows to leave out.
        class_mask: `[C]` or `[N, C]`: the classes in both softmaxes.

    Examples:
        >>> round(float(consistency(jnp.zeros((1, 2)), jnp.log(jnp.array([[0.9, 0.1]])))), 3)
        0.368
    """
    mask, perturbed, clean = _paired(logits, clean_logits, mask)
    log_q, log_p = (_log_softmax(z, class_mask) for z in (perturbed, clean))
    return masked_mean((jnp.exp(log_p) * (log_p - log_q)).sum(1), mask)


def _paired(
    a: jax.Array, b: jax.Array, mask: jax.Array | None
) -> tuple[jax.Array, jax.Array, jax.Array]:
    if a.shape != b.shape or a.ndim != 2:
        raise ValueError(f"expected two arrays of one shape [N, d], not {a.shape} and {b.shape}")
    mask = _checks.mask("mask", mask, a.shape[:1])
    a, b = (zero_masked_rows(jnp.asarray(x, jnp.float32), mask) for x in (a, b))
    return mask, a, b


def _log_softmax(logits: jax.Array, class_mask: jax.Array | None) -> jax.Array:
    if class_mask is not None:
        class_mask = _checks.column_mask("class_mask", class_mask, logits.shape)
        logits = jnp.where(class_mask, logits, MASKED)
    return jax.nn.log_softmax(logits)
