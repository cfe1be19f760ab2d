"""Residual networks (He et al., 2016)."""

from typing import Any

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


class _Bottleneck(nn.Module):
    """With the stride in its 3x3 convolution, as torchvision and timm have it."""

    features: int
    stride: int

    @nn.compact
    def __call__(self, x: jax.Array, mask: jax.Array, train: bool) -> jax.Array:
        y = layers.Conv(self.features, 1, name="conv1")(x)
        y = nn.relu(layers.BatchNorm(name="norm1")(y, mask, train))
        y = layers.Conv(self.features, stride=self.stride, name="conv2")(y)
        y = nn.relu(layers.BatchNorm(name="norm2")(y, mask, train))
        y = layers.Conv(4 * self.features, 1, name="conv3")(y)
        y = layers.BatchNorm(name="norm3")(y, mask, train)
        if x.shape != y.shape:
            x = layers.Conv(4 * self.features, 1, self.stride, name="shortcut")(x)
            x = layers.BatchNorm(name="shortcut_norm")(x, mask, train)
        return nn.relu(x + y)


class _PreactivationBlock(nn.Module):
    features: int
    stride: int

    @nn.compact
    def __call__(self, x: jax.Array, mask: jax.Array, train: bool) -> jax.Array:
        y = nn.relu(layers.BatchNorm(name="norm1")(x, mask, train))
        if self.stride > 1:
            x = layers.Conv(self.features, 1, self.stride, name="shortcut")(y)
        y = layers.Conv(self.features, stride=self.stride, name="conv1")(y)
        y = nn.relu(layers.BatchNorm(name="norm2")(y, mask, train))
        return x + layers.Conv(self.features, name="conv2")(y)


class ResNet(nn.Module):
    """A backbone from images to pooled features. The default is GEM's reduced ResNet-18.

    Attributes:
        width: Channels of the first stage. Each later stage doubles them and halves the size.
        blocks: Blocks in each stage.
        large_stem: Open with ImageNet's 7x7 convolution and max-pool, which quarter the size.
        strided_stem: Give the 3x3 stem a stride of 2, which quarters the work.
        preactivation: Normalise before each convolution, with no norm or ReLU after the last.
        pixel_mean: Subtracted from each channel.
        pixel_std: Divides each channel after that.
        bfloat16: Keep activations and convolutions in bfloat16. Weights, norm statistics and
            features stay float32.
        bottleneck: Use ResNet-50's blocks, which put out four times as many channels.
    """

    width: int = 20
    blocks: tuple[int, ...] = (2, 2, 2, 2)
    large_stem: bool = False
    strided_stem: bool = False
    preactivation: bool = False
    pixel_mean: tuple[float, ...] = (0.0, 0.0, 0.0)
    pixel_std: tuple[float, ...] = (1.0, 1.0, 1.0)
    bfloat16: bool = False
    bottleneck: bool = False

    @nn.compact
    def __call__(
        self, images: jax.Array, mask: jax.Array, train: bool, mixing: jax.Array | None = None
    ) -> jax.Array:
        """Embeds images.

        Args:
            images: Floats in [0, 1], `[N, H, W, 3]`.
            mask: `[N]`, false for padding, which then has no effect on other rows.
            train: Normalise with the batch's statistics, and update the running ones.
            mixing: `[N, N]`. After half of the stages, each row becomes this mixture of the rows.

        Returns:
            Features, `[N, width * 2 ** (len(blocks) - 1)]`, or four times that with `bottleneck`.
        """
        x = (images - jnp.array(self.pixel_mean)) / jnp.array(self.pixel_std)
        x = jnp.moveaxis(x.astype(jnp.bfloat16) if self.bfloat16 else x, 0, layers.BATCH_AXIS)
        size, stride = (7, 2) if self.large_stem else (3, 1 + self.strided_stem)
        x = layers.Conv(self.width, size, stride, name="stem")(x)
        if not self.preactivation:
            x = nn.relu(layers.BatchNorm(name="stem_norm")(x, mask, train))
        if self.large_stem:
            x = layers.MaxPool()(x)
        kind: Any = _PreactivationBlock if self.preactivation else _Block
        kind = _Bottleneck if self.bottleneck else kind
        for stage, count in enumerate(self.blocks):
            if mixing is not None and stage == len(self.blocks) // 2:
                mixed = jnp.tensordot(mixing.astype(x.dtype), x, (1, layers.BATCH_AXIS))
                x = jnp.moveaxis(mixed, 0, layers.BATCH_AXIS)
            for block in range(count):
                stride = 2 if stage > 0 and block == 0 else 1
                name = f"stage{stage}_block{block}"
                x = kind(self.width * 2**stage, stride, name=name)(x, mask, train)
            self.sow(layers.MAPS, "maps", x)
        return layers.widen(x).mean(layers.SPATIAL_AXES)
