"""Names on contact sheets stay distinct, in any script and at any length."""

import numpy as np
from PIL import Image

from ocl_jax.reporting import contact_sheet


def ink(caption, folder):
    contact_sheet.save(
        folder / "a.png", "", [("", [(np.full((4, 4, 3), 255, "u1"), caption)])], 120
    )
    return np.asarray(Image.open(folder / "a.png").convert("L")) < 128


def test_a_letter_that_the_font_lacks_is_spelled_out(tmp_path):
    np.testing.assert_array_equal(ink("a猫", tmp_path), ink("a<U+732B>", tmp_path))
    assert (ink("猫", tmp_path) != ink("犬", tmp_path)).any()


def test_a_long_name_keeps_to_its_room_and_keeps_both_ends(tmp_path):
    first, second = (ink(f"Acura Integra Type R 200{year}", tmp_path) for year in (1, 2))
    assert not first[:, 127:].any()
    assert (first != second).any()
