"""A frozen backbone whose features of a run's images are computed once and kept on the host.

Outside compiled code, `Method.embed` looks images up by their content. A compiled step cannot, so
`training/stand_ins.py` hands it the features in place of the images where that is provably the
same. All else goes through the network: an augmented or attacked image, or changed weights.
"""

import contextlib
import hashlib
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from ocl_jax.data.feature_cache import FeatureCache, key_of_pixels
from ocl_jax.data.tasks import ImageSet
from ocl_jax.models.pretrained import Pretrained
from ocl_jax.models.pretrained.embedding import MOST_AT_ONCE, PixelEmbedder

IMAGE_MARK, WEIGHT_MARK = np.dtype(jnp.float8_e4m3b11fnuz), np.dtype(jnp.float8_e5m2fnuz)
"""The types that images and frozen weights get while a step is examined."""


class FeatureTable:
    """A frozen backbone's features by image content. It hashes by identity, as a module needs."""

    def __init__(self, backbone: Pretrained) -> None:
        self.embedder = PixelEmbedder(backbone)
        self.weights = backbone.pretrained_variables()["batch_stats"]
        # A family of the user's own may give other features once its code is edited.
        digest, code = backbone.digest, backbone.weights.family.code
        self._digest = hashlib.sha256(f"{digest}{code}".encode()).hexdigest() if code else digest
        self._features: dict[bytes, np.ndarray] = {}
        self._verified: list[Any] = []

    def features(
        self, images: ImageSet, on_batch: Callable[[int, int], None] = lambda *_: None
    ) -> np.ndarray:
        """Returns `[N, d]` for a set. What the cache on disk lacks is embedded and added to it.

        `on_batch` is told how many images each batch had, and how many of them were embedded.
        """
        backbone, known, keys = self.embedder.backbone, self._features, []
        with contextlib.closing(FeatureCache(self._digest, backbone.image_size)) as cache:
            for batch in images.batches(MOST_AT_ONCE):
                pixels = np.asarray(batch.images)[batch.mask]
                keys += (own := [key_of_pixels(image) for image in pixels])
                known |= cache.get([key for key in own if key not in known])
                if new := {k: x for k, x in zip(own, pixels, strict=True) if k not in known}:
                    known |= zip(new, self.embedder.pixels(list(new.values())), strict=True)
                    cache.put({key: known[key] for key in new})
                on_batch(len(own), len(new))
        return np.stack([known[key] for key in keys])

    def look_up(self, weights: Any, pixels: Any) -> jax.Array | None:
        """Returns the features of images in [0, 1], or None if the network has to compute them."""
        if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves((weights, pixels))):
            return None
        levels = 255 * np.asarray(pixels)
        images = np.rint(levels).clip(0, 255)
        rows = [self._features.get(key_of_pixels(image)) for image in images.astype(np.uint8)]
        # A faint attack would otherwise be rounded away.
        if not rows or any(row is None for row in rows) or np.abs(levels - images).max() > 1e-4:
            return None
        return jnp.asarray(np.array(rows)) if self._are_pretrained(weights) else None

    def _are_pretrained(self, weights: Any) -> bool:
        if jax.tree.structure(weights) != jax.tree.structure(self.weights):  # type: ignore[operator]
            return False
        given, verified = jax.tree.leaves(weights), set(map(id, self._verified))
        pairs = zip(given, jax.tree.leaves(self.weights), strict=True)
        if not all(id(x) in verified or np.array_equal(x, own) for x, own in pairs):
            return False
        self._verified = given  # Holding the arrays keeps their ids from being reused.
        return True


class Cached(Pretrained):
    """A frozen `Pretrained` with a `table` of its features. It also takes stand-ins for images.

    A stand-in is `[1, 1, d + 1]`: an image's features, and then a number that identifies it.
    """

    table: FeatureTable

    @property
    def is_as_cached(self) -> bool:
        """False for a `clone` with other fields, such as another image size."""
        own = self.table.embedder.backbone
        return self.frozen and (self.weights, self.image_size) == (own.weights, own.image_size)

    @nn.nowrap
    def embedded(self, variables: Any, images: jax.Array, mask: jax.Array, train: bool) -> Any:
        """Returns the features that stand-ins hold, or runs the network on images."""
        width = self.table.embedder.width
        if images.shape[1:] == (1, 1, width + 1):
            return images[:, 0, 0, :-1], {}
        if images.dtype == IMAGE_MARK:
            if any(x.dtype != WEIGHT_MARK for x in jax.tree.leaves(variables)):
                raise TypeError("the step gives the backbone weights of its own")
            if not self.is_as_cached:
                raise TypeError("the step runs a changed copy of the backbone")
            return jnp.zeros((len(images), width)), {}
        return super().embedded(variables, images, mask, train)
