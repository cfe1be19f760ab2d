"""Winograd's F(4x4, 3x3) convolution (Lavin and Gray, 2016): a quarter of the multiplications.

Each tile of 4x4 pixels, with its border, becomes the values of a polynomial at 6x6 points, where a
convolution is one product for each point. The transforms are matrix products too, with a matrix
that covers a whole side of the image. Most of it is zeros, but a CPU multiplies it as fast as it
can copy the image, and there is no loop for XLA to compile.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np

_TILE, _POINTS = 4, 6
_LONGEST_SIDE = 64  # Beyond it the zeros cost too much.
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


def convolve(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """Convolves `[H, W, N, C]` with a `[3, 3, C, O]` kernel at stride 1, keeping its size."""
    height, width, batch, channels = x.shape
    if max(height, width) > _LONGEST_SIDE:
        return _in_halves(x, kernel, axis=int(width > height))
    weights = jnp.asarray(np.kron(_KERNEL, _KERNEL), kernel.dtype) @ kernel.reshape(9, -1)
    weights = weights.reshape(_POINTS, 1, _POINTS, channels, -1).repeat(-(-height // _TILE), 1)
    weights = weights.reshape(-1, *weights.shape[3:])
    points = _to_points(x.reshape(height, width, -1), (height, width), True)
    products = points.reshape(len(weights), -1, channels) @ weights
    y = _to_pixels(products.reshape(*points.shape[:2], -1), (height, width), False)
    return y.reshape(height, width, batch, -1)


def _in_halves(x: jax.Array, kernel: jax.Array, axis: int) -> jax.Array:
    """Each half takes a line of the other along, whose own outputs are dropped."""
    half, cut = x.shape[axis] // 2, functools.partial(jax.lax.slice_in_dim, axis=axis)
    first, second = (convolve(cut(x, *ends), kernel) for ends in [(0, half + 1), (half - 1, None)])
    return jnp.concatenate([cut(first, 0, half), cut(second, 1, None)], axis)


def _matrix(side: int, of_inputs: bool) -> np.ndarray:
    """`[6 * tiles, side]`: from a line of pixels to its tiles' points, in the order of points."""
    tiles, (block, border) = -(-side // _TILE), (_INPUT, 1) if of_inputs else (_OUTPUT, 0)
    padded = np.zeros((_POINTS, tiles, _TILE * tiles + 2 * border))
    for tile in range(tiles):
        padded[:, tile, _TILE * tile :][:, : block.shape[1]] = block
    return padded[..., border : border + side].reshape(-1, side)


def _down(matrix: np.ndarray, x: jax.Array) -> jax.Array:
    product = jnp.asarray(matrix, x.dtype) @ x.reshape(len(x), -1)
    return product.reshape(-1, *x.shape[1:])


def _across(matrix: np.ndarray, x: jax.Array) -> jax.Array:
    # Without the copies, XLA would transpose `x`.
    return jnp.broadcast_to(jnp.asarray(matrix, x.dtype), (len(x), *matrix.shape)) @ x


@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2))
def _to_points(x: jax.Array, sides: tuple[int, int], of_inputs: bool) -> jax.Array:
    """`[H, W, M]` to `[6 * rows of tiles, 6 * columns of tiles, M]`."""
    # In this order, the loop that makes `x` keeps its three axes, and is vectorised.
    return _down(_matrix(sides[0], of_inputs), _across(_matrix(sides[1], of_inputs), x))


@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2))
def _to_pixels(x: jax.Array, sides: tuple[int, int], of_inputs: bool) -> jax.Array:
    """The transpose of `_to_points`."""
    return _across(_matrix(sides[1], of_inputs).T, _down(_matrix(sides[0], of_inputs).T, x))


# The gradients that JAX derives would transpose the activations.
_to_points.defvjp(
    lambda x, *form: (_to_points(x, *form), None),
    lambda sides, of_inputs, _, gradient: (_to_pixels(gradient, sides, of_inputs),),
)
_to_pixels.defvjp(
    lambda x, *form: (_to_pixels(x, *form), None),
    lambda sides, of_inputs, _, gradient: (_to_points(gradient, sides, of_inputs),),
)
