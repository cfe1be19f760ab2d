import pyarrow as pa
import pyarrow.parquet as pq

from tests.data.miniatures import assert_split, encode, load, noise, put, refusal, shard

IMAGES = noise(4)


def test_shards_with_class_names(data):
    names = ["z", "y", "x"]
    for name, rows, labels in (
        ("train-00000-of-00002", slice(2), [2, 0]),
        ("train-00001-of-00002", slice(2, 3), [2]),
        ("test-00000-of-00001", slice(3, 4), [1]),
    ):
        coarse = [0] * len(labels)
        path = data / f"data/{name}.parquet"
        shard(path, IMAGES[rows], names, coarse_label=coarse, fine_label=labels)
    put(data / "teaser.png", IMAGES[0])
    dataset = load(data)
    assert dataset.class_names == tuple(names)
    assert_split(dataset.train, IMAGES[:3], [2, 0, 2])
    assert_split(dataset.test, IMAGES[3:], [1])
    (data / "data/train-00001-of-00002.parquet").unlink()
    assert "one of 2 shards; found 1" in refusal(data)


def test_a_test_part_with_hidden_labels_gives_way_to_validation(data):
    shard(data / "train/0000.parquet", IMAGES[:2], label=["dog", "cat"])
    shard(data / "test/0000.parquet", IMAGES[2:3], label=[None])
    shard(data / "validation/0000.parquet", IMAGES[3:], label=["dog"])
    dataset = load(data)
    assert dataset.class_names == ("cat", "dog")
    assert_split(dataset.test, IMAGES[3:], [1])


def test_tiny_imagenet_is_numbered_by_sorted_wnid(data):
    names = [f"n{number:08}" for number in reversed(range(200))]
    shard(data / "train.parquet", noise(2, 64), names, label=[0, 199])
    assert load(data, "tiny_imagenet").train.labels.tolist() == [199, 0]


def test_without_labels(data):
    path = shard(data / "pool.parquet", IMAGES)
    assert "no labels" in refusal(path)
    assert_split(load(path, need_labels=False).train, IMAGES, [-1] * 4)


def test_two_configurations_are_not_mixed(data):
    for folder in ("cropped", "full"):
        shard(data / folder / "train.parquet", IMAGES[:1], label=[0])
    assert "Both cropped/ and full/" in refusal(data)


def test_bad_files(data):
    path = data / "train.parquet"
    pq.write_table(pa.table({"text": ["a"], "label": [0]}), path)
    assert "no column of encoded images" in refusal(data)
    pq.write_table(pa.table({"image": [encode(IMAGES[0]), b"junk", None], "label": [0] * 3}), path)
    assert "row 1 (not in a known image format), train.parquet row 2" in refusal(data)
    shard(path, IMAGES[:1], ["a"], label=[1])
    assert "names 1 classes but has the label 1" in refusal(data)
    put(path, path.read_bytes()[:-20])
    assert "train.parquet is damaged" in refusal(data)
