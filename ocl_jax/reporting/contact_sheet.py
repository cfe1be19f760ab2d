"""Draws a contact sheet: rows of images, each row with a heading and each image a caption."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from ocl_jax.reporting import lettering

Row = tuple[str, Sequence[tuple[np.ndarray | None, str]]]
"""A heading, and each image with its caption. None stands for an image that cannot be read."""

_GAP, _LINE, _NARROWEST = 6, 22, 640
_LARGE, _SMALL = 17, 13


def save(path: Path, title: str, rows: Sequence[Row], side: int) -> None:
    """Saves a picture with each image at this size."""
    cell, band = side + _GAP, side + 2 * _LINE + _GAP
    width = max(cell * max(len(cells) for _, cells in rows) - _GAP, _NARROWEST)
    picture = Image.new("RGB", (width + 2 * _GAP, 2 * _LINE + len(rows) * band), "white")
    draw = ImageDraw.Draw(picture)
    lettering.write(draw, (_GAP, _GAP), title, _LARGE, width)
    for row, (heading, cells) in enumerate(rows):
        top = 3 * _LINE + row * band
        lettering.write(draw, (_GAP, top - _LINE), heading, _LARGE, width)
        for column, (pixels, caption) in enumerate(cells):
            left = _GAP + column * cell
            if pixels is None:
                lettering.write(draw, (left, top), "(unreadable)", _SMALL, side)
            else:
                sharp = Image.Resampling.NEAREST if len(pixels) <= side else None
                picture.paste(Image.fromarray(pixels).resize((side, side), sharp), (left, top))
            lettering.write(draw, (left, top + side + 2), caption, _SMALL, side, "dimgray")
    path.parent.mkdir(exist_ok=True)
    picture.save(path)
