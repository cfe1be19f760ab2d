"""A frozen backbone that looks features up, and runs its network only on images that are new to it.

The table stays on the host and is searched by an image's content. So states, memories and
checkpoints are those of the plain backbone, and any method can use it: an augmented or attacked
image is simply not found.
"""

import functools
import hashlib
from collections.abc import Callable, Mapping
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from jax.custom_batching import sequential_vmap

from ocl_jax.models.pretrained.backbone import Pretrained

KEY_BYTES = 16


def key_of_pixels(image: np.ndarray) -> bytes:
    """What identifies a uint8 image, in a table and in the feature cache."""
    return hashlib.sha256(f"pixels {image.shape}".encode() + image.tobytes()).digest()[:KEY_BYTES]


class Table:
    """Features by `key_of_pixels`. It is compared by identity, so that a module may hold it."""

    def __init__(self, features: Mapping[bytes, np.ndarray], width: int) -> None:
        self._features, self.width = features, width

    def look_up(self, pixels: Any, mask: Any) -> tuple[np.ndarray, np.ndarray]:
        """The features of images in [0, 1], and whether all but the padding were found."""
        levels, rows = 255 * np.asarray(pixels), np.zeros((len(pixels), self.width), np.float32)
        images = np.rint(levels)
        for row in np.flatnonzero(mask):
            found = self._features.get(key_of_pixels(images[row].astype(np.uint8)))
            # A faint attack would otherwise be rounded away.
            if found is None or np.abs(levels[row] - images[row]).max() > 1e-4:
                return rows, np.asarray(False)
            rows[row] = found
        return rows, np.asarray(True)


class Remembering(Pretrained):
    """A frozen `Pretrained` with a `table` of the features that it gives some images."""

    table: Table

    @nn.nowrap
    def embedded(self, variables: Any, images: jax.Array, mask: jax.Array, train: bool) -> Any:
        """From the table if that has all of the images, and otherwise from the network."""
        network = functools.partial(Pretrained.embedded, self, train=False)
        return _remembered(self.table, lambda *x: network(*x)[0], variables, images, mask), {}


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _remembered(table: Table, network: Callable[..., jax.Array], *arguments: Any) -> jax.Array:
    @sequential_vmap  # `vmap` would take both branches.
    def either(variables: Any, images: jax.Array, mask: jax.Array) -> jax.Array:
        shapes = ((len(images), table.width), np.float32), ((), np.bool_)
        wanted = [jax.ShapeDtypeStruct(*shape) for shape in shapes]
        features, found = jax.pure_callback(table.look_up, tuple(wanted), images, mask)
        return jax.lax.cond(found, lambda: features, lambda: network(variables, images, mask))

    return either(*arguments)


@_remembered.defjvp
def _of_the_network(
    table: Table, network: Callable[..., jax.Array], arguments: Any, tangents: Any
) -> Any:
    """An attack needs the gradient in the pixels, which a table does not have."""
    variables, images, mask = arguments
    return jax.jvp(lambda x: network(variables, x, mask), (images,), (tangents[1],))
