"""The same regularisers at their worst case near each image (RCIL-QUD, Eqs. 5 to 7).

Each takes a function of images, which should be the network in inference mode, attacks it with
PGD, and returns the loss there. Gradients reach the weights that the function closes over, but do
not pass through the attack. `attack` holds any of `pgd`'s `epsilon`, `steps` and `step_size`.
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
    """RKD: `distillation` of `model`'s logits `[N, C]` to the teacher's on the clean images."""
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
    """RFT: `feature_transfer` of `model`'s features `[N, d]` to the teacher's clean ones."""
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
    """RTC, which is TRADES without labels: `consistency` of `model`'s logits with its own."""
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
