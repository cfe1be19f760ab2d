"""Finds the images that are copies of others, by their pixels, so that none is in two parts."""

import hashlib

import numpy as np

from ocl_jax.errors import UserError

OWN_DATA = ("custom", "features")
"""The names of the data sets that are checked. The others stay as they were published."""


def digests(images: np.ndarray) -> list[bytes]:
    """Returns a digest for each of `[N, ...]` images; b"" for a blank one, which copies nothing."""
    rows = np.ascontiguousarray(images)
    pixels = rows.reshape(len(rows), -1, 3 if rows.ndim == 4 else 1) if len(rows) else rows
    return [
        b"" if np.array_equal(row[1:], row[:-1]) else hashlib.sha256(row).digest()[:16]
        for row in pixels
    ]


def warnings_of(copies: int, left: int) -> list[str]:
    """Returns what to say when so many test images were copies, and refuses if none is left."""
    if copies and not left:
        raise UserError(
            f"All {copies:,} test images are copies of training images, so nothing is left to test "
            "on; give the parts different images."
        )
    return [f"test images that are copies of training images, left out: {copies:,}"] * bool(copies)
