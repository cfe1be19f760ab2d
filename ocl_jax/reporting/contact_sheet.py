"""Draws rows of images, each with its class's name and its first image set apart."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from ocl_jax.data.tasks import Batch
from ocl_jax.reporting import lettering

_SIDE, _GAP, _APART = 64, 3, 14
_NAME_WIDTH, _HEADER, _FONT_SIZE = 130, 24, 12


def save(sheet: Batch, class_names: Sequence[str], path: Path) -> None:
    """Saves a batch `[rows, columns]` of anchors, and what each fetched, as a picture."""
    (rows, columns), cell = sheet.mask.shape, _SIDE + _GAP
    lefts = _NAME_WIDTH + cell * np.arange(columns + 1) + _APART * (np.arange(columns + 1) > 0)
    picture = Image.new("RGB", (max(lefts[-1], lefts[1] + 140), _HEADER + rows * cell), "white")
    draw = ImageDraw.Draw(picture)
    for left, heading in zip(lefts, ("Anchor", "Fetched, best first"), strict=False):
        lettering.write(draw, (left, 4), heading, _FONT_SIZE, picture.width)
    for row, column in np.argwhere(sheet.mask):
        image, top = Image.fromarray(np.asarray(sheet.images[row, column])), _HEADER + row * cell
        enlarged = max(image.size) <= _SIDE
        image = image.resize((_SIDE, _SIDE), Image.Resampling.NEAREST if enlarged else None)
        picture.paste(image, (int(lefts[column]), int(top)))
        if column == 0:
            name = " ".join(class_names[int(sheet.labels[row, 0])].split())
            lettering.write(draw, (6, top + _SIDE // 2 - 8), name, _FONT_SIZE, _NAME_WIDTH - 8)
    path.parent.mkdir(exist_ok=True)
    picture.save(path)
