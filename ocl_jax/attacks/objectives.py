"""Values to maximise, one for each image, that are positive exactly when it is misclassified."""

import jax
import jax.numpy as jnp

from ocl_jax import _checks
from ocl_jax._arrays import MASKED


def margin(
    logits: jax.Array, labels: jax.Array, *, class_mask: jax.Array | None = None
) -> jax.Array:
    """The best wrong logit less the right one, `[N]`.

    Args:
        logits: `[N, C]`.
        labels: Integers, `[N]`. One outside 0 to C - 1 gives NaN.
        class_mask: `[C]` or `[N, C]`: the classes that compete.

    Examples:
        >>> margin(jnp.array([[3.0, 1.0, 0.0]]), jnp.array([0])).tolist()
        [-2.0]
    """
    count, classes = _checks.shape("logits", logits, ("N", "C"))
    right = _checks.labels("labels", labels, count)[:, None] == jnp.arange(classes)
    rivals = ~right & _checks.column_mask("class_mask", class_mask, logits.shape)
    margins = jnp.where(rivals, logits, MASKED).max(1) - jnp.where(right, logits, 0).sum(1)
    return _checks.nan_unless(right.any(1), margins)


def dlr(logits: jax.Array, labels: jax.Array, *, class_mask: jax.Array | None = None) -> jax.Array:
    """The untargeted difference-of-logits ratio: `margin` over the first less the third logit.

    It ignores the logits' scale, which can make the cross-entropy's gradient vanish. With fewer
    than three classes it is undefined, and the margin is returned.

    Args:
        logits: `[N, C]`.
        labels: Integers, `[N]`. One outside 0 to C - 1 gives NaN.
        class_mask: `[C]` or `[N, C]`: the classes that compete.

    Returns:
        `[N]`, positive where the image is misclassified.

    Examples:
        >>> dlr(jnp.array([[4.0, 1.0, 0.0]]), jnp.array([0])).tolist()
        [-0.75]
    """
    margins = margin(logits, labels, class_mask=class_mask)
    if logits.shape[1] < 3:
        return margins
    top, _ = jax.lax.top_k(
        logits if class_mask is None else jnp.where(class_mask, logits, MASKED), 3
    )
    return margins / jnp.where(top[:, 2] > MASKED, top[:, 0] - top[:, 2] + 1e-12, 1)
