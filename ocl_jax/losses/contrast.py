"""Contrast between two views of a batch: Eqs. 4 and 5 of OpenACL.

OpenACL contrasts the views' proxy distributions, but any embedding will do.
"""

import jax
import jax.numpy as jnp

from ocl_jax import _checks
from ocl_jax._arrays import MASKED, cosine, join, masked_mean, zero_masked_rows


def unlabeled_contrast(
    first: jax.Array,
    second: jax.Array,
    *,
    temperature: float = 0.07,
    mask: jax.Array | None = None,
) -> jax.Array:
    """OpenACL's contrastive loss on unlabeled images (Eq. 4).

    Each of the 2N views must pick out its twin among the other 2N - 1, by cosine.

    Args:
        first: One view of each image, `[N, d]`.
        second: The other view, `[N, d]`.
        temperature: The paper's kappa.
        mask: `[N]`, false for images to leave out, as anchors and as negatives.

    Examples:
        >>> same = jnp.ones((2, 4))
        >>> round(float(unlabeled_contrast(same, same)), 3)  # log 3
        1.099
    """
    identities = jnp.arange(len(first))
    return labeled_contrast(first, second, identities, temperature=temperature, mask=mask)


def labeled_contrast(
    first: jax.Array,
    second: jax.Array,
    labels: jax.Array,
    *,
    temperature: float = 0.07,
    mask: jax.Array | None = None,
) -> jax.Array:
    """OpenACL's contrastive loss on labeled images (Eq. 5), as a mean over the 2N views.

    All views of the same class are positives.

    The mean over a view's positives is inside the logarithm, as the paper prints it. Multiply by
    the number of views for the paper's sum.

    Args:
        first: One view of each image, `[N, d]`.
        second: The other view, `[N, d]`.
        labels: Integers, `[N]`.
        temperature: The paper's kappa.
        mask: `[N]`, false for images to leave out, as anchors and as negatives.

    Examples:
        >>> views = jnp.eye(2)
        >>> round(float(labeled_contrast(views, views, jnp.array([0, 1]), temperature=1.0)), 3)
        0.551
    """
    if first.ndim != 2 or first.shape != second.shape or jnp.shape(labels) != first.shape[:1]:
        raise ValueError(
            "expected shapes [N, d], [N, d] and [N], not "
            f"{first.shape}, {second.shape} and {jnp.shape(labels)}"
        )
    mask = join([_checks.mask("mask", mask, first.shape[:1])] * 2)
    labels = join([labels] * 2)
    views = zero_masked_rows(join([first, second]), mask)
    logits = cosine(views, views) / _checks.positive("temperature", temperature)
    others = mask & ~jnp.eye(len(views), dtype=bool)
    positives = others & (labels[:, None] == labels)
    log_total = jax.nn.logsumexp(jnp.where(others, logits, MASKED), axis=1)
    log_positive = jax.nn.logsumexp(jnp.where(positives, logits, MASKED), axis=1)
    log_count = jnp.log(jnp.maximum(positives.sum(1), 1))
    return masked_mean(log_total - log_positive + log_count, mask)
