"""Winograd's F(4x4, 3x3) convolution (Lavin and Gray, 2016): a quarter of the multiplications.

Each tile of 4x4 pixels, with its border, becomes the values of a polynomial at 6x6 points, where a
convolution is one product for each point. The transforms are matrix products too, with a matrix
that covers a whole side of the image. Most of it is zeros, but a CPU multiplies it as fast as it
can copy the image. The points of a large batch would not fit in the cache, so a loop takes one band
of tiles at a time.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np

_TILE, _POINTS = 4, 6
_LONGEST_SIDE = 64  # Beyond it the zeros cost too much.
# With fewer rows, or fewer values in a row, a loop over bands costs more than it saves.
_LEAST_ROWS, _LEAST_ROW_VALUES = 16, 12_000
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
    if takes_bands(x):
        return _in_bands(x, kernel)
    weights = _weights(kernel).reshape(_POINTS, 1, _POINTS, channels, -1)
    weights = weights.repeat(-(-height // _TILE), 1)
    weights = weights.reshape(-1, *weights.shape[3:])
    points = _to_points(x.reshape(height, width, -1), (height, width), True)
    products = points.reshape(len(weights), -1, channels) @ weights
    y = _to_pixels(products.reshape(*points.shape[:2], -1), (height, width), False)
    return y.reshape(height, width, batch, -1)


def takes_bands(x: jax.Array) -> bool:
    """Whether `convolve` loops over the bands of `[H, W, N, C]`. An export has no `N` yet."""
    is_large = isinstance(x.shape[2], int) and x.size >= len(x) * _LEAST_ROW_VALUES
    return is_large and len(x) >= _LEAST_ROWS and len(x) % _TILE == 0


def _weights(kernel: jax.Array) -> jax.Array:
    """The kernel at each point, `[36, C, O]`."""
    points = jnp.asarray(np.kron(_KERNEL, _KERNEL), kernel.dtype) @ kernel.reshape(9, -1)
    return points.reshape(-1, *kernel.shape[2:])


def _rows(x: jax.Array, start: jax.Array, count: int) -> jax.Array:
    """Some rows of `[H, W, N, C]`, as `[count, W, N * C]`."""
    # Merged any earlier, the axes would keep the loop that makes `x` from being vectorised.
    return jax.lax.dynamic_slice_in_dim(x, start, count).reshape(count, x.shape[1], -1)


def _band(x: jax.Array, index: jax.Array, weights: jax.Array) -> jax.Array:
    """One band of the output, `[4, W, N * O]`, from the six rows of `[H, W, N, C]` around it."""
    height, width, _, channels = x.shape
    start = jnp.clip(_TILE * index - 1, 0, height - _POINTS)
    matrix = jnp.asarray(_matrix(height, True).reshape(_POINTS, -1, height), x.dtype)[:, index]
    rows = _across(_matrix(width, True), _rows(x, start, _POINTS))
    points = _down(jax.lax.dynamic_slice_in_dim(matrix, start, _POINTS, 1), rows)
    products = points.reshape(len(weights), -1, channels) @ weights
    return _to_pixels(products.reshape(*points.shape[:2], -1), (_TILE, width), False)


@jax.custom_vjp
def _in_bands(x: jax.Array, kernel: jax.Array) -> jax.Array:
    weights = _weights(kernel)
    bands = jax.lax.map(lambda index: _band(x, index, weights), jnp.arange(len(x) // _TILE))
    return bands.reshape(*x.shape[:3], -1)


def _band_gradients(inputs: tuple[jax.Array, ...], gradient: jax.Array) -> tuple[jax.Array, ...]:
    """Both gradients in one loop, since `<g, convolve(x, k)> = <convolve(g, mirrored k), x>`."""
    x, kernel = inputs
    weights, to_kernel = jax.vjp(lambda k: _weights(k[::-1, ::-1].swapaxes(2, 3)), kernel)

    def add_band(total: jax.Array, index: jax.Array) -> tuple[jax.Array, jax.Array]:
        band, to_weights = jax.vjp(functools.partial(_band, gradient, index), weights)
        return total + to_weights(_rows(x, _TILE * index, _TILE))[0], band

    # Two bands at a time keep two cores busy.
    indices = jnp.arange(len(x) // _TILE)
    total, bands = jax.lax.scan(add_band, jnp.zeros_like(weights), indices, unroll=2)
    return bands.reshape(x.shape), *to_kernel(total)


_in_bands.defvjp(lambda x, kernel: (_in_bands(x, kernel), (x, kernel)), _band_gradients)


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


def _down(matrix: np.ndarray | jax.Array, x: jax.Array) -> jax.Array:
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
