"""Writes users' names into pictures, in whichever installed font has their letters."""

import functools
import importlib.resources
import itertools
from collections.abc import Iterator

from PIL import ImageDraw, ImageFont

from ocl_jax._text import printable


def write(
    draw: ImageDraw.ImageDraw,
    corner: tuple[int, int],
    text: str,
    size: int,
    width: int,
    colour: str = "black",
) -> None:
    """Draws a line of text. A letter that no font has is spelled as its code, such as U+732B.

    Args:
        draw: The picture.
        corner: The line's upper left corner.
        text: What to write.
        size: The font's size in pixels.
        width: The room for the line. A longer one loses its middle.
        colour: The text's colour.
    """
    letters = [c if font_with(c) else f"<U+{ord(c):04X}>" for c in printable(text)]
    kept = min(len(letters), width)
    while _width(line := _shortened(letters, kept), size) > width and kept > 1:
        kept -= 1
    left, baseline = float(corner[0]), corner[1] + _font(_usual_font(), size).getmetrics()[0]
    for run, font in _runs(line, size):
        draw.text((left, baseline), run, colour, font, anchor="ls")
        left += font.getlength(run)


def in_usual_font(text: str) -> str:
    """For Matplotlib: the text with each letter that its font lacks spelled as its code."""
    return "".join(c if font_with(c) == _usual_font() else f"<U+{ord(c):04X}>" for c in text)


@functools.cache
def font_with(letter: str) -> str | None:
    """Returns the file of a font that has a letter: Matplotlib's, or else one of the system's."""
    if _has(_usual_font(), letter):
        return _usual_font()
    return next((file for file in _system_fonts() if _has(file, letter)), None)


def _shortened(letters: list[str], kept: int) -> str:
    if kept == len(letters):
        return "".join(letters)
    return "".join([*letters[: kept - kept // 2], "…", *letters[len(letters) - kept // 2 :]])


def _runs(text: str, size: int) -> Iterator[tuple[str, ImageFont.FreeTypeFont]]:
    for file, run in itertools.groupby(text, font_with):
        yield "".join(run), _font(file, size)


def _width(text: str, size: int) -> float:
    return sum(font.getlength(run) for run, font in _runs(text, size))


@functools.cache
def _font(file: str, size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(file, size)


def _usual_font() -> str:
    """Pillow's own has hardly more than ASCII."""
    return str(importlib.resources.files("matplotlib") / "mpl-data/fonts/ttf/DejaVuSans.ttf")


@functools.cache
def _system_fonts() -> list[str]:
    from matplotlib import font_manager

    # A font of last resort has a box for every letter.
    files = [file for file in font_manager.findSystemFonts() if "lastresort" not in file.lower()]
    return sorted(files, key=lambda file: ("bold" in file.lower(), file))


def _has(file: str, letter: str) -> bool:
    from matplotlib import ft2font

    try:
        font = ft2font.FT2Font(file)
    except (OSError, RuntimeError):  # A damaged font.
        return False
    return bool(font.scalable and font.get_char_index(ord(letter)))
