"""An image reads as a viewer shows it."""

import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageCms, PngImagePlugin

from ocl_jax.data.images import decode_image
from tests.data.miniatures import encode, noise

WHITE = (255, 255, 255)


def with_palette():
    image = Image.new("P", (2, 2), 1)
    image.putpalette([0, 0, 0, 10, 20, 30])
    return image


def flat(mode, colour):
    return Image.new(mode, (2, 2), colour)


@pytest.mark.parametrize(
    ("image", "kind", "options", "expected"),
    [
        (flat("1", 1), "PNG", {}, WHITE),
        (flat("L", 77), "PNG", {}, (77, 77, 77)),
        (flat("LA", (0, 0)), "PNG", {}, WHITE),
        (flat("RGBA", (255, 0, 0, 128)), "PNG", {}, (255, 127, 127)),
        (flat("RGB", (1, 2, 3)), "PNG", {"transparency": (1, 2, 3)}, WHITE),
        (flat("RGB", (1, 2, 3)), "PNG", {"icc_profile": b"broken"}, (1, 2, 3)),
        (flat("RGB", (1, 2, 3)), "PNG", {"exif": b"broken"}, (1, 2, 3)),
        (flat("RGB", (1, 2, 3)), "WEBP", {"lossless": True}, (1, 2, 3)),
        (with_palette(), "GIF", {}, (10, 20, 30)),
        (with_palette(), "PNG", {"transparency": 1}, WHITE),
        (flat("CMYK", (0, 255, 255, 0)), "JPEG", {}, (255, 0, 0)),
        (flat("CMYK", (255, 0, 255, 0)), "TIFF", {}, (0, 255, 0)),
        (flat("LAB", (137, 128, 128)), "TIFF", {}, (128, 128, 128)),
        (flat("I;16", 100 * 257), "PNG", {}, (100, 100, 100)),
        (flat("I;16", 100 * 257), "PPM", {}, (100, 100, 100)),
        (flat("I;16B", 100 * 257), "TIFF", {}, (100, 100, 100)),
        (flat("I", 2**29), "TIFF", {}, (64, 64, 64)),
        (flat("F", 0.2), "TIFF", {}, (51, 51, 51)),
    ],
)
def test_colour_modes(image, kind, options, expected):
    pixels, _ = decode_image(encode(image, kind, **options))
    assert (pixels.shape, pixels.dtype) == ((2, 2, 3), np.uint8)
    np.testing.assert_allclose(pixels[0, 0], expected, atol=1)


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "JPEG"])
@pytest.mark.parametrize(
    ("orientation", "show"),
    [
        (2, np.fliplr),
        (3, lambda stored: np.rot90(stored, 2)),
        (4, np.flipud),
        (5, lambda stored: stored.swapaxes(0, 1)),
        (6, lambda stored: np.rot90(stored, -1)),
        (7, lambda stored: np.rot90(stored, 2).swapaxes(0, 1)),
        (8, np.rot90),
    ],
)
def test_orientation(kind, orientation, show):
    image, exif = noise(1, 6)[0, :4], Image.Exif()
    exif[0x0112] = orientation
    stored, _ = decode_image(encode(image, kind))
    np.testing.assert_array_equal(decode_image(encode(image, kind, exif=exif))[0], show(stored))


def test_a_colour_profile_is_applied():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"tXYZ").replace(b"bXYZ", b"rXYZ").replace(b"tXYZ", b"bXYZ")
    swapped = swapped.replace("sRGB".encode("utf-16-be"), "BGR ".encode("utf-16-be"))
    for profile, expected in ((srgb, (255, 0, 0)), (swapped, (0, 0, 255))):
        pixels, _ = decode_image(encode(flat("RGB", (255, 0, 0)), icc_profile=profile))
        np.testing.assert_allclose(pixels[0, 0], expected, atol=1)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [12_300, 60_000])
def test_the_pixel_limit_applies_before_decoding(side):
    content = encode(flat("L", 0))
    header = b"IHDR" + struct.pack(">II", side, side) + content[24:29]
    with pytest.raises(ValueError, match="more than 150,000,000 pixels"):
        decode_image(content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:])


def test_resizing_averages_fine_detail():
    stripes = np.tile(np.array([0, 255], np.uint8), (64, 32))
    pixels, stored = decode_image(encode(stripes), 8)
    assert (pixels.shape, stored) == ((8, 8, 3), (64, 64))
    np.testing.assert_allclose(pixels, 127, atol=10)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (np.float32([300, 2150, 4000, np.nan]), [0, 128, 255, 0]),
        (np.float32([-2, -1, 0, 2]), [0, 64, 128, 255]),
        (np.float32([-1000, -800, 0, -3e38]), [0, 51, 255, 0]),
        (np.float32([-0.01, 0.2, 1.02, np.inf]), [0, 51, 255, 255]),
        (np.float32([-9999, 0.2, 0.4, 0.6]), [0, 51, 102, 153]),
        (np.float32([10, 20, 30, 200]), [10, 20, 30, 200]),
        (np.int32([0, 20, 40, 100]), [0, 51, 102, 255]),
        (np.int32([-1000, -600, 0, 1000]), [0, 51, 128, 255]),
        (np.int32([100_000, 120_000, 140_000, 200_000]), [0, 51, 102, 255]),
    ],
)
def test_a_tiff_of_measurements_keeps_its_contrast(values, expected):
    pixels, _ = decode_image(encode(values[None], "TIFF"))
    np.testing.assert_allclose(pixels[0, :, 0], expected, atol=1)


def test_a_png_with_much_metadata():
    info = PngImagePlugin.PngInfo()
    info.add_text("XML:com.adobe.xmp", "x" * 1_500_000, zip=True)
    content = encode(flat("RGB", (1, 2, 3)), pnginfo=info, icc_profile=bytes(1_500_000))
    assert decode_image(content)[0][0, 0].tolist() == [1, 2, 3]
