"""Classification by cosine similarity to proxies: Eqs. 2 and 3 of OpenACL."""

import jax
import jax.numpy as jnp

from ocl_jax import _checks
from ocl_jax._arrays import MASKED, cosine, zero_masked_rows
from ocl_jax.losses.classification import cross_entropy


def proxy_logits(
    features: jax.Array,
    proxies: jax.Array,
    *,
    scale: float = 10.0,
    proxy_mask: jax.Array | None = None,
) -> jax.Array:
    """The scaled cosine of each feature with each proxy.

    Args:
        features: `[N, d]`.
        proxies: `[P, d]`.
        scale: The paper's s.
        proxy_mask: `[P]` or `[N, P]`. A proxy that is false here gets a very low, finite logit.

    Returns:
        `[N, P]`.

    Examples:
        >>> proxy_logits(jnp.array([[2.0, 0.0]]), jnp.eye(2)).round(3).tolist()
        [[10.0, 0.0]]
    """
    _checks.shape("proxies", proxies, ("P", *jnp.shape(features)[-1:]))
    logits = _checks.positive("scale", scale) * cosine(features, proxies)
    if proxy_mask is None:
        return logits
    return jnp.where(_checks.column_mask("proxy_mask", proxy_mask, logits.shape), logits, MASKED)


def proxy_distribution(
    features: jax.Array,
    proxies: jax.Array,
    *,
    scale: float = 10.0,
    proxy_mask: jax.Array | None = None,
) -> jax.Array:
    """The softmax of each feature's scaled cosines to the proxies (OpenACL's Eq. 3).

    Args:
        features: `[N, d]`.
        proxies: `[P, d]`.
        scale: The paper's s.
        proxy_mask: `[P]` or `[N, P]`: the proxies in the softmax. A row with none is NaN.

    Returns:
        `[N, P]`.

    Examples:
        >>> proxy_distribution(jnp.array([[1.0, 1.0]]), jnp.eye(2)).tolist()
        [[0.5, 0.5]]
    """
    shares = jax.nn.softmax(proxy_logits(features, proxies, scale=scale, proxy_mask=proxy_mask))
    if proxy_mask is None:
        return shares
    return _checks.nan_unless(jnp.atleast_1d(jnp.asarray(proxy_mask)).any(-1)[..., None], shares)


def proxy_loss(
    features: jax.Array,
    proxies: jax.Array,
    labels: jax.Array,
    *,
    scale: float = 10.0,
    mask: jax.Array | None = None,
    proxy_mask: jax.Array | None = None,
) -> jax.Array:
    """The cross-entropy of the distribution over the proxies (OpenACL's Eq. 2).

    Args:
        features: `[N, d]`.
        proxies: `[P, d]`.
        labels: `[N]`, the row of each feature's proxy.
        scale: The paper's s.
        mask: `[N]`, false for rows to leave out.
        proxy_mask: `[P]`, or `[N, P]` for a set per row: the proxies in the softmax.

    Examples:
        >>> features, labels = jnp.array([[1.0, 1.0]]), jnp.array([0])
        >>> round(float(proxy_loss(features, jnp.eye(2), labels)), 3)  # log 2
        0.693
    """
    count, _ = _checks.shape("features", features, ("N", "d"))
    mask = _checks.mask("mask", mask, (count,))
    logits = proxy_logits(zero_masked_rows(features, mask), proxies, scale=scale)
    if proxy_mask is not None:
        proxy_mask = _checks.column_mask("proxy_mask", proxy_mask, logits.shape)
    return cross_entropy(logits, labels, mask=mask, class_mask=proxy_mask)
