"""A frozen backbone whose features of a run's images are computed once and kept on the host.

Outside compiled code, `Method.embed` looks images up by their content. A compiled step cannot, so
`training/stand_ins.py` hands it the features in place of the images where that is provably the
same. All else goes through the network: an augmented or attacked image, or changed weights.
With an adapter nothing is known beforehand, and features are kept for as long as it stays the same.
"""

import contextlib
import dataclasses
import hashlib
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from ocl_jax.data.feature_cache import FeatureCache, key_of_pixels
from ocl_jax.data.tasks import ImageSet
from ocl_jax.methods.state import State
from ocl_jax.models.pretrained import Pretrained
from ocl_jax.models.pretrained.embedding import MOST_AT_ONCE, PixelEmbedder

IMAGE_MARK, WEIGHT_MARK = np.dtype(jnp.float8_e4m3b11fnuz), np.dtype(jnp.float8_e5m2fnuz)
"""The types that images and frozen weights get while a step is examined."""


class FeatureTable:
    """A frozen backbone's features by image content. It hashes by identity, as a module needs."""

    def __init__(self, backbone: Pretrained) -> None:
        self.embedder = PixelEmbedder(backbone)
        self.weights = backbone.pretrained_variables()["batch_stats"]
        self._features: dict[bytes, np.ndarray] = {}
        self._adapted: dict[bytes, dict[bytes, np.ndarray]] = {}
        self._verified: list[Any] = []

    def features(
        self, images: ImageSet, on_batch: Callable[[int, int], None] = lambda *_: None
    ) -> np.ndarray:
        """Returns `[N, d]` for a set. What the cache on disk lacks is embedded and added to it.

        `on_batch` is told how many images each batch had, and how many of them were embedded.
        """
        backbone, known, keys = self.embedder.backbone, self._features, []
        cache = FeatureCache(backbone.digest, backbone.image_size, backbone.weights.family.code)
        with contextlib.closing(cache):
            for batch in images.batches(MOST_AT_ONCE):
                pixels = np.asarray(batch.images)[batch.mask]
                keys += (own := [key_of_pixels(image) for image in pixels])
                known |= cache.get([key for key in own if key not in known])
                if new := {k: x for k, x in zip(own, pixels, strict=True) if k not in known}:
                    known |= zip(new, self.embedder.pixels(list(new.values())), strict=True)
                    cache.put({key: known[key] for key in new})
                on_batch(len(own), len(new))
        return np.stack([known[key] for key in keys])

    def look_up(self, state: State, pixels: Any, computed: Callable[[], jax.Array]) -> jax.Array:
        """Returns the features of images in [0, 1], from the table or else from `computed`."""
        adapter, weights = state.params["backbone"], state.batch_stats
        if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves((adapter, weights, pixels))):
            return computed()
        levels = 255 * np.asarray(pixels)
        images = np.rint(levels).clip(0, 255)
        # A faint attack would otherwise be rounded away.
        is_whole = len(images) and np.abs(levels - images).max() <= 1e-4
        if not (is_whole and self._are_pretrained(weights)):
            return computed()
        known = self._of_adapter(adapter) if adapter else self._features
        keys = [key_of_pixels(image) for image in images.astype(np.uint8)]
        if all(key in known for key in keys):
            return jnp.asarray(np.array([known[key] for key in keys]))
        features = computed()
        if adapter:
            known |= zip(keys, np.asarray(features), strict=True)
        return features

    def _of_adapter(self, params: Any) -> dict[bytes, np.ndarray]:
        """Returns the features under an adapter's present arrays, and forgets all others."""
        content = b"".join(np.asarray(x).tobytes() for x in jax.tree.leaves(params))
        name = hashlib.sha256(content).digest()
        known = self._adapted.setdefault(name, {})
        self._adapted = {name: known}
        return known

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

    table: FeatureTable = dataclasses.field(kw_only=True)

    @property
    def is_as_cached(self) -> bool:
        """False for a `clone` with other fields, such as another image size."""
        own = self.table.embedder.backbone
        fields = ("weights", "frozen", "image_size", "adapter")
        return all(getattr(self, name) == getattr(own, name) for name in fields)

    @nn.nowrap
    def embedded(self, variables: Any, images: jax.Array, mask: jax.Array, train: bool) -> Any:
        """Returns the features that stand-ins hold, or runs the network on images."""
        if self.adapter:
            return super().embedded(variables, images, mask, train)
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
