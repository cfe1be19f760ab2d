"""Convolution for the CPU, where XLA's own has a slow gradient, ten times slower again in a loop.

A 3x3 convolution at stride 1 is Winograd's, or XLA's with gradients of our own if it has few
channels. Any other is a product with the image's patches. Activations are `[H, W, N, C]`, so that
every spatial slice is a long contiguous run. Reverse-mode derivatives of any order work; forward
mode does not.
"""

import jax
import jax.numpy as jnp

from ocl_jax.models import winograd

# With fewer channels than the first, patches are small. With fewer than the second, moving
# Winograd's points through memory costs more than its products save.
_FEW_CHANNELS = range(8, 32)


def convolve(x: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    """Convolves `[H, W, N, C]` with an odd `[k, k, C, O]` kernel, padding each side by `k // 2`."""
    size, _, channels, outputs = kernel.shape
    if size != 3 or stride > 1 or min(x.shape[:2]) < 3 or channels < _FEW_CHANNELS.start:
        return _patch_product(x, kernel, stride)
    # An export's batch has no size yet, which `_direct` needs.
    is_direct = max(channels, outputs) in _FEW_CHANNELS and isinstance(x.shape[2], int)
    return (_direct if is_direct else winograd.convolve)(x, kernel)


@jax.custom_vjp
def _direct(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """Reads the batch as one wide image, in which a pixel's neighbours are `N` columns away."""
    height, width, batch, channels = x.shape
    wide = jax.lax.conv_general_dilated(
        x.reshape(1, height, width * batch, channels),
        kernel,
        window_strides=(1, 1),
        padding=[(1, 1), (batch, batch)],
        rhs_dilation=(1, batch),
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
    )
    return wide.reshape(height, width, batch, -1)


def _direct_gradients(inputs: tuple[jax.Array, ...], gradient: jax.Array) -> tuple[jax.Array, ...]:
    x, kernel = inputs
    if winograd.takes_bands(x):
        return jax.vjp(winograd.convolve, x, kernel)[1](gradient)
    (of_kernel,) = jax.vjp(lambda kernel: winograd.convolve(x, kernel), kernel)[1](gradient)
    return _direct(gradient, kernel[::-1, ::-1].swapaxes(2, 3)), of_kernel


_direct.defvjp(lambda x, kernel: (_direct(x, kernel), (x, kernel)), _direct_gradients)


def _patch_product(x: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    size, pad = kernel.shape[0], kernel.shape[0] // 2
    rows, columns = (-(-length // stride) for length in x.shape[:2])
    reach = (size - 1) // stride
    # A reshape in place of strided slices, whose gradients are slow.
    padded = jnp.pad(
        x,
        [
            (pad, (rows + reach) * stride - x.shape[0] - pad),
            (pad, (columns + reach) * stride - x.shape[1] - pad),
            (0, 0),
            (0, 0),
        ],
    ).reshape(rows + reach, stride, columns + reach, stride, *x.shape[2:])
    taps = [
        padded[i // stride :, i % stride, j // stride :, j % stride][:rows, :columns]
        for i in range(size)
        for j in range(size)
    ]
    patches = jnp.concatenate(taps, axis=-1)
    flat = patches.reshape(-1, patches.shape[-1]) @ kernel.reshape(-1, kernel.shape[-1])
    return flat.reshape(rows, columns, x.shape[2], -1)
