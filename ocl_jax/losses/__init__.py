"""Losses as pure array functions, for use under your own `jit`, `grad`, `vmap` or `pmap`.

Each loss takes an optional row `mask` and returns a float32 scalar. Masked rows have no effect on
the value or the gradient, whatever they hold, and a wholly masked batch gives 0.
"""

from ocl_jax.losses.classification import cross_entropy
from ocl_jax.losses.contrast import labeled_contrast, unlabeled_contrast
from ocl_jax.losses.proxy import proxy_distribution, proxy_logits, proxy_loss
from ocl_jax.losses.regularizers import consistency, distillation, feature_transfer
from ocl_jax.losses.robust import robust_consistency, robust_distillation, robust_feature_transfer

__all__ = [
    "consistency",
    "cross_entropy",
    "distillation",
    "feature_transfer",
    "labeled_contrast",
    "proxy_distribution",
    "proxy_logits",
    "proxy_loss",
    "robust_consistency",
    "robust_distillation",
    "robust_feature_transfer",
    "unlabeled_contrast",
]
