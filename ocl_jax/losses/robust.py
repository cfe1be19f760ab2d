"""Regularisers at their worst case near each image (RCIL-QUD, Eqs. 5 to 7).

Each takes a function of images, which should be the network in inference mode, attacks it with PGD,
and returns the loss there. Gradients reach the weights that the function closes over, but do not
pass through the attack.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from ocl_jax import _checks
from ocl_jax.attacks import pgd
from ocl_jax.attacks.ball import per_image
from ocl_jax.losses.regularizers import consistency, distillation, feature_transfer

Model = Callable[[jax.Array], jax.Array]


def robust_distillation(
    key: jax.Array,
    model: Model,
    images: jax.Array,
    teacher_logits: jax.Array,
    *,
    temperature: float = 2.0,
    mask: jax.Array | None = None,
    class_mask: jax.Array | None = None,
    **attack: Any,
) -> jax.Array:
    """RKD: the worst-case `distillation` of a model to a teacher's logits on the clean images.

    Args:
        key: A random key.
        model: Maps images to logits `[N, C]`, in inference mode. Gradients reach its weights.
        images: Floats in [0, 1], `[N, ...]`.
        teacher_logits: `[N, C]`.
        temperature: Divides both sets of logits.
        mask: `[N]`, false for rows to leave out.
        class_mask: `[C]` or `[N, C]`: the classes in both softmaxes.
        **attack: Any of `pgd`'s `epsilon`, `steps` and `step_size`.
    """
    loss = functools.partial(
        distillation, temperature=temperature, mask=mask, class_mask=class_mask
    )
    return _worst_case(key, lambda x: loss(model(x), teacher_logits), _real(images, mask), attack)


def robust_feature_transfer(
    key: jax.Array,
    model: Model,
    images: jax.Array,
    teacher_features: jax.Array,
    *,
    mask: jax.Array | None = None,
    **attack: Any,
) -> jax.Array:
    """RFT: the worst-case `feature_transfer` of a model to a teacher's features of clean images.

    Args:
        key: A random key.
        model: Maps images to features `[N, d]`, in inference mode. Gradients reach its weights.
        images: Floats in [0, 1], `[N, ...]`.
        teacher_features: `[N, d]`.
        mask: `[N]`, false for rows to leave out.
        **attack: Any of `pgd`'s `epsilon`, `steps` and `step_size`.
    """
    images = _real(images, mask)
    return _worst_case(
        key, lambda x: feature_transfer(model(x), teacher_features, mask=mask), images, attack
    )


def robust_consistency(
    key: jax.Array,
    model: Model,
    images: jax.Array,
    *,
    mask: jax.Array | None = None,
    class_mask: jax.Array | None = None,
    **attack: Any,
) -> jax.Array:
    """RTC, or TRADES without labels: the worst-case `consistency` of a model's logits.

    Args:
        key: A random key.
        model: Maps images to logits `[N, C]`, in inference mode. Gradients reach its weights.
        images: Floats in [0, 1], `[N, ...]`.
        mask: `[N]`, false for rows to leave out.
        class_mask: `[C]` or `[N, C]`: the classes in both softmaxes.
        **attack: Any of `pgd`'s `epsilon`, `steps` and `step_size`.
    """
    images = _real(images, mask)
    loss = functools.partial(consistency, clean_logits=model(images), mask=mask)
    return _worst_case(key, lambda x: loss(model(x), class_mask=class_mask), images, attack)


def _real(images: jax.Array, mask: jax.Array | None) -> jax.Array:
    """Blackens the masked images: a NaN in one would reach the gradient of the model's weights."""
    if mask is None:
        return images
    return jnp.where(per_image(_checks.mask("mask", mask, images.shape[:1]), images), images, 0)


def _worst_case(
    key: jax.Array, loss: Model, images: jax.Array, attack: dict[str, Any]
) -> jax.Array:
    return loss(pgd(key, loss, images, **attack))
