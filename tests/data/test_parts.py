"""Which folders and files are parts, for a research run and for an update alike."""

import logging
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest

from ocl_jax.data.readers import layouts
from ocl_jax.learner import labels, listing
from tests.data.miniatures import (
    common_refusal,
    encode,
    load,
    noise,
    put,
    refusal,
    shard,
    training_labels,
    write_images,
)


def in_folders(root, folders):
    write_images(root, [f"{folder}/0.png" for folder in folders.split()])


@pytest.mark.parametrize(
    ("folders", "tested"),
    [
        ("train/a train/b test", 0),
        ("train/a train/b test samples", 0),
        ("train/a train/b dev/b", 1),
        ("train/a train/b eval/b dev/a dev/b", 1),
        ("train/a train/b Evaluation/b unlabeled", 1),
        ("train/a train/b val/b eval/a eval/b", 1),
        ("train/a train/b test/b eval/a eval/b", 1),
        ("train/a train/b holdout/b", 1),
        ("TrainSet/a TrainSet/b TestSet/b", 1),
        ("train/a train/b train_noisy/a test/b", 1),
        ("train/images/a train/images/b test/images/b", 1),
        ("a/train b/train a/test", 1),
        ("a/train_images b/train_images a/test_images a/masks", 1),
        ("a/a_train b/b_train b/b_test", 1),
        ("BirdsTrain/a BirdsTrain/b BirdsTest/b", 1),
        ("a b $RECYCLE.BIN", 0),
        ("train/a train/b", 0),
        ("download/birds/a download/birds/b", 0),
        ("my_test/train/a my_test/train/b my_test/val/a", 1),
        ("a b Ignore", 0),
    ],
)
def test_only_the_training_part_gives_classes_and_images(data, folders, tested):
    in_folders(data, folders)
    assert training_labels(data) == ["a", "b"]
    assert len(load(data).test.labels) == tested


def test_parts_in_the_names_of_images(data):
    write_images(data, "a/train_0.png a/test_1.png b/train_2.png")
    assert training_labels(data) == ["a", "b"]
    assert load(data).test.labels.tolist() == [0]


@pytest.mark.parametrize(
    "folders",
    ["bus/x car/x train/x train/y", "invalid valid", "negative_test positive_test"],
)
def test_classes_may_sound_like_parts(data, folders):
    in_folders(data, folders)
    assert training_labels(data) == [folder.partition("/")[0] for folder in folders.split()]


@pytest.mark.parametrize(
    ("folders", "cause"),
    [
        ("train/a train/b others/a others/b", "train holds 2 folders and lies beside others"),
        ("test/a test/b val/a val/b", "the parts test and val, but no training part"),
        ("train1/a train1/b train2/a test/a", "train1 and train2 claim the same part"),
        ("set/train/a set/test/a samples", "test looks like a part"),
        ("a b test/a test/b", "test looks like a part"),
        ("photos/a photos/b test/a test/b", "test looks like a part"),
    ],
)
def test_ambiguous_folders_are_refused(data, folders, cause):
    in_folders(data, folders)
    assert cause in common_refusal(data)


@pytest.mark.parametrize(
    ("folders", "known", "expected"),
    [
        ("owl", (), "owl"),
        ("train", ("bus",), "train"),
        ("train/owl", ("cat",), "owl"),
        ("owl/monday", ("cat",), "owl"),
        ("owl/monday owl/sunday", ("owl",), "owl owl"),
        ("owl/monday owl/sunday", ("cat",), "owl owl"),
        ("march/cat march/owl", ("cat",), "cat owl"),
    ],
)
def test_a_delivery_may_have_one_class(data, folders, known, expected):
    in_folders(data, folders)
    assert [name for _, name in labels.read(data, Path("model"), known)] == expected.split()


@pytest.mark.parametrize(
    ("folders", "warning"),
    [
        ("test/a test/b", "test is trained on, since there is no other part"),
        ("grey_heron Grey-Heron", "'grey_heron' and 'Grey-Heron' are two classes"),
    ],
)
def test_doubtful_folders_are_warned_about(data, folders, warning, caplog):
    in_folders(data, folders)
    load(data)
    assert warning in caplog.text


def zipped(path, names, seed):
    with zipfile.ZipFile(put(path, b""), "w") as archive:
        for name, image in zip(names.split(), noise(9, seed=seed), strict=False):
            archive.writestr(name, encode(image))


def test_archives_keep_their_parts_apart(data):
    zipped(data / "train.zip", "images/a/0.png images/b/0.png", seed=1)
    write_images(data, "test/a/0.png")
    assert load(data).train.images.tobytes() == noise(9, seed=1)[:2].tobytes()
    shutil.rmtree(data / "test")
    zipped(data / "test.zip", "images/a/0.png images/b/0.png", seed=2)
    assert load(data).train.images.tobytes() == noise(9, seed=1)[:2].tobytes()
    assert load(data).test.images.tobytes() == noise(9, seed=2)[:2].tobytes()
    for old, new in (("train.zip", "may.zip"), ("test.zip", "june.zip")):
        (data / old).rename(data / new)
    assert "hold different images as images/a/0.png" in refusal(data)


