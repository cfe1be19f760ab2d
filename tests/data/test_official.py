"""The layouts that belong to one named data set."""

import os
import pickle
import shutil
import struct

import numpy as np
import pytest
import scipy.io

from ocl_jax.data.readers.stanford_cars import official_names
from ocl_jax.errors import UserError
from tests.data import miniatures as mini
from tests.data.miniatures import assert_split, load, noise, put, refusal


@pytest.mark.parametrize("classes", [10, 100])
@pytest.mark.parametrize("binary", [True, False])
@pytest.mark.parametrize("packed", [True, False])
def test_cifar(data, classes, binary, packed):
    folder, images, labels = mini.cifar(data, classes, binary)
    path = mini.pack(folder, "gztar") if packed else folder
    for dataset in (load(path, f"cifar{classes}"), load(data)):
        assert_split(dataset.train, images[:10], labels[:10])
        assert_split(dataset.test, images[10:], labels[10:])
        assert dataset.class_names == tuple(f"class{n}" for n in range(classes))


def test_a_cifar_record_is_three_planes(data):
    folder, _, _ = mini.cifar(data)
    put(folder / "test_batch.bin", b"\3" + b"\xff" * 1024 + bytes(2048))
    assert_split(load(data).test, np.full((1, 32, 32, 3), (255, 0, 0), np.uint8), [3])


@pytest.mark.parametrize("protocol", [3, 4, 5])
def test_newer_pickle_protocols(data, protocol):
    _, images, labels = mini.cifar(data, binary=False, protocol=protocol)
    assert_split(load(data).train, images[:10], labels[:10])


def test_a_python_2_pickle(data):
    folder, images, _ = mini.cifar(data, binary=False)
    content = mini.planes(images[-1:]).tobytes()
    put(
        folder / "test_batch",
        b"\x80\2}(U\4datacnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\0\x85U\1b\x87R"
        b"(K\1K\1M\0\x0c\x86cnumpy\ndtype\nU\2u1K\0K\1\x87R"
        b"(K\3U\1|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\0tb"
        b"\x89T" + struct.pack("<I", len(content)) + content + b"tbU\6labels](K\7eu.",
    )
    assert_split(load(data).test, images[-1:], [7])


def test_pickles_admit_only_arrays(data):
    folder, _, _ = mini.cifar(data, binary=False)

    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(data / "made"),)

    put(folder / "test_batch", pickle.dumps({"data": MakesAFolder()}))
    assert "test_batch was refused" in refusal(data)
    assert not (data / "made").exists()
    put(folder / "test_batch", pickle.dumps({"data": np.array([None])}))
    assert "test_batch was refused" in refusal(data)


def test_a_refusal_that_quotes_a_file_stays_one_short_line(data):
    folder, _, _ = mini.cifar(data, binary=False)
    put(folder / "test_batch", b"c" + b"x" * 50_000 + b"\ny\n.")
    assert len(refusal(data)) < 4000
    assert str(UserError("a\nb")) == r"a\nb"


@pytest.mark.parametrize(
    ("binary", "name", "content", "cause"),
    [
        (True, "data_batch_3.bin", None, "data_batch_3.bin not found"),
        (True, "data_batch_3.bin", bytes(4000), "data_batch_3.bin is damaged"),
        (True, "data_batch_3.bin", b"", "data_batch_3.bin is damaged"),
        (True, "test_batch.bin", b"\x0a" + bytes(3072), "labels outside 0 to 9"),
        (True, "batches.meta.txt", b"one\n", "names 1 classes"),
        (False, "data_batch_3", b"\x80\2}(U", "data_batch_3 is damaged"),
        (False, "data_batch_3", b"\x80\2}r\0\0\0\x10.", "under the number 268435456"),
        (False, "data_batch_3", b"\x80\4\x8e" + bytes(5) + b"\1\0\0.", "only 1 remain"),
        (False, "batches.meta", pickle.dumps({"label_names": [[]] * 10}), "is not text"),
    ],
    ids=["missing", "cut", "empty", "label", "names", "pickle", "memo", "length", "no text"],
)
def test_broken_cifar(data, binary, name, content, cause):
    folder, _, _ = mini.cifar(data, binary=binary)
    (folder / name).unlink()
    if content is not None:
        put(folder / name, content)
    assert cause in refusal(data, "cifar10")


