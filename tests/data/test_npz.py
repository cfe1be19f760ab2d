import numpy as np
import pytest

from ocl_jax.data.readers import npz
from tests.data.miniatures import assert_split, load, noise, put, refusal

IMAGES = noise(4, 5)
LABELS = np.array([1, 0, 1, 2])


def saved(data, **arrays):
    np.savez_compressed(data / "set.npz", **arrays)
    return data / "set.npz"


@pytest.mark.parametrize(
    "keys",
    [
        ("x_train", "y_train", "x_test", "y_test"),
        ("X_train", "Y_train", "X_valid", "Y_valid"),
        ("train_images", "train_labels", "val_images", "val_labels"),
        ("trainX", "trainY", "testX", "testY"),
    ],
)
def test_key_spellings(data, keys):
    arrays = (IMAGES[:3], LABELS[:3], IMAGES[3:], LABELS[3:])
    dataset = load(saved(data, **dict(zip(keys, arrays, strict=True))))
    assert_split(dataset.train, *arrays[:2])
    assert_split(dataset.test, *arrays[2:])


def test_a_file_for_each_part(data):
    np.savez(data / "train.npz", IMAGES, LABELS)
    np.savez(data / "test.npz", data=~IMAGES[:1], targets=LABELS[:1])
    assert_split(load(data).test, ~IMAGES[:1], [1])
    np.savez(data / "other.npz", IMAGES, LABELS)
    assert "give the path of one" in refusal(data)


@pytest.mark.parametrize(
    "stored",
    [
        IMAGES.transpose(0, 3, 1, 2),
        np.asfortranarray(IMAGES),
        IMAGES / 255,
        (IMAGES / 127.5 - 1).astype(np.float32),
        IMAGES.astype(np.float16),
        IMAGES.astype(">i8"),
        IMAGES.astype(np.uint16) * 257,
        np.concatenate([IMAGES, np.full((4, 5, 5, 1), 255, np.uint8)], -1),
    ],
    ids=["nchw", "fortran", "unit", "signed", "float", "integer", "deep", "alpha"],
)
def test_pixel_forms(data, stored, monkeypatch):
    monkeypatch.setattr(npz, "_BLOCK_BYTES", 250)
    assert_split(load(saved(data, images=stored, labels=LABELS)).train, IMAGES, LABELS)


@pytest.mark.parametrize("shape", [(4, 5, 5), (4, 5, 5, 1), (4, 1, 5, 5)])
def test_grey(data, shape):
    dataset = load(saved(data, x=IMAGES[..., 0].reshape(shape), y=LABELS))
    assert_split(dataset.train, IMAGES[..., [0, 0, 0]], LABELS)


def test_both_parts_share_one_scale(data):
    bright, dark = np.full((1, 5, 5), 200.0), np.ones((1, 5, 5))
    dataset = load(saved(data, x_train=bright, y_train=[0], x_test=dark, y_test=[0]))
    assert dataset.test.images.max() == 1


@pytest.mark.parametrize(
    ("arrays", "names"),
    [
        ({"y": LABELS[:, None]}, "0 1 2"),
        ({"y": LABELS.astype(float)}, "0 1 2"),
        ({"y": np.eye(3)[LABELS]}, "0 1 2"),
        ({"y": [10, 7, 10, 500]}, "7 10 500"),
        ({"y": ["cat", "ant", "cat", "dög"]}, "ant cat dög"),
        ({"y": [b"cat", b"ant", b"cat", b"dog"]}, "ant cat dog"),
        ({"y": LABELS, "class_names": ["z", "y", "x", "w"]}, "z y x w"),
    ],
)
def test_label_forms(data, arrays, names):
    dataset = load(saved(data, x=IMAGES, **arrays))
    assert dataset.class_names == tuple(names.split())
    assert_split(dataset.train, IMAGES, LABELS)


def test_without_labels(data):
    path = saved(data, images=IMAGES)
    assert "no labels" in refusal(path)
    assert_split(load(path, need_labels=False).train, IMAGES, [-1] * 4)


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"pictures": IMAGES}, "has the keys ['pictures']"),
        ({"x": IMAGES, "y": LABELS.astype(object)}, "pickled objects"),
        ({"x": IMAGES, "y": LABELS[:3]}, "3 labels for 4 images"),
        ({"x": IMAGES, "y": LABELS / 2}, "neither whole numbers nor text"),
        ({"x": IMAGES, "y": np.ones((4, 2))}, "one label for each image"),
        ({"x": IMAGES, "y": LABELS, "classes": ["a", "b"]}, "has the label 2"),
        ({"x": IMAGES, "y": LABELS - 1}, "1 of the 4 training images"),
        ({"x": IMAGES.reshape(4, -1), "y": LABELS}, "shape (4, 75)"),
        ({"x": IMAGES / 50 - 2, "y": LABELS}, "without standardisation"),
        ({"x": IMAGES * np.nan, "y": LABELS}, "NaN"),
        ({"x": IMAGES[:0], "y": LABELS[:0], "classes": ["a"]}, "no training images"),
    ],
)
def test_bad_arrays(data, arrays, cause):
    assert cause in refusal(saved(data, **arrays))


def test_a_damaged_file(data):
    np.savez(data / "set.npz", x=IMAGES, y=LABELS)
    content = bytearray((data / "set.npz").read_bytes())
    content[content.index(IMAGES.tobytes()) + 9] ^= 1
    assert "set.npz is damaged" in refusal(put(data / "set.npz", content))
    assert "set.npz is damaged" in refusal(put(data / "set.npz", content[:200]))


@pytest.mark.parametrize(
    "names",
    [
        "train_images.npz train_labels.npz test_images.npz test_labels.npz",
        "kanji-train-imgs.npz kanji-train-labels.npz kanji-dev-imgs.npz kanji-dev-labels.npz",
        "X_train.npy y_train.npy X_test.npy y_test.npy",
        "images.npz labels.npz image_val.npz label_val.npz",
        "train/x.npz train/y.npz eval/x.npz eval/y.npz",
    ],
)
def test_a_file_for_each_array(data, names):
    arrays = (IMAGES[:3], LABELS[:3], IMAGES[3:], LABELS[3:])
    for name, array in zip(names.split(), arrays, strict=True):
        (np.savez if name.endswith("z") else np.save)(put(data / name, b""), array)
    dataset = load(data)
    assert_split(dataset.train, *arrays[:2])
    assert_split(dataset.test, *arrays[2:])
