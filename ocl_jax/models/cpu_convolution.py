"""Convolution as matrix products, for the CPU.

XLA's CPU convolution has a slow weight gradient, and gets ten times slower again inside a loop
body. Here a 3x3 convolution at stride 1 is Winograd's F(4x4, 3x3) (Lavin and Gray, 2016), which
needs a quarter of the multiplications; any other is a product with the image's patches.

Activations are `[H, W, N, C]`, so that every spatial slice is a long contiguous run. Reverse-mode
derivatives of any order work; forward mode does not.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np

_TILE = 4
_WINDOW = 6
# Interpolation at 0, 1, -1, 2, -2 and infinity. Each matrix has one row per point.
_INPUT = np.array(
    [
        [4, 0, -5, 0, 1, 0],
        [0, -4, -4, 1, 1, 0],
        [0, 4, -4, -1, 1, 0],
        [0, -2, -1, 2, 1, 0],
        [0, 2, -1, -2, 1, 0],
        [0, 4, 0, -5, 0, 1],
    ]
)
_OUTPUT = np.array(
    [[1, 0, 0, 0], [1, 1, 1, 1], [1, -1, 1, -1], [1, 2, 4, 8], [1, -2, 4, -8], [0, 0, 0, 1]]
)
_KERNEL = np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24


def convolve(x: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    """Convolves `[H, W, N, C]` with an odd `[k, k, C, O]` kernel, padding each side by `k // 2`."""
    size, channels = min(x.shape[:2]), x.shape[-1]
    # In small layers the transforms cost more than they save, not least to compile.
    large = size >= _TILE and channels >= 16 and size * channels >= 256
    if kernel.shape[0] == 3 and stride == 1 and large:
        return _winograd(x, kernel)
    return _patch_product(x, kernel, stride)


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


def _winograd(x: jax.Array, kernel: jax.Array) -> jax.Array:
    height, width, batch, channels = x.shape
    x = jnp.pad(x, [(0, -height % _TILE), (0, -width % _TILE), (0, 0), (0, 0)])
    tiles = _to_points(x.reshape(*x.shape[:2], -1), True)
    points = _WINDOW * _WINDOW
    weights = jnp.asarray(np.kron(_KERNEL, _KERNEL), kernel.dtype) @ kernel.reshape(9, -1)
    products = tiles.reshape(points, -1, channels) @ weights.reshape(points, channels, -1)
    y = _to_pixels(products.reshape(*tiles.shape[:-1], -1), False)
    return y.reshape(*y.shape[:2], batch, -1)[:height, :width]


def _mix(matrix: np.ndarray, parts: list[jax.Array], axis: int) -> jax.Array:
    """Stacks the linear combinations of `parts` that the rows of `matrix` give."""
    combinations = [
        functools.reduce(jnp.add, [float(c) * p for c, p in zip(row, parts, strict=True) if c])
        for row in matrix
    ]
    return jnp.stack(combinations, axis)


def _expand(x: jax.Array, axis: int, overlap: bool) -> jax.Array:
    """Cuts `axis` into tiles, and evaluates each at the six points, on a new axis `axis // 2`."""
    tiled = x.reshape(*x.shape[:axis], -1, _TILE, *x.shape[axis + 1 :])
    parts = list(jnp.unstack(tiled, axis=axis + 1))
    if overlap:
        parts = [_shift(parts[-1], axis, 1), *parts, _shift(parts[0], axis, -1)]
    return _mix(_INPUT if overlap else _OUTPUT, parts, axis // 2)


def _contract(x: jax.Array, axis: int, overlap: bool) -> jax.Array:
    """The transpose of `_expand`."""
    parts = list(jnp.unstack(x, axis=axis // 2))
    matrix = _OUTPUT.T
    if overlap:
        # Only the first point reads the pixel before its tile, and only the last the one after.
        parts += [_shift(parts[0], axis, -1), _shift(parts[-1], axis, 1)]
        neighbours = np.array([[0, _INPUT[-1, -1]], [0, 0], [0, 0], [_INPUT[0, 0], 0]])
        matrix = np.hstack([_INPUT.T[1:-1], neighbours])
    y = _mix(matrix, parts, axis + 1)
    return y.reshape(*y.shape[:axis], -1, *y.shape[axis + 2 :])


def _shift(x: jax.Array, axis: int, by: int) -> jax.Array:
    padding = [(by, -by, 0) if i == axis else (0, 0, 0) for i in range(x.ndim)]
    return jax.lax.pad(x, jnp.zeros((), x.dtype), padding)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def _to_points(x: jax.Array, overlap: bool) -> jax.Array:
    """`[H, W, M]` to `[6, 6, H / 4, W / 4, M]`; with `overlap`, of the tiles and their borders."""
    return _expand(_expand(x, 0, overlap), 2, overlap)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def _to_pixels(x: jax.Array, overlap: bool) -> jax.Array:
    """The transpose of `_to_points`."""
    return _contract(_contract(x, 2, overlap), 0, overlap)


# The transposes that JAX derives pad every slice back to full size, which is much slower.
_to_points.defvjp(
    lambda x, overlap: (_to_points(x, overlap), None),
    lambda overlap, _, g: (_to_pixels(g, overlap),),
)
_to_pixels.defvjp(
    lambda x, overlap: (_to_pixels(x, overlap), None),
    lambda overlap, _, g: (_to_points(g, overlap),),
)
