"""Runs a model over a set of images, in batches of one size."""

from collections.abc import Callable

import jax
import numpy as np

from ocl_jax.data.tasks import ImageSet


def map_images(function: Callable[[jax.Array], jax.Array], images: ImageSet) -> np.ndarray:
    """Joins the rows of `function(pixels)` over a set that is not empty."""
    # On the CPU, small batches stay in the cache; an accelerator needs large ones to be busy.
    pixels = 50 * 32 * 32 if jax.default_backend() == "cpu" else 500 * 32 * 32
    height, width, _ = images.image_shape
    size = int(np.clip(pixels // (height * width), 8, 500))
    outputs = [function(batch.pixels) for batch in images.batches(size)]
    return np.concatenate(jax.device_get(outputs))[: len(images)]
