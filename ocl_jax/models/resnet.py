"""Residual networks of basic blocks (He et al., 2016)."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from ocl_jax.models import layers


class _Block(nn.Module):
    features: int
    stride: int

    @nn.compact
    def __call__(self, x: jax.Array, mask: jax.Array, train: bool) -> jax.Array:
        y = layers.Conv(self.features, stride=self.stride, name="conv1")(x)
        y = nn.relu(layers.BatchNorm(name="norm1")(y, mask, train))
        y = layers.Conv(self.features, name="conv2")(y)
        y = layers.BatchNorm(name="norm2")(y, mask, train)
        if x.shape != y.shape:
            x = layers.Conv(self.features, 1, self.stride, name="shortcut")(x)
            x = layers.BatchNorm(name="shortcut_norm")(x, mask, train)
        return nn.relu(x + y)


class ResNet(nn.Module):
    """A backbone from images to pooled features. The default is GEM's reduced ResNet-18.

    Attributes:
        width: Channels of the first stage. Each later stage doubles them and halves the size.
        blocks: Blocks in each stage.
        large_stem: Open with ImageNet's 7x7 convolution and max-pool, which quarter the size.
    """

    width: int = 20
    blocks: tuple[int, ...] = (2, 2, 2, 2)
    large_stem: bool = False

    @nn.compact
    def __call__(self, images: jax.Array, mask: jax.Array, train: bool) -> jax.Array:
        """Embeds images.

        Args:
            images: Floats in [0, 1], `[N, H, W, 3]`.
            mask: `[N]`, false for padding, which then has no effect on other rows.
            train: Normalise with the batch's statistics, and update the running ones.

        Returns:
            Features, `[N, width * 2 ** (len(blocks) - 1)]`.
        """
        x = jnp.moveaxis(images, 0, layers.batch_axis())
        size, stride = (7, 2) if self.large_stem else (3, 1)
        x = layers.Conv(self.width, size, stride, name="stem")(x)
        x = nn.relu(layers.BatchNorm(name="stem_norm")(x, mask, train))
        if self.large_stem:
            x = layers.max_pool(x)
        for stage, count in enumerate(self.blocks):
            for block in range(count):
                stride = 2 if stage > 0 and block == 0 else 1
                name = f"stage{stage}_block{block}"
                x = _Block(self.width * 2**stage, stride, name=name)(x, mask, train)
        return x.mean(layers.spatial_axes())
