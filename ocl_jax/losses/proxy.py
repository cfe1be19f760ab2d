"""Classification by cosine similarity to proxies: Eqs. 2 and 3 of OpenACL."""

import jax
import jax.numpy as jnp

from ocl_jax._arrays import MASKED, cosine, full_mask, zero_masked_rows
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

    Example:
        >>> proxy_logits(jnp.array([[2.0, 0.0]]), jnp.eye(2)).round(3).tolist()
        [[10.0, 0.0]]
    """
    logits = scale * cosine(features, proxies)
    return logits if proxy_mask is None else jnp.where(proxy_mask, logits, MASKED)


def proxy_distribution(
    features: jax.Array,
    proxies: jax.Array,
    *,
    scale: float = 10.0,
    proxy_mask: jax.Array | None = None,
) -> jax.Array:
    """Eq. 3: the softmax of `proxy_logits`, `[N, P]`, with the same arguments.

    Example:
        >>> proxy_distribution(jnp.array([[1.0, 1.0]]), jnp.eye(2)).tolist()
        [[0.5, 0.5]]
    """
    return jax.nn.softmax(proxy_logits(features, proxies, scale=scale, proxy_mask=proxy_mask))


def proxy_loss(
    features: jax.Array,
    proxies: jax.Array,
    labels: jax.Array,
    *,
    scale: float = 10.0,
    mask: jax.Array | None = None,
    proxy_mask: jax.Array | None = None,
) -> jax.Array:
    """Eq. 2: the cross-entropy of the proxy distribution.

    Args:
        features: `[N, d]`.
        proxies: `[P, d]`.
        labels: `[N]`, the row of each feature's proxy.
        scale: The paper's s.
        mask: `[N]`, false for rows to leave out.
        proxy_mask: `[P]`, or `[N, P]` for a set per row: the proxies in the softmax.

    Example:
        >>> features, labels = jnp.array([[1.0, 1.0]]), jnp.array([0])
        >>> round(float(proxy_loss(features, jnp.eye(2), labels)), 3)  # log 2
        0.693
    """
    mask = full_mask(mask, len(features))
    logits = proxy_logits(zero_masked_rows(features, mask), proxies, scale=scale)
    return cross_entropy(logits, labels, mask=mask, class_mask=proxy_mask)
