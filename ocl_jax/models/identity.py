"""The backbone for data that are features already."""

import flax.linen as nn
import jax


class Identity(nn.Module):
    """Passes features on as they are. An image's features are its pixels."""

    def __call__(self, images: jax.Array, mask: jax.Array, train: bool) -> jax.Array:
        """`[N, ...]` as `[N, d]`."""
        return images.reshape(len(images), -1)
