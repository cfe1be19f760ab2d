"""Draws a contact sheet: rows of images, each row with a heading and each image a caption."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from ocl_jax._text import printable
from ocl_jax.reporting.run_plots import font_file, legible

Row = tuple[str, Sequence[tuple[np.ndarray | None, str]]]
"""A heading, and each image with its caption. None stands for an image that cannot be read."""

_GAP, _LINE, _NARROWEST = 6, 22, 640


def save(path: Path, title: str, rows: Sequence[Row], side: int) -> None:
    """Saves a contact sheet of these rows, with each image `side` pixels wide."""
    cell, band = side + _GAP, side + 2 * _LINE + _GAP
    width = max(cell * max(len(cells) for _, cells in rows) - _GAP, _NARROWEST)
    picture = Image.new("RGB", (width + 2 * _GAP, 2 * _LINE + len(rows) * band), "white")
    draw = ImageDraw.Draw(picture)
    large, small = (ImageFont.truetype(font_file(), size) for size in (17, 13))

    def write(x: int, y: int, text: str, font: ImageFont.FreeTypeFont, room: int) -> None:
        """Draws a line, dropping the middle of a long one, since names differ at their ends."""
        line = text = legible(printable(text))
        half = min(len(text) // 2, room)
        while half > 1 and font.getlength(line) > room:
            half -= 1
            line = f"{text[:half]}…{text[-half:]}"
        draw.text((x, y), line, "black", font)

    write(_GAP, _GAP, title, large, width)
    for row, (heading, cells) in enumerate(rows):
        top = 3 * _LINE + row * band
        write(_GAP, top - _LINE, heading, large, width)
        for column, (pixels, caption) in enumerate(cells):
            left = _GAP + column * cell
            if pixels is None:
                write(left, top, "(unreadable)", small, side)
            else:
                sharp = Image.Resampling.NEAREST if len(pixels) <= side else None
                picture.paste(Image.fromarray(pixels).resize((side, side), sharp), (left, top))
            write(left, top + side + 2, caption, small, side)
    path.parent.mkdir(exist_ok=True)
    picture.save(path)