def test_a_shard_of_several_parts_is_refused(data):
    shard(data / "all.parquet", noise(2), label=[0, 1], split=["train", "test"])
    assert "marks training and test rows" in refusal(data)


def test_a_stray_image_does_not_bring_a_test_part_into_a_pile(data):
    write_images(data, "preview.png set/train/0.png set/test/0.png")
    kept = listing.to_train_on([data], Path("model"))
    assert [Path(path).parent.name for path in kept] == [data.name, "train"]


def test_a_pile_is_learned_without_its_held_out_parts_but_predicted_whole(data):
    in_folders(data, "train test/a dev unlabeled")
    model = Path("model")
    assert [Path(p).parent.name for p in listing.to_train_on([data], model)] == [
        "train",
        "unlabeled",
    ]
    assert len(list(listing.to_train_on([data / "test"], model))) == 1
    assert len(list(listing.images([data], model))) == 4


def test_every_load_says_what_it_found_also_from_the_cache(data, caplog, monkeypatch):
    in_folders(data, "train/a train/b train/b/more dev/b test")
    caplog.set_level(logging.INFO, "ocl_jax")
    load(data)
    monkeypatch.setattr(layouts, "read", None)
    load(data)
    labels.read(data, Path("model"))
    found = f"{data}: class folders; 2 classes (a, b); 3 training images from train; "
    research = found + "1 test image from dev; not used: test."
    assert caplog.messages == [research, research, found + "not used: dev, test."]


@pytest.mark.parametrize(
    ("names", "counts"),
    [
        ("train eval", (1, 2)),
        ("train dev", (1, 2)),
        ("train validation evaluation", (1, 3)),
        ("train holiday test", (1, 3)),
        ("birds test", (1, 2)),
        ("birds more_birds", (3, 0)),
        ("train_0 train_1 dev/0", (3, 3)),
        ("eval_suite/birds eval_suite/test", (1, 2)),
        (
            "data/train-00000-of-00001 data/train_noisy-00000-of-00001 data/ood-00000-of-00001",
            (1, 0),
        ),
    ],
)
def test_shards_are_named_as_on_the_hub(data, names, counts):
    for count, name in enumerate(names.split(), 1):
        shard(data / f"{name}.parquet", noise(count, seed=count), ["a"], label=[0] * count)
    dataset = load(data)
    assert (len(dataset.train.labels), len(dataset.test.labels)) == counts


def test_held_out_shards_alone_are_not_trained_on(data):
    for name in ("test", "validation"):
        shard(data / f"{name}.parquet", noise(1), ["a"], label=[0])
    assert "no training part" in refusal(data)


def test_shards_match_their_classes_by_name(data):
    shard(data / "train_0.parquet", noise(2), ["a", "b", "c"], label=[0, 2])
    shard(data / "train_1.parquet", noise(1), ["b"], label=[0])
    shard(data / "test.parquet", noise(2, seed=1), ["c", "z", "a"], label=[0, 2])
    dataset = load(data)
    assert (dataset.train.labels.tolist(), dataset.test.labels.tolist()) == ([0, 2, 1], [2, 0])
    shard(data / "test.parquet", noise(1, seed=1), label=["b"])
    assert load(data).test.labels.tolist() == [1]
    shard(data / "test.parquet", noise(1), ["c", "z", "a"], label=[1])
    assert "test.parquet has the label 'z', which is none of the 3 classes" in refusal(data)


def test_arrays_match_their_classes_by_name(data):
    np.savez(data / "train.npz", x=noise(2), y=[0, 1], classes=["a", "b"])
    np.savez(data / "eval.npz", x=noise(1, seed=1), y=[0], classes=["b", "a"])
    dataset = load(data)
    assert (dataset.class_names, dataset.test.labels.tolist()) == (("a", "b"), [1])


def test_a_set_that_was_read_rightly_keeps_its_fingerprint(data):
    """The digest is release 0.1.0's. Tables that repeat the folders, or caption, change nothing."""
    in_folders(data, "train/b train/a train/a/x val/b eval/a")
    fingerprint = "499359520fd2469b4efbeb503009dbd2"
    assert load(data).fingerprint == fingerprint
    put(data / "train_labels.csv", "path,label\ntrain/b/0.png,0\ntrain/a/0.png,1\n")
    put(data / "train/metadata.csv", "file_name,photographer\nb/0.png,Kim\na/0.png,Kim\n")
    put(data / "predictions.csv", "path,label\ntrain/b/0.png,z\n")
    assert load(data).fingerprint == load(data, need_labels=False).fingerprint == fingerprint
