"""A shallow network that learns small images in a few epochs, after Jordan's airbench (2024).

It whitens 2x2 patches, and its convolutions start as the identity, so that it needs no warm-up
and no shortcuts. Airbench whitens with the eigenvectors of its training patches. In photographs
those are close to Haar wavelets of brightness and of two colour differences, which we use instead,
so that no task's images have to be seen in advance.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from ocl_jax._arrays import exact_product, join
from ocl_jax._options import check_blocks, option
from ocl_jax.models import layers

_HAAR = np.array([[1, 1], [1, -1]]) / 2**0.5
_COLOURS = np.array([[1, 1, 1], [1, 0, -1], [1, -2, 1]]) / np.sqrt([[3], [2], [6]])
_BASIS = np.kron(np.kron(_HAAR, _HAAR), _COLOURS).T
# Round figures for photographs of 32 pixels: each wavelet's share, times each colour's variance.
_VARIANCES = np.outer([1, 1 / 30, 1 / 30, 1 / 200], [0.65, 0.05, 0.01]).ravel()
_GREY = 0.47


class FastNet(nn.Module):
    """A shallow convolutional backbone that trains quickly on a CPU.

    Attributes:
        width: The number of channels in the first stage. Each later stage doubles it.
        blocks: The number of convolutions in each stage. A 2x2 max-pool follows the first of them.
        stride: The stride of the 2x2 patches. 1 takes four times as many, which suits one more
            stage.
        noise: Added to each variance before the patches are whitened. A larger value magnifies fine
            detail less, which suits adversarial training.
        bfloat16: Compute activations and convolutions in bfloat16.
    """

    width: int = option(64, low=1, high=4096)
    blocks: tuple[int, ...] = (2, 2)
    stride: int = option(2, low=1, high=2)
    noise: float = option(5e-4, above=0)
    bfloat16: bool = False

    def __post_init__(self) -> None:
        check_blocks(self.blocks)
        super().__post_init__()

    @nn.compact
    def __call__(self, images: jax.Array, mask: jax.Array, train: bool) -> jax.Array:
        """Embeds floats in [0, 1], `[N, H, W, 3]`, as `[N, d]`; see `ResNet`."""
        whitening = _BASIS / np.sqrt(_VARIANCES + self.noise)
        patches = _patches(jnp.moveaxis(images - _GREY, 0, layers.BATCH_AXIS), self.stride)
        x = nn.relu(exact_product(patches, np.hstack([whitening, -whitening]).astype(np.float32)))
        x = x.astype(jnp.bfloat16) if self.bfloat16 else x
        for stage, count in enumerate(self.blocks):
            for number in range(count):
                name, width = f"stage{stage}_{number}", self.width * 2**stage
                x = layers.Conv(width, kernel_init=_identity, name=f"{name}_conv")(x)
                x = x if number else _largest(_cells(x))
                x = nn.relu(layers.BatchNorm(name=f"{name}_norm")(x, mask, train))
                self.sow(layers.MAPS, "maps", x)
        return layers.widen(x).mean(layers.SPATIAL_AXES)


def _identity(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Passes each input channel on. Any further outputs are random."""
    kept = np.arange(min(shape[2:]))
    return layers.kernel_init(key, shape).at[..., kept].set(0).at[1, 1, kept, kept].set(1)


def _patches(x: jax.Array, stride: int) -> jax.Array:
    """Each 2x2 patch of `[H, W, N, 3]` as 12 channels."""
    if stride == 2:
        cells = _cells(x).transpose(0, 2, 4, 1, 3, 5)
        return cells.reshape(*cells.shape[:3], -1)
    padded = jnp.pad(x, [(0, 1), (0, 1), (0, 0), (0, 0)], mode="edge")
    return join([padded[i : i + len(x), j : j + x.shape[1]] for i in (0, 1) for j in (0, 1)], -1)


def _cells(x: jax.Array) -> jax.Array:
    """`[H, W, N, C]` as `[H / 2, 2, W / 2, 2, N, C]`. An odd side is padded with zeros."""
    x = jnp.pad(x, [(0, len(x) % 2), (0, x.shape[1] % 2), (0, 0), (0, 0)])
    return x.reshape(len(x) // 2, 2, x.shape[1] // 2, 2, *x.shape[2:])


@jax.custom_vjp
def _largest(cells: jax.Array) -> jax.Array:
    """Each cell's maximum. The gradient that JAX derives pads four slices back to full size."""
    upper, lower = (jnp.maximum(cells[:, i, :, 0], cells[:, i, :, 1]) for i in (0, 1))
    return jnp.maximum(upper, lower)


def _to_the_largest(kept: tuple[jax.Array, jax.Array], gradient: jax.Array) -> tuple[jax.Array]:
    cells, largest = kept
    ties = sum((cells[:, i, :, j] == largest).astype(cells.dtype) for i in (0, 1) for j in (0, 1))
    share = gradient / ties
    return (jnp.where(cells == largest[:, None, :, None], share[:, None, :, None], 0),)


_largest.defvjp(lambda cells: (y := _largest(cells), (cells, y)), _to_the_largest)
