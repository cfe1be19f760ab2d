"""Draws rows of images, each with its class's name and its first image set apart."""

import importlib.resources
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from ocl_jax.data.tasks import Batch

_SIDE, _GAP, _APART = 64, 3, 14
_NAME_WIDTH, _NAME_LETTERS, _HEADER = 130, 18, 24


def save(sheet: Batch, class_names: Sequence[str], path: Path) -> None:
    """Saves a batch `[rows, columns]` of anchors, and what each fetched, as a picture."""
    (rows, columns), cell = sheet.mask.shape, _SIDE + _GAP
    lefts = _NAME_WIDTH + cell * np.arange(columns + 1) + _APART * (np.arange(columns + 1) > 0)
    picture = Image.new("RGB", (max(lefts[-1], lefts[1] + 140), _HEADER + rows * cell), "white")
    draw, font = ImageDraw.Draw(picture), font_of(12)
    draw.text((lefts[0], 4), "Anchor", "black", font)
    draw.text((lefts[1], 4), "Fetched, best first", "black", font)
    for row, column in np.argwhere(sheet.mask):
        image, top = Image.fromarray(np.asarray(sheet.images[row, column])), _HEADER + row * cell
        enlarged = max(image.size) <= _SIDE
        image = image.resize((_SIDE, _SIDE), Image.Resampling.NEAREST if enlarged else None)
        picture.paste(image, (int(lefts[column]), int(top)))
        if column == 0:
            name = " ".join(class_names[int(sheet.labels[row, 0])].split())
            if len(name) > _NAME_LETTERS:
                name = f"{name[: _NAME_LETTERS - 8]}…{name[-7:]}"
            draw.text((6, top + _SIDE // 2 - 8), name, "black", font)
    path.parent.mkdir(exist_ok=True)
    picture.save(path)


def font_of(size: int) -> ImageFont.FreeTypeFont:
    """Matplotlib's font, since Pillow's own has hardly more than ASCII."""
    file = importlib.resources.files("matplotlib") / "mpl-data/fonts/ttf/DejaVuSans.ttf"
    return ImageFont.truetype(str(file), size)
