"""The row format of CIFAR and downsampled ImageNet: a red, a green and a blue square plane."""

import math
from typing import Any

import numpy as np

from ocl_jax.data.source import Pixels
from ocl_jax.errors import UserError


def from_planes(name: str, rows: Any, labels: Any, allowed: range) -> Pixels:
    """Returns the images in `rows`, uint8 `[N, 3 * S * S]`, with `allowed` renumbered from 0."""
    rows, labels = np.asarray(rows), np.asarray(labels, np.int64).reshape(-1)
    side = math.isqrt(rows.shape[-1] // 3) if rows.ndim == 2 else 0
    if rows.dtype != np.uint8 or rows.shape != (len(labels), 3 * side * side) or not rows.size:
        raise UserError(
            f"{name} is damaged: it has {len(labels)} labels for {rows.dtype} data of shape "
            f"{rows.shape}."
        )
    if labels.min() < allowed[0] or labels.max() > allowed[-1]:
        raise UserError(f"{name} is damaged: it has labels outside {allowed[0]} to {allowed[-1]}.")
    return Pixels(name, rows.reshape(-1, 3, side, side).transpose(0, 2, 3, 1), labels - allowed[0])
