"""Decodes one image file into the RGB picture that a viewer shows."""

import functools
import importlib.util
import io
from typing import Any

import numpy as np
from PIL import Image, ImageOps, PngImagePlugin

MAX_PIXELS = 150_000_000

# Pillow knows more, but some of the others run outside programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "JPEG2000", "AVIF", "HEIF")
_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".jp2", ".avif", ".heic", ".heif"),
)
_BITS_PER_SAMPLE, _PHOTOMETRIC, _WHITE_IS_ZERO = 258, 262, 0  # TIFF's numbers.
_OVERSHOOT = 0.05  # Resampling leaves floating-point values a little outside their range.
_NO_DATA = 1e30  # Larger values mark missing pixels.


def is_image_name(name: str) -> bool:
    """Returns whether a file's name ends as an image's does."""
    return name.lower().endswith(_SUFFIXES)


def decode_image(
    content: bytes, size: int = 0, *, stretch: bool = True
) -> tuple[np.ndarray, tuple[int, int]]:
    """Decodes the first frame of an image file.

    Args:
        content: The file's bytes.
        size: The side of the square to resize to, or 0.
        stretch: If false, the picture keeps its shape, and may be larger than that square.

    Returns:
        The upright picture, uint8 `[H, W, 3]`, and the height and width at which it was stored.

    Raises:
        Exception: Of any kind, when the file is damaged or has more than `MAX_PIXELS` pixels.
    """
    if not content:
        raise ValueError("empty file")
    too_large = ValueError(f"more than {MAX_PIXELS:,} pixels")
    # Editors write megabytes of history into one chunk. Pillow's limit on all chunks still holds.
    PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY
    if content[4:8] == b"ftyp":  # The container of HEIC.
        _register_heic()
    try:
        image = Image.open(io.BytesIO(content), formats=_formats())
    except Image.UnidentifiedImageError:
        raise ValueError("not in a known image format") from None
    except Image.DecompressionBombError:
        raise too_large from None
    stored = image.height, image.width
    if image.height * image.width > MAX_PIXELS:
        raise too_large
    if size:
        image.draft(None, (2 * size, 2 * size))  # JPEG decodes much faster at a fraction.
    pixels = as_shown(image)
    return (resize(pixels, size) if size and stretch else pixels), stored


def as_shown(image: Image.Image) -> np.ndarray:
    """An opened image as a viewer shows it: upright, over white, and as uint8 `[H, W, 3]`."""
    tags = dict(getattr(image, "tag_v2", {}))
    image.load()
    return _to_rgb(_upright(image), tags)


def resize(pixels: np.ndarray, size: int) -> np.ndarray:
    """Stretches uint8 `[H, W, 3]` to `[size, size, 3]`, bicubically and with antialiasing."""
    if pixels.shape[:2] == (size, size):
        return pixels
    return np.asarray(Image.fromarray(pixels).resize((size, size), Image.Resampling.BICUBIC))


def over_white(rgba: np.ndarray) -> np.ndarray:
    """Lays uint8 `[..., 4]` over a white background, giving uint8 `[..., 3]`."""
    darkness = (255 - rgba[..., :3]).astype(np.uint16) * rgba[..., 3:]
    return (255 - (darkness + 127) // 255).astype(np.uint8)


@functools.cache
def _register_heic() -> None:
    # Python 3.15 has only the second build, and an export may be served without either.
    if name := next(filter(importlib.util.find_spec, ("pi_heif", "pillow_heif")), None):
        plugin = importlib.import_module(name)
        plugin.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)


def _formats() -> list[str]:
    Image.init()
    return [name for name in _FORMATS if name in Image.OPEN]


def _upright(image: Image.Image) -> Image.Image:
    try:
        ImageOps.exif_transpose(image, in_place=True)
    except Exception:  # Viewers show a picture whose metadata is broken.
        return image
    return image


def _to_rgb(image: Image.Image, tags: dict[int, Any]) -> np.ndarray:
    profile = image.info.get("icc_profile")
    if image.mode.startswith(("I", "F")):
        image = _to_eight_bits(image, tags)
    alpha = None
    if image.has_transparency_data:
        is_grey = image.mode in ("1", "L", "LA")
        image = image.convert("RGBA")
        alpha = np.asarray(image.getchannel("A"))
        image = image.convert("L" if is_grey else "RGB")
    elif image.mode not in ("RGB", "L", "CMYK"):
        image = image.convert("RGB")
    transform = _to_srgb(profile, image.mode) if isinstance(profile, bytes) else None
    pixels = np.asarray(transform.apply(image) if transform else image.convert("RGB"))
    return pixels if alpha is None else over_white(np.dstack([pixels, alpha]))


def _to_eight_bits(image: Image.Image, tags: dict[int, Any]) -> Image.Image:
    """Scales deep grey to 8 bits. Pillow's own conversion clips it instead."""
    values = np.asarray(image).astype(np.float32)
    black = 0.0
    if image.mode == "F":
        black, white = _float_range(values)
    elif image.mode == "I":
        black, white = _integer_range(values) if tags else (0, 2**16 - 1)
    else:
        white = 2 ** tags.get(_BITS_PER_SAMPLE, (16,))[0] - 1
    clipped = np.nan_to_num(values, nan=black).clip(black, white)
    grey = np.rint((clipped - black) * (255 / (white - black))).astype(np.uint8)
    if tags.get(_PHOTOMETRIC) == _WHITE_IS_ZERO:
        grey = 255 - grey
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return Image.fromarray(grey)


def _float_range(values: np.ndarray) -> tuple[float, float]:
    """Returns black and white: 0 and 1, 0 and 255, or else the image's own extremes."""
    low, high = _extremes(values)
    for white in (1, 255):
        if -_OVERSHOOT * high <= low and high <= white * (1 + _OVERSHOOT):
            return 0, white
    return (low, high) if high - low > 1 / _NO_DATA else (0, 255)


def _integer_range(values: np.ndarray) -> tuple[float, float]:
    """Returns black and white for a signed or 32-bit TIFF, whose type says little of its range."""
    low, high = _extremes(values)
    white = 2**16 - 1 if high < 2**16 else 2**31 - 1
    is_visible = -_OVERSHOOT * high <= low and high > white / 255
    return (0, white) if is_visible or low == high else (low, high)


def _extremes(values: np.ndarray) -> tuple[float, float]:
    """Returns the least and the greatest value, apart from marks of missing pixels."""
    real = values[np.abs(values) < _NO_DATA]
    negative = real[real < 0]
    if negative.size and negative.min() == negative.max():  # Such as -9999.
        real = real[real >= 0]
    return (float(real.min()), float(real.max())) if real.size else (0, 0)


@functools.lru_cache(maxsize=16)
def _to_srgb(profile: bytes, mode: str) -> Any:
    """Returns the transform from a colour profile, or None if it is sRGB already or unusable."""
    from PIL import ImageCms

    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if "srgb" in ImageCms.getProfileDescription(source).lower():
            return None
        return ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
    except (OSError, ImageCms.PyCMSError):
        return None
