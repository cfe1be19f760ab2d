"""Decodes one image file into the RGB picture that a viewer shows."""

import functools
import io
from typing import Any

import numpy as np
from PIL import Image, ImageOps

MAX_PIXELS = 150_000_000

# Pillow knows more, but some of the others run outside programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "JPEG2000", "AVIF", "HEIF")
# HEIC needs a Pillow plugin. It is listed so that such files are refused, not passed over.
_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".jp2", ".avif", ".heic", ".heif"),
)
_BITS_PER_SAMPLE, _PHOTOMETRIC, _WHITE_IS_ZERO = 258, 262, 0  # TIFF's numbers.


def is_image_name(name: str) -> bool:
    """Returns whether a file's name ends as an image's does."""
    return name.lower().endswith(_SUFFIXES)


def decode_image(content: bytes, size: int = 0) -> tuple[np.ndarray, tuple[int, int]]:
    """Decodes the first frame of an image file.

    Args:
        content: The file's bytes.
        size: The side of the square to resize to, or 0.

    Returns:
        The upright picture, uint8 `[H, W, 3]`, and the height and width at which it was stored.

    Raises:
        Exception: Of any kind, when the file is damaged or has more than `MAX_PIXELS` pixels.
    """
    if not content:
        raise ValueError("empty file")
    too_large = ValueError(f"more than {MAX_PIXELS:,} pixels")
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
    tags = dict(getattr(image, "tag_v2", {}))
    image.load()
    pixels = _to_rgb(_upright(image), tags)
    return (resize(pixels, size) if size else pixels), stored


def resize(pixels: np.ndarray, size: int) -> np.ndarray:
    """Stretches uint8 `[H, W, 3]` to `[size, size, 3]`, bicubically and with antialiasing."""
    if pixels.shape[:2] == (size, size):
        return pixels
    return np.asarray(Image.fromarray(pixels).resize((size, size), Image.Resampling.BICUBIC))


def over_white(rgba: np.ndarray) -> np.ndarray:
    """Lays uint8 `[..., 4]` over a white background, giving uint8 `[..., 3]`."""
    darkness = (255 - rgba[..., :3]).astype(np.uint16) * rgba[..., 3:]
    return (255 - (darkness + 127) // 255).astype(np.uint8)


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
    values = np.nan_to_num(np.asarray(image).astype(np.float32))
    if image.mode == "F":
        white = 1 if values.max() <= 1 else 255
    elif image.mode == "I":
        white = 2**16 - 1 if values.max() < 2**16 else 2**31 - 1
    else:
        white = 2 ** tags.get(_BITS_PER_SAMPLE, (16,))[0] - 1
    grey = np.rint(values.clip(0, white) * (255 / white)).astype(np.uint8)
    if tags.get(_PHOTOMETRIC) == _WHITE_IS_ZERO:
        grey = 255 - grey
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return Image.fromarray(grey)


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
