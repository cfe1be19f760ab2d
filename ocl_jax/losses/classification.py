"""Cross-entropy over a subset of the classes."""

import jax
import jax.numpy as jnp

from ocl_jax import _checks
from ocl_jax._arrays import MASKED, masked_mean, zero_masked_rows


def cross_entropy(
    logits: jax.Array,
    labels: jax.Array,
    *,
    mask: jax.Array | None = None,
    class_mask: jax.Array | None = None,
) -> jax.Array:
    """Mean softmax cross-entropy.

    Args:
        logits: `[N, C]`.
        labels: Integers, `[N]`. Each must be one of its row's allowed classes; one outside
            0 to C - 1 gives NaN.
        mask: `[N]`, false for rows to leave out.
        class_mask: `[C]`, or `[N, C]` for a set per row: the classes in the softmax.

    Examples:
        >>> logits, labels = jnp.array([[0.0, 0.0, 9.0]]), jnp.array([0])
        >>> loss = cross_entropy(logits, labels, class_mask=jnp.array([True, True, False]))
        >>> round(float(loss), 3)  # log 2
        0.693
    """
    count, classes = _checks.shape("logits", logits, ("N", "C"))
    labels, mask = _checks.labels("labels", labels, count), _checks.mask("mask", mask, (count,))
    logits = zero_masked_rows(jnp.asarray(logits, jnp.float32), mask)
    if class_mask is not None:
        class_mask = _checks.column_mask("class_mask", class_mask, logits.shape)
        logits = jnp.where(class_mask, logits, MASKED)
        # With no class at all, the softmax would be uniform.
        labels = jnp.where(jnp.broadcast_to(class_mask, logits.shape).any(-1), labels, -1)
    # An index past the end reads NaN, where a negative one would wrap around unnoticed.
    labels = jnp.where(mask, jnp.where(labels < 0, classes, labels), 0)
    picked = jnp.take_along_axis(jax.nn.log_softmax(logits), labels[:, None], axis=1)
    return masked_mean(-picked[:, 0], mask)
