"""Random views of images, drawn on the device and independently for each image."""

import jax
import jax.numpy as jnp

from ocl_jax import _checks
from ocl_jax._arrays import fenced

__all__ = ["crop_and_flip", "random_view"]

LUMA = (0.299, 0.587, 0.114)


def random_view(
    key: jax.Array,
    images: jax.Array,
    *,
    crop_area: float = 0.5,
    flip: bool = True,
    color_jitter: float = 0.4,
    grayscale: float = 0.2,
) -> jax.Array:
    """SimCLR's view without blur or hue: a resized crop, a flip, colour jitter and greying.

    Args:
        key: A random key.
        images: Floats in [0, 1], `[N, H, W, 3]`.
        crop_area: The smallest share of the image that a crop keeps. 1 keeps all of it.
        flip: Mirror half of the images.
        color_jitter: Four images in five have their brightness, contrast and saturation each
            scaled by a factor within this of 1.
        grayscale: The share of images that lose their colour.

    Returns:
        Floats in [0, 1], of the same shape.
    """
    _checks.shape("images", images, ("N", "H", "W", 3))
    _checks.mask("flip", flip, ())
    images = _checks.pixels(images)
    images = _checks.nan_unless(_checks.is_pixel(images), images)  # Clipping would hide them.
    crop_area = _checks.share("crop_area", crop_area)
    _checks.shape("color_jitter", color_jitter, (), (1,))
    color_jitter = _checks.within("color_jitter", color_jitter, 0, 2)
    grayscale = _checks.share("grayscale", grayscale)
    crop_key, color_key = jax.random.split(key)
    images = _resized_crop(crop_key, images, crop_area, flip)
    return _recolor(color_key, images, color_jitter, grayscale)


def crop_and_flip(
    key: jax.Array, images: jax.Array, *, padding: int = 4, flip: bool = True
) -> jax.Array:
    """CIFAR's usual view: a crop of the original size from the image on black, and a flip.

    Args:
        key: A random key.
        images: `[N, H, W, C]` of any type.
        padding: The most pixels that an image is moved by, in each direction.
        flip: Mirror half of the images.
    """
    _, height, width, channels = _checks.shape("images", images, ("N", "H", "W", "C"))
    if height in (1, 3) and width == channels > 4:
        raise ValueError(f"images must have their channels last, not shape {images.shape}")
    _checks.mask("flip", flip, ())
    _checks.count("padding", padding, 0)
    return drawn_crop_and_flip(uniform(key, (len(images), 3)), images, padding, flip)


def drawn_crop_and_flip(draws: jax.Array, images: jax.Array, padding: int, flip: bool) -> jax.Array:
    """`crop_and_flip` with its randomness given: `[N, 3]`, uniform in [0, 1)."""
    padded = jnp.pad(images, [(0, 0), (padding, padding), (padding, padding), (0, 0)])
    corners = (draws[:, :2] * (2 * padding + 1)).astype(jnp.int32)
    crops = jax.vmap(lambda x, at: jax.lax.dynamic_slice(x, jnp.pad(at, (0, 1)), images.shape[1:]))(
        padded, corners
    )
    return jnp.where((flip & (draws[:, 2] < 0.5))[:, None, None, None], crops[:, :, ::-1], crops)


def uniform(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Draws for whole images. Unfenced, the CPU's compiler would draw again for every pixel."""
    return fenced(jax.random.uniform(key, shape))


def _resized_crop(key: jax.Array, images: jax.Array, min_area: float, flip: bool) -> jax.Array:
    count, height, width, _ = images.shape
    area, aspect, top, left, mirror = uniform(key, (5, count))
    area = min_area + (1 - min_area) * area
    # Aspect ratios are log-uniform from 3/4 to 4/3, or as far as the crop still fits.
    aspect = jnp.minimum(4 / 3, 1 / area) ** (2 * aspect - 1)
    rows = _resampler(height, jnp.sqrt(area / aspect), top)
    columns = _resampler(width, jnp.sqrt(area * aspect), left)
    columns = jnp.where((flip & (mirror < 0.5))[:, None, None], columns[:, ::-1], columns)
    return jnp.einsum("njw,niwc->nijc", columns, jnp.einsum("nih,nhwc->niwc", rows, images))


def _resampler(size: int, extent: jax.Array, offset: jax.Array) -> jax.Array:
    """Bilinear weights `[N, size, size]` that stretch a share `extent` of an axis over it all."""
    pixels = jnp.arange(size)
    source = (offset * (1 - extent) * size)[:, None] + extent[:, None] * (pixels + 0.5) - 0.5
    return jnp.maximum(1 - jnp.abs(jnp.clip(source, 0, size - 1)[..., None] - pixels), 0)


def _recolor(key: jax.Array, images: jax.Array, jitter: float, grayscale: float) -> jax.Array:
    draws = uniform(key, (5, len(images), 1, 1, 1))
    brightness, contrast, saturation = 1 + jitter * (2 * draws[:3] - 1) * (draws[3] < 0.8)

    def grey(x: jax.Array) -> jax.Array:
        return sum((w * x[..., c : c + 1] for c, w in enumerate(LUMA)), jnp.zeros(()))

    def blend(x: jax.Array, base: jax.Array, factor: jax.Array) -> jax.Array:
        return jnp.clip(base + factor * (x - base), 0, 1)

    images = jnp.clip(images * brightness, 0, 1)
    images = blend(images, grey(images).mean((1, 2), keepdims=True), contrast)
    return blend(images, grey(images), saturation * jnp.heaviside(draws[4] - grayscale, 1.0))
