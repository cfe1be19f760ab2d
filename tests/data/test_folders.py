"""Class folders, on disk and in archives."""

import io
import tarfile
import zipfile

import numpy as np
import pytest

from tests.data import miniatures as mini
from tests.data.miniatures import assert_split, class_folders, load, noise, put, refusal


@pytest.mark.parametrize("test", ["test", "val", "Validation"])
@pytest.mark.parametrize("kind", [None, "zip", "tar", "gztar", "xztar"])
def test_a_class_missing_from_the_test_part_shifts_no_label(data, test, kind):
    train_images = class_folders(data / "train", "abc")
    test_images = class_folders(data / test, "ac", seed=1)
    dataset = load(mini.pack(data, kind) if kind else data)
    assert (dataset.name, dataset.class_names) == ("custom", ("a", "b", "c"))
    assert_split(dataset.train, train_images, [0, 1, 2])
    assert_split(dataset.test, test_images, [0, 2])


def test_without_a_test_part_it_is_empty(data):
    images = class_folders(data, ["10", "2"])
    dataset = load(data)
    assert dataset.class_names == ("2", "10")
    assert_split(dataset.train, images, [1, 0])
    assert_split(dataset.test, images[:0], [])


def test_a_class_may_be_called_train(data):
    class_folders(data, ["bus", "test_tube", "train"])
    assert load(data).class_names == ("bus", "test_tube", "train")


def test_an_unlabeled_test_folder_gives_way_to_validation(data):
    class_folders(data / "train")
    put(data / "test/0.png", noise(1)[0])
    assert len(load(data).test.labels) == 0
    images = class_folders(data / "val", seed=1)
    assert_split(load(data).test, images, [0, 1])


def test_doubled_part_folders(data):
    class_folders(data / "seg_train/seg_train")
    images = class_folders(data / "seg_test/seg_test", seed=1)
    assert_split(load(data).test, images, [0, 1])


def test_an_archive_for_each_part(data):
    for seed, part in enumerate(("train", "test")):
        with zipfile.ZipFile(data / f"{part}.zip", "w") as archive:
            for name in "ab":
                archive.writestr(f"{name}/0.png", mini.encode(noise(1, seed=seed)[0]))
    dataset = load(data)
    assert dataset.train.labels.tolist() == dataset.test.labels.tolist() == [0, 1]


def test_a_test_class_without_training_images_is_refused(data):
    class_folders(data / "train")
    class_folders(data / "test", "aB")
    assert "no training folder, such as 'B'" in refusal(data)


@pytest.mark.parametrize("packed", [False, True])
def test_hidden_and_other_files_are_not_images(data, packed, caplog):
    images = class_folders(data)
    for name in (".ipynb_checkpoints/0.png", ".DS_Store", "a/._0.png", "__MACOSX/a/0.png"):
        put(data / name, b"junk")
    for name in ("a/notes.txt", "embeddings.npz", "backup.zip"):
        put(data / name, b"junk")
    assert_split(load(mini.pack(data, "zip") if packed else data).train, images, [0, 1])
    assert "a/notes.txt" in caplog.text


def test_images_without_labels(data):
    images = noise(2)
    for number, image in enumerate(images):
        put(data / f"{number}.png", image)
    assert "have no labels" in refusal(data)
    dataset = load(data, need_labels=False)
    assert dataset.class_names == ()
    assert_split(dataset.train, images, [-1, -1])
    assert "no label" in refusal(data)  # Also when it is cached.
    class_folders(data)
    assert "2 of the 4 training images" in refusal(data)


def test_links_are_followed_but_not_in_circles(data, tmp_path):
    images = class_folders(tmp_path / "elsewhere")
    for name in "ab":
        (data / name).symlink_to(tmp_path / "elsewhere" / name)
    (data / "a/loop").symlink_to(data)
    assert_split(load(data).train, images, [0, 1])


def test_every_damaged_image_is_named(data):
    class_folders(data / "train")
    jpeg = mini.encode(noise(1, 64)[0], "JPEG")
    put(data / "train/a/cut.jpg", jpeg[: len(jpeg) // 2])
    put(data / "train/a/phone.heic", b"not decodable")
    put(data / "test/b/empty.png", b"")
    (data / "train/b/link.png").symlink_to(data / "gone.png")
    message = refusal(data, image_size=4)
    for name in ("4 images", "a/cut.jpg", "a/phone.heic", "test/b/empty.png", "b/link.png"):
        assert name in message


def test_many_damaged_images_are_listed_in_a_file(data, cache_folder):
    class_folders(data)
    for number in range(30):
        put(data / f"a/bad{number}.png", b"")
    message = refusal(data)
    (report,) = cache_folder.rglob("*.damaged.txt")
    assert str(report) in message
    assert len(report.read_text().splitlines()) == 30


def test_mixed_sizes_need_an_image_size(data):
    put(data / "a/0.png", np.full((4, 6, 3), 50, np.uint8))
    assert load(data, need_labels=False).train.images.shape == (1, 4, 6, 3)
    put(data / "b/0.png", np.full((9, 5, 3), 70, np.uint8))
    message = refusal(data)
    assert "a/0.png is 6x4 but b/0.png is 5x9" in message
    assert "--config.data.image_size" in message
    expected = np.stack([np.full((3, 3, 3), value, np.uint8) for value in (50, 70)])
    assert_split(load(data, image_size=3).train, expected, [0, 1])


def test_photographs_need_an_image_size(data):
    put(data / "0.png", np.zeros((2, 2000, 3), np.uint8))
    assert "--config.data.image_size" in refusal(data, need_labels=False)


def test_large_files_keep_their_order(data):
    images = class_folders(data, [f"{number:02}" for number in range(40)], side=80)
    assert_split(load(data, image_size=80).train, images, range(40))


def test_an_archive_cannot_reach_outside_itself(data):
    with tarfile.open(data / "set.tar", "w") as archive:
        archive.addfile(tarfile.TarInfo("../escaped.png"), io.BytesIO())
    assert "leaves the archive" in refusal(data)
    outside = put(data.parent / "outside.png", noise(1)[0])
    with tarfile.open(data / "set.tar", "w") as archive:
        link = tarfile.TarInfo("a/0.png")
        link.type, link.linkname = tarfile.SYMTYPE, str(outside)
        archive.addfile(link)
    assert "a/0.png" in refusal(data, need_labels=False)


@pytest.mark.parametrize("kind", ["zip", "gztar", "tar"])
def test_a_cut_archive_is_refused(data, kind):
    class_folders(data, "abc")
    archive = mini.pack(data, kind)
    content = archive.read_bytes()
    end = content.index(b"data/c/") if kind == "tar" else len(content) - 30
    archive.write_bytes(content[:end])
    assert f"{archive.name} is damaged" in refusal(archive)


@pytest.mark.parametrize(("encoding", "kind"), [("cp437", "zip"), ("cp1252", "tar")])
def test_names_in_an_older_encoding_are_kept(data, encoding, kind, caplog):
    class_folders(data, ["h_ron", "ni_o"])
    if kind == "zip":
        archive = mini.pack(data, kind)
        content = archive.read_bytes().replace(b"h_ron", b"h\x82ron").replace(b"ni_o", b"ni\xa4o")
        archive.write_bytes(content)
    else:
        archive = data.with_suffix(".tar")
        with tarfile.open(archive, "w", format=tarfile.GNU_FORMAT, encoding=encoding) as tar:
            tar.add(data / "h_ron", "héron")
            tar.add(data / "ni_o", "niño")
    assert load(archive).class_names == ("héron", "niño")
    assert f"the names in an archive were read as {encoding}" in caplog.text
