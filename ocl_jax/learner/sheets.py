"""Draws a contact sheet: titled rows of images, each with a caption."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from PIL import Image, ImageDraw

from ocl_jax._text import shown
from ocl_jax.learner import features
from ocl_jax.training.contact_sheet import font_of

COLUMNS = 8

_SIDE, _GAP, _LINE = 128, 6, 22
_LETTERS = 100


def save(path: Path, title: str, rows: Mapping[str, Sequence[tuple[str, str]]]) -> None:
    """Saves a picture. Each row has a heading, and the path and the caption of its images."""
    rows = {heading: cells for heading, cells in rows.items() if cells}
    cell, band = _SIDE + _GAP, _SIDE + 2 * _LINE + _GAP
    picture = Image.new("RGB", (_GAP + COLUMNS * cell, 2 * _LINE + len(rows) * band), "white")
    draw, large, small = ImageDraw.Draw(picture), font_of(17), font_of(13)
    draw.text((_GAP, _GAP), shown(title)[:_LETTERS], "black", large)
    for row, (heading, cells) in enumerate(rows.items()):
        top = 3 * _LINE + row * band
        draw.text((_GAP, top - _LINE), shown(heading)[:_LETTERS], "black", large)
        images = features.read([file for file, _ in cells], _SIDE)
        for column, ((_, pixels), (_, caption)) in enumerate(zip(images, cells, strict=True)):
            left = _GAP + column * cell
            if isinstance(pixels, str):
                draw.text((left, top), "(unreadable)", "black", small)
            else:
                picture.paste(Image.fromarray(pixels), (left, top))
            draw.text((left, top + _SIDE + 2), caption, "dimgray", small)
    picture.save(path)