def test_the_name_chooses_among_sets_in_one_folder(data):
    mini.cifar(data, 10)
    assert "files of cifar10, not cifar100" in refusal(data, "cifar100")
    mini.pack(mini.cifar(data, 100)[0], "gztar")
    mini.svhn(data)
    assert len(load(data, "cifar100").class_names) == 100
    assert len(load(data, "cifar10").train.labels) == 10
    assert "cifar10 and svhn; name the one" in refusal(data)


def test_a_named_set_is_checked_in_any_layout(data):
    mini.class_folders(data, list("0123456789"), side=8)
    assert "10 classes, but cifar100 has 100" in refusal(data, "cifar100")
    assert "0/0.png is 8x8, but the images of cifar10 are 32x32" in refusal(data, "cifar10")
    assert "is 8x8" in refusal(data, "cifar10", image_size=16)


def test_svhn(data):
    images = mini.svhn(data)
    dataset = load(data, "svhn")
    assert_split(dataset.train, images[:3], [0, 1, 9])
    assert_split(dataset.test, images[3:], [0])
    assert len(load(data / "train_32x32.mat", "svhn").test.labels) == 0
    put(data / "test_32x32.mat", b"<html>Not found</html>")
    assert "test_32x32.mat is damaged" in refusal(data, "svhn")


def test_svhn_label_10_is_digit_0_in_any_layout(data):
    np.savez(data / "svhn.npz", x=noise(10, 32), y=np.arange(1, 11))
    assert load(data, "svhn").train.labels.tolist() == [1, 2, 3, 4, 5, 6, 7, 8, 9, 0]


WNIDS = [f"n{number:08}" for number in range(200)]


@pytest.fixture
def tiny(data):
    folder, images = data / "tiny-imagenet-200", noise(4, 64)
    put(folder / "wnids.txt", "\n".join(reversed(WNIDS)))
    for wnid, image in zip((WNIDS[3], WNIDS[150]), images, strict=False):
        put(folder / f"train/{wnid}/images/{wnid}_0.JPEG", image)
        put(folder / f"train/{wnid}/{wnid}_boxes.txt", "")
    put(folder / "val/images/val_0.JPEG", images[2])
    put(folder / "val/images/val_1.JPEG", images[3])
    lines = f"val_0.JPEG\t{WNIDS[150]}\t0\t0\t9\t9\nval_1.JPEG\t{WNIDS[3]}\t0\t0\t9\t9\n"
    put(folder / "val/val_annotations.txt", lines)
    put(folder / "test/images/test_0.JPEG", images[0])
    return folder, images


@pytest.mark.parametrize("form", ["folder", "zip", "rearranged"])
def test_tiny_imagenet(tiny, form):
    folder, images = tiny
    if form == "rearranged":
        for number, wnid in enumerate((WNIDS[150], WNIDS[3])):
            name = f"val_{number}.JPEG"
            os.renames(folder / "val/images" / name, folder / "val" / wnid / name)
    dataset = load(mini.pack(folder, "zip") if form == "zip" else folder, "tiny_imagenet")
    assert dataset.class_names == tuple(WNIDS)
    assert_split(dataset.train, images[:2], [3, 150])
    assert_split(dataset.test, images[2:], [150, 3])


@pytest.mark.parametrize("name", ["images/val_1.JPEG", "val_annotations.txt"])
def test_incomplete_tiny_imagenet(tiny, name):
    (tiny[0] / "val" / name).unlink()
    assert name.removeprefix("images/") in refusal(tiny[0], "tiny_imagenet")


