"""Optimisers that need more than a rate from Optax."""

from typing import Any

import jax
import optax

_MOMENTUM = 0.9
_ADAM_SHARE = 0.3


def muon(learning_rate: Any) -> optax.GradientTransformation:
    """Muon (Jordan et al., 2024) for the convolutions, and Adam at a lower rate for the rest."""
    as_matrix = optax.contrib.MuonDimensionNumbers(reduction_axis=(0, 1, 2), output_axis=3)
    return optax.contrib.muon(
        learning_rate,
        beta=_MOMENTUM,
        adam_learning_rate=_ADAM_SHARE * learning_rate,
        muon_weight_dimension_numbers=lambda params: jax.tree.map(
            lambda x: as_matrix if x.ndim == 4 else None, params
        ),
    )
