"""Prepared TFDS folders, and preparing a set that needs no download."""

import json
import re
import shutil
import socket
import types

import pytest
from PIL import Image
from tensorboardX.record_writer import RecordWriter

from ocl_jax.data.readers import tfds as reader
from ocl_jax.data.readers.tfds import library
from tests.data.miniatures import assert_split, load, noise, put, refusal

array_record = pytest.importorskip("array_record.python.array_record_module")

IMAGES = noise(4)
LABELS = [2, 0, 1, 2]


@pytest.fixture(scope="module")
def builder():
    with library() as tfds:

        class MiniatureShapes(tfds.core.GeneratorBasedBuilder):
            VERSION = tfds.core.Version("1.0.0")

            def _info(self):
                features = {
                    "coarse_label": tfds.features.ClassLabel(num_classes=1),
                    "image": tfds.features.Image(shape=(4, 4, 3)),
                    "label": tfds.features.ClassLabel(names=["z", "y", "x"]),
                }
                return tfds.core.DatasetInfo(
                    builder=self,
                    features=tfds.features.FeaturesDict(features),
                    disable_shuffling=True,
                )

            def _split_generators(self, _):
                return {
                    "train": self._generate_examples(IMAGES[:3], LABELS[:3]),
                    "test": self._generate_examples(IMAGES[:1], [-1]),
                    "validation": self._generate_examples(IMAGES[3:], LABELS[3:]),
                }

            def _generate_examples(self, images, labels):
                for key, (image, label) in enumerate(zip(images, labels, strict=True)):
                    yield key, {"image": Image.fromarray(image), "label": label, "coarse_label": 0}

    return MiniatureShapes


@pytest.fixture(scope="module")
def prepared(builder, tmp_path_factory):
    root = tmp_path_factory.mktemp("prepared")
    with library():
        builder(data_dir=root).download_and_prepare(file_format="array_record")
    return root


@pytest.fixture
def folder(prepared, data):
    shutil.copytree(prepared, data, dirs_exist_ok=True)
    return data / "miniature_shapes/1.0.0"


def to_tfrecord(folder):
    for shard in list(folder.glob("*.array_record-*")):
        writer = RecordWriter(str(shard).replace(".array_record-", ".tfrecord-"))
        for record in array_record.ArrayRecordReader(str(shard)).read_all():
            writer.write(record)
        writer.close()
        shard.unlink()
    info = json.loads((folder / "dataset_info.json").read_text())
    put(folder / "dataset_info.json", json.dumps(info | {"fileFormat": "tfrecord"}))


def assert_shapes(dataset):
    assert dataset.class_names == ("z", "y", "x")
    assert_split(dataset.train, IMAGES[:3], LABELS[:3])
    assert_split(dataset.test, IMAGES[3:], LABELS[3:])


@pytest.mark.parametrize("tfrecord", [False, True])
def test_a_prepared_folder(folder, data, tfrecord):
    if tfrecord:
        to_tfrecord(folder)
    assert_shapes(load(folder))
    assert_shapes(load(data))


@pytest.mark.parametrize("tfrecord", [False, True])
@pytest.mark.parametrize("damage", ["flipped", "cut", "empty", "missing"])
def test_a_damaged_shard(folder, tfrecord, damage):
    if tfrecord:
        to_tfrecord(folder)
    (shard,) = folder.glob("*-train.*")
    content = bytearray(shard.read_bytes())
    content[content.index(b"PNG") + 50] ^= damage == "flipped"
    put(shard, content[: {"cut": 200, "empty": 0}.get(damage)])
    if damage == "missing":
        shard.unlink()
    assert shard.name in refusal(folder)


def test_a_record_that_claims_a_terabyte(folder):
    to_tfrecord(folder)
    size = (2**40).to_bytes(8, "little")
    put(next(folder.glob("*-train.*")), size + reader._masked_crc(size))
    assert "cut short" in refusal(folder)


@pytest.mark.parametrize("change", [{"splits": []}, {"name": ""}])
def test_an_incomplete_description(folder, change):
    info = folder / "dataset_info.json"
    put(info, json.dumps(json.loads(info.read_text()) | change))
    assert "dataset_info.json is damaged" in refusal(folder)


def test_a_description_of_a_billion_classes(folder):
    features = folder / "features.json"
    put(features, re.sub(r'(?<="numClasses": ")\d+', str(10**9), features.read_text()))
    for names in folder.glob("*.labels.txt"):
        names.unlink()
    assert "more than 1,000,000 classes" in refusal(folder)


def test_the_name_and_the_newest_version_choose_among_sets(folder, data):
    for other in ("other/1.0.0", "miniature_shapes/0.9.0"):
        put(data / other / "dataset_info.json", "{}")
        put(data / other / "features.json", "{}")
    assert "several TFDS sets (miniature_shapes, other)" in refusal(data)
    assert_shapes(load(data, "tfds:miniature_shapes"))
    assert "dataset_info.json is damaged" in refusal(data, "tfds:other")


def test_a_named_set_is_prepared_once(builder, monkeypatch):
    dataset = load("", "tfds:miniature_shapes")
    assert dataset.name == "tfds:miniature_shapes"
    assert_shapes(dataset)
    monkeypatch.setattr(builder, "_split_generators", None)
    assert_shapes(load("", "tfds:miniature_shapes"))


def test_preparing_without_tensorflow_names_the_extra(builder, monkeypatch):
    def needs_tensorflow(self, dl_manager):
        raise ModuleNotFoundError("No module named 'tensorflow'")

    monkeypatch.setattr(builder, "_split_generators", needs_tensorflow)
    assert "ocl-jax[tfds]" in refusal("", "tfds:miniature_shapes")


def test_preparing_offline_says_how_to_supply_the_data(builder, monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}/shapes.zip"
        monkeypatch.setattr(builder, "url_infos", {url: types.SimpleNamespace()})
        message = refusal("", "tfds:miniature_shapes")
    assert "Cannot reach 127.0.0.1" in message
    assert "--config.data.path" in message


def test_an_unknown_name():
    assert "no set called 'no_such_set'" in refusal("", "tfds:no_such_set")
