"""Runs a frozen backbone over images, in batches of one size."""

import functools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ocl_jax._backend import usable_cores
from ocl_jax.errors import UserError
from ocl_jax.models.pretrained.backbone import Pretrained
from ocl_jax.models.pretrained.family import CPU_IMAGES

MOST_AT_ONCE = 128


class PixelEmbedder:
    """A frozen backbone, with its weights on the device."""

    def __init__(self, backbone: Pretrained) -> None:
        self.backbone = backbone

    def pixels(self, images: Sequence[np.ndarray] | np.ndarray) -> np.ndarray:
        """The features of one or more uint8 images of one size, `[N, d]`."""
        size, variables = self.batch_size, self.variables

        def embed_from(start: int) -> np.ndarray:
            batch = np.stack(list(images[start : start + size]))
            padded = np.pad(batch, [(0, size - len(batch)), (0, 0), (0, 0), (0, 0)])
            return np.asarray(embed(self.backbone, variables, padded))[: len(batch)]

        # Each batch in flight holds its own scratch. A second one keeps an accelerator busy.
        threads = min(usable_cores(), -(-CPU_IMAGES // size)) if _on_cpu() else 2
        with ThreadPoolExecutor(threads) as pool:
            features = np.concatenate(list(pool.map(embed_from, range(0, len(images), size))))
        if not np.isfinite(features).all():
            raise UserError(
                "the backbone's features are not finite; check its weights, and the pixel "
                "statistics and the epsilon in its config"
            )
        return features

    @property
    def batch_size(self) -> int:
        """How many images go through the backbone at once."""
        weights, side = self.backbone.weights, self.backbone.image_size
        most = weights.family.cpu_batch(weights.architecture, side) if _on_cpu() else MOST_AT_ONCE
        return self.backbone.images_at_once(most)

    @functools.cached_property
    def width(self) -> int:
        """How many features an image has."""
        image = jax.ShapeDtypeStruct((1, *[self.backbone.image_size] * 2, 3), np.uint8)
        return embed.eval_shape(self.backbone, self.backbone.pretrained_variables(), image).shape[1]

    @functools.cached_property
    def variables(self) -> Any:
        """The backbone's variables, on the device."""
        return jax.device_put(self.backbone.pretrained_variables())


def _on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def features_of(backbone: Pretrained, variables: Any, images: jax.Array) -> Any:
    """The features of uint8 images, in full precision so that all devices agree on them."""
    with jax.default_matmul_precision("highest"):
        mask = jnp.ones(images.shape[0], bool)
        return backbone.apply(variables, images / np.float32(255), mask, False)


embed = jax.jit(features_of, static_argnums=0)
