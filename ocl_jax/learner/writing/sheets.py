"""Draws a contact sheet: titled rows of images, each with a caption."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from PIL import Image, ImageDraw

from ocl_jax.learner.inputs import features
from ocl_jax.reporting import lettering

COLUMNS = 8

_SIDE, _GAP, _LINE = 128, 6, 22
_LARGE, _SMALL = 17, 13


def save(path: Path, title: str, rows: Mapping[str, Sequence[tuple[str, str]]]) -> None:
    """Saves a picture. Each row has a heading, and the path and the caption of its images."""
    rows = {heading: cells for heading, cells in rows.items() if cells}
    cell, band = _SIDE + _GAP, _SIDE + 2 * _LINE + _GAP
    picture = Image.new("RGB", (_GAP + COLUMNS * cell, 2 * _LINE + len(rows) * band), "white")
    draw, width = ImageDraw.Draw(picture), picture.width - 2 * _GAP
    lettering.write(draw, (_GAP, _GAP), title, _LARGE, width)
    for row, (heading, cells) in enumerate(rows.items()):
        top = 3 * _LINE + row * band
        lettering.write(draw, (_GAP, top - _LINE), heading, _LARGE, width)
        images = features.read([file for file, _ in cells], _SIDE)
        for column, ((_, pixels), (_, caption)) in enumerate(zip(images, cells, strict=True)):
            left = _GAP + column * cell
            if isinstance(pixels, str):
                lettering.write(draw, (left, top), "(unreadable)", _SMALL, _SIDE)
            else:
                picture.paste(Image.fromarray(pixels), (left, top))
            lettering.write(draw, (left, top + _SIDE + 2), caption, _SMALL, _SIDE, "dimgray")
    picture.save(path)
