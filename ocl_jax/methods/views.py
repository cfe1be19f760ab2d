"""The weak and strong views of FixMatch (Sohn et al., 2020), scaled to the image's size."""

import jax
import jax.numpy as jnp

from ocl_jax import augment

# Colour operations come first, the identity among them; then rotation, two shears and two shifts.
_COLOR_OPERATIONS, _OPERATIONS = 9, 14


def weak(key: jax.Array, images: jax.Array, flip: bool) -> jax.Array:
    """Returns images `[N, H, W, 3]` shifted by up to an eighth of the side, and perhaps flipped."""
    return augment.crop_and_flip(key, images, padding=min(images.shape[1:3]) // 8, flip=flip)


def strong(key: jax.Array, images: jax.Array, flip: bool) -> jax.Array:
    """Returns a weak view of `[N, H, W, 3]`, after RandAugment and Cutout.

    Two of RandAugment's operations are drawn, and each acts on half of the images.
    """
    weak_key, key = jax.random.split(key)
    draws = augment.uniform(key, (3, 4, len(images)))

    def one_round(images: jax.Array, draws: jax.Array) -> tuple[jax.Array, None]:
        which = jnp.where(draws[0] < 0.5, (draws[1] * _OPERATIONS).astype(jnp.int32), 0)
        level, sign = (1 + jnp.floor(9 * draws[2])) / 10, jnp.where(draws[3] < 0.5, -1, 1)
        return jax.vmap(operate)(images, which, level, sign), None

    images, _ = jax.lax.scan(one_round, weak(weak_key, images, flip), draws[:2])
    return jax.vmap(_cut_out)(images, draws[2, 0], draws[2, 1])


def operate(image: jax.Array, which: jax.Array, level: jax.Array, sign: jax.Array) -> jax.Array:
    """Applies operation `which` to `[H, W, 3]` in [0, 1], at a level in [0, 1]."""
    grey, factor = (image @ jnp.array(augment.LUMA))[..., None], 0.1 + 1.8 * level
    low, high = image.min((0, 1)), image.max((0, 1))
    step = 2 ** (4 + jnp.floor(4 * level)) / 255
    recolored = [
        image,
        jnp.where(high > low, (image - low) / jnp.maximum(high - low, 1e-6), image),
        _equalize(image),
        jnp.where(image < 1 - level, image, 1 - image),
        jnp.floor(image / step + 1e-4) * step,
        # Colour, contrast, brightness and sharpness each blend with an image that has none.
        *(base + factor * (image - base) for base in (grey, grey.mean(), 0, _smooth(image))),
    ]
    image = jnp.select([which == i for i in range(_COLOR_OPERATIONS)], recolored, image)
    amounts = jnp.where(which == jnp.arange(_COLOR_OPERATIONS, _OPERATIONS), sign * level, 0)
    return _warp(jnp.clip(image, 0, 1), amounts * jnp.array([jnp.pi / 6, 0.3, 0.3, 0.3, 0.3]))


def _equalize(image: jax.Array) -> jax.Array:
    """Flattens each channel's histogram."""
    levels, channels = jnp.round(255 * image).astype(jnp.int32), jnp.arange(3)
    counts = jnp.zeros((256, 3)).at[levels, channels].add(1)
    darker = (jnp.cumsum(counts, 0) - counts)[levels, channels]
    most = darker.max((0, 1))
    return jnp.where(most > 0, darker / jnp.maximum(most, 1), image)


def _smooth(image: jax.Array) -> jax.Array:
    height, width, _ = image.shape
    padded = jnp.pad(image, [(1, 1), (1, 1), (0, 0)], mode="edge")
    window = [padded[i : i + height, j : j + width] for i in range(3) for j in range(3)]
    return sum(window, 4 * image) / 13


def _warp(image: jax.Array, amounts: jax.Array) -> jax.Array:
    """Rotates, shears and shifts about the centre, to the nearest pixel and on grey."""
    height, width, _ = image.shape
    angle, shear_x, shear_y, shift_x, shift_y = amounts
    y, x = jnp.arange(height)[:, None] - (height - 1) / 2, jnp.arange(width) - (width - 1) / 2
    rows = jnp.cos(angle) * y + (shear_y - jnp.sin(angle)) * x + shift_y * height
    columns = jnp.cos(angle) * x + (shear_x + jnp.sin(angle)) * y + shift_x * width
    rows = jnp.round(rows + (height - 1) / 2).astype(jnp.int32)
    columns = jnp.round(columns + (width - 1) / 2).astype(jnp.int32)
    inside = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
    return jnp.where(inside[..., None], image[rows, columns], 0.5)


def _cut_out(image: jax.Array, y: jax.Array, x: jax.Array) -> jax.Array:
    """Greys a square of half the image's size, whose centre is at these shares of it."""
    rows, columns = (
        jnp.abs((jnp.arange(size) + 0.5) / size - centre) < 0.25
        for size, centre in zip(image.shape, (y, x), strict=False)
    )
    return jnp.where((rows[:, None] & columns)[..., None], 0.5, image)
