"""Names on contact sheets are legible in any script."""

import numpy as np
import pytest
from fontTools.fontBuilder import FontBuilder
from fontTools.pens.ttGlyphPen import TTGlyphPen
from PIL import Image, ImageDraw

from ocl_jax.reporting import lettering


@pytest.fixture
def system_fonts(monkeypatch):
    files = []
    monkeypatch.setattr(lettering, "_system_fonts", lambda: files)
    lettering.font_with.cache_clear()
    yield files
    lettering.font_with.cache_clear()


def ink(text, width=200):
    picture = Image.new("L", (300, 30), "white")
    lettering.write(ImageDraw.Draw(picture), (0, 0), text, 20, width)
    return np.asarray(picture) < 128


def test_a_letter_without_a_font_is_spelled_out(system_fonts):
    np.testing.assert_array_equal(ink("a猫"), ink("a<U+732B>"))
    assert (ink("猫") != ink("犬")).any()


def test_a_font_that_has_the_letter_is_used_for_it_alone(system_fonts, tmp_path):
    """The font has one letter, a black square of 16 pixels a side."""
    pen, font = TTGlyphPen(None), FontBuilder(1000)
    pen.moveTo((0, 0))
    for point in ((0, 800), (800, 800), (800, 0)):
        pen.lineTo(point)
    pen.closePath()
    font.setupGlyphOrder([".notdef", "cat"])
    font.setupCharacterMap({ord("猫"): "cat"})
    font.setupGlyf({".notdef": TTGlyphPen(None).glyph(), "cat": pen.glyph()})
    font.setupHorizontalMetrics(dict.fromkeys([".notdef", "cat"], (1000, 0)))
    font.setupHorizontalHeader(ascent=800, descent=-200)
    font.setupNameTable({"familyName": "Cat", "styleName": "Regular"})
    font.save(tmp_path / "cat.ttf")
    (tmp_path / "damaged.ttf").write_bytes(b"junk")
    system_fonts += [str(tmp_path / "damaged.ttf"), str(tmp_path / "cat.ttf")]
    assert ink("猫").sum() == 16 * 16
    np.testing.assert_array_equal(ink("猫a")[:, 20:], ink("a")[:, :-20])


def test_a_long_name_keeps_to_its_room_and_keeps_both_ends(system_fonts):
    long = "Acura Integra Type R 200"
    assert not ink(long + "1", 120)[:, 121:].any()
    assert (ink(long + "1", 120) != ink(long + "2", 120)).any()
