import sys

import numpy as np
import pytest

from ocl_jax.data import load_dataset
from ocl_jax.errors import UserError
from tests.data import miniatures as mini
from tests.data.miniatures import load, put, refusal


def test_digits(data):
    digits = load("", "digits")
    assert digits.class_names == tuple("0123456789")
    assert digits.train.images.shape == (1442, 8, 8, 3)
    assert digits.train.images.sum(dtype=np.int64) == 21_546_024
    held_out, kept = np.bincount(digits.test.labels), np.bincount(digits.train.labels)
    np.testing.assert_allclose(held_out / (held_out + kept), 0.2, atol=0.01)

    train, test = digits.train, digits.test
    np.savez(data / "d.npz", x=train.images, y=train.labels, x_test=test.images, y_test=test.labels)
    assert load(data).fingerprint == digits.fingerprint


def test_any_set_can_be_resized(data):
    assert load("", "digits", image_size=12).test.images.shape == (355, 12, 12, 3)
    mini.svhn(data)
    assert load(data, "svhn", image_size=64).train.images.shape == (3, 64, 64, 3)


@pytest.mark.parametrize(
    ("name", "path", "options", "cause"),
    [
        ("cifar-100", "", {}, "Did you mean cifar100?"),
        ("custom", "", {}, "copy with --config.data.path"),
        ("cifar10", "no/such/folder", {}, "no/such/folder does not exist"),
        ("digits", "no/such/folder", {}, "does not exist"),
        ("custom", "http://127.0.0.1/data", {}, "not a local path"),
        ("tfds:namespace:name", "", {}, "not of the form"),
        ("tfds:", "", {}, "not of the form"),
        ("digits", "", {"image_size": -1}, "image_size must be 0 to 1024"),
    ],
)
def test_bad_arguments(name, path, options, cause):
    assert cause in refusal(path, name, **options)


def test_a_path_without_data(data):
    assert "holds no data set" in refusal(data)
    assert "holds no data set" in refusal(put(data / "notes.md", "hello"), "cifar10")


def test_a_tfds_set_without_its_library_names_the_package(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow_datasets", None)
    with pytest.raises(UserError, match="need the package tensorflow-datasets"):
        load_dataset("tfds:mnist")