@pytest.mark.parametrize("suffix", ["", ".npz"])
def test_imagenet32(data, suffix):
    images = noise(3, 32)
    names = ("train/train_data_batch_2", "train/train_data_batch_10", "val/val_data")
    for name, image, label in zip(names, images, (1000, 1, 5), strict=True):
        batch = {"data": mini.planes(image[None]), "labels": [label], "mean": np.zeros(3072)}
        path = put(data / (name + suffix), pickle.dumps(batch))
        if suffix:
            np.savez(path, **batch)
    for packed in (False, True):
        if packed:
            mini.pack(data / "train", "zip")
            mini.pack(data / "val", "zip")
        dataset = load(data, "imagenet32")
        assert len(dataset.class_names) == 1000
        assert_split(dataset.train, images[:2], [999, 0])
        assert_split(dataset.test, images[2:], [4])


def annotate(path, fields, rows):
    path.parent.mkdir(exist_ok=True)
    records = np.array([rows], [(field, object) for field in ("bbox_x1", *fields)])
    scipy.io.savemat(path, {"annotations": records})


def car(path, value):
    put(path, mini.encode(np.full((20 + value, 40, 3), value, np.uint8), "JPEG", quality=100))


@pytest.fixture
def cars(data):
    for name, value in (("train/00001", 10), ("train/00002", 20), ("test/00001", 30)):
        car(data / f"cars_{name}.jpg", value)
    rows = [(1, np.uint8(196), "00001.jpg"), (1, np.uint8(1), "00002.jpg")]
    annotate(data / "devkit/cars_train_annos.mat", ("class", "fname"), rows)
    annotate(data / "devkit/cars_test_annos.mat", ("fname",), [(1, "00001.jpg")])
    annotate(data / "cars_test_annos_withlabels.mat", ("class", "fname"), [(1, 6, "00001.jpg")])
    return data


def assert_cars(dataset):
    images = np.stack([np.full((224, 224, 3), value, np.uint8) for value in (10, 20, 30)])
    assert_split(dataset.train, images[:2], [195, 0])
    assert_split(dataset.test, images[2:], [5])
    assert dataset.class_names[5] == "Acura Integra Type R 2001"


def test_stanford_cars_with_a_devkit_packed_or_not(cars):
    assert_cars(load(cars, "stanford_cars"))
    for folder in ("devkit", "cars_train", "cars_test"):
        mini.pack(cars / folder, "gztar")
        assert_cars(load(cars, "stanford_cars"))


def test_stanford_cars_in_one_folder(data):
    rows = []
    for number, (label, is_test) in enumerate([(196, 0), (1, 0), (6, 1)], 1):
        car(data / f"car_ims/{number:06}.jpg", 10 * number)
        rows.append((1, f"car_ims/{number:06}.jpg", label, is_test))
    assert "cars_annos.mat not found" in refusal(data, "stanford_cars")
    annotate(data / "cars_annos.mat", ("relative_im_path", "class", "test"), rows)
    assert_cars(load(data, "stanford_cars"))


@pytest.mark.parametrize("name", ["cars_test_annos_withlabels.mat", "cars_train/00002.jpg"])
def test_incomplete_stanford_cars(cars, name):
    (cars / name).unlink()
    assert name in refusal(cars, "stanford_cars")


def test_stanford_cars_in_class_folders_keeps_the_official_numbers(data):
    names = official_names()
    assert len(set(names)) == 196
    images = mini.class_folders(data, [name.replace("/", "-") for name in names])
    dataset = load(data, "stanford_cars", image_size=4)
    assert dataset.class_names == names
    np.testing.assert_array_equal(dataset.train.images, images[dataset.train.labels])
    shutil.move(data / names[0], data / "Unicycle")
    assert "official class numbers are unknown" in refusal(data, "stanford_cars")


def test_a_named_set_in_class_folders_keeps_its_parts(data):
    numbers = [f"{number:04}" for number in range(1, 197)]
    train = mini.class_folders(data / "train", numbers)
    test = mini.class_folders(data / "test", numbers, seed=1)
    dataset = load(data, "stanford_cars", image_size=4)
    assert_split(dataset.train, train, range(196))
    assert_split(dataset.test, test, range(196))
