"""Files that real programs wrote; `real/README.md` says which."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.data.miniatures import load, noise, put, training_labels

REAL = Path(__file__).parent / "real"


def test_a_workbook_from_a_spreadsheet_program(data):
    for number, image in enumerate(noise(5), 1):
        put(data / f"images/{number:03}.png", image)
    shutil.copy(REAL / "labels.xlsx", data)
    put(data / "~$labels.xlsx", b"Excel's lock")
    heron = "héron cendré"
    assert (
        training_labels(data)
        == training_labels(data / "labels.xlsx")
        == [heron, "白鷺", "7", heron]
    )


@pytest.mark.parametrize("name", ["merged.xlsx", "merged.ods"])
def test_a_label_that_is_merged_over_rows_counts_for_each(data, name):
    for number, image in enumerate(noise(5), 1):
        put(data / f"{number}.png", image)
    shutil.copy(REAL / name, data)
    assert training_labels(data) == ["heron", "heron", "heron", "crane", "crane"]


@pytest.mark.parametrize("name", ["upright.heic", "turned.heic"])
def test_a_heic_photo(name):
    (image,) = load(REAL / name, need_labels=False).train.images
    assert image.shape == (64, 96, 3)
    corners = [[(220, 30, 30), (30, 200, 30)], [(30, 30, 220), (240, 240, 240)]]
    np.testing.assert_allclose(image[16::32, 24::48], corners, atol=4)


def test_an_archive_from_the_zip_command():
    dataset = load(REAL / "birds.zip")
    assert dataset.class_names == ("héron cendré", "журавль", "白鷺")
    assert dataset.train.images[:, 0, 0, 0].tolist() == [40, 120, 80]
