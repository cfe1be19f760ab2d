"""The manifest's rules and options, for a research run and for an update alike."""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest

from ocl_jax.learner import labels, listing
from tests.data.miniatures import (
    common_refusal,
    load,
    noise,
    put,
    refusal,
    shard,
    training_labels,
    write_images,
)

IMAGES = [f"{name}/{number}.png" for name in "ab" for number in range(3)]
TRAIN, TEST = [p for p in IMAGES if "2" not in p], ["a/2.png", "b/2.png"]


def lines(form, paths, header=""):
    rows = (form.format(path=p, id=p[:-4], name=p[0], n="ab".index(p[0])) for p in paths)
    return "\n".join([header, *rows]) + "\n"


def both(header, form, train="train", test="test"):
    return lines(f"{form},{train}", TRAIN, header) + lines(f"{form},{test}", TEST)


def named_options(message):
    """Returns each option that a refusal names, as the keyword that gives it."""
    flags = re.findall(r"--\w+=(?:'[^']*'|[^\s;]*[^\s;,.])", message)
    return [dict([shlex.split(flag)[0][2:].split("=", 1)]) for flag in flags]


def assert_divided(data, **options):
    assert training_labels(data, **options) == list("aabb")
    test = load(data, **options).test
    assert (test.images.tobytes(), test.labels.tolist()) == (noise(6)[[2, 5]].tobytes(), [0, 1])


@pytest.fixture
def classes(data):
    write_images(data / "set", IMAGES)
    return data


@pytest.mark.parametrize(
    "files",
    [
        {"train.txt": lines("{path}", TRAIN), "test.txt": lines("{path}", TEST)},
        {"meta/train.txt": lines("{id}", TRAIN), "meta/val.txt": lines("{id}", TEST)},
        {"train.txt": lines("{path} {n}", TRAIN), "test.txt": lines("{path} {n}", TEST)},
        {"test_list.txt": lines("/home/kim/birds/{path}", TEST)},
        {"test.lst": lines("./birds/set/{path}", TEST), "LICENSE.txt": lines("{path} CC", IMAGES)},
        {"test.txt": "\n".join(TEST), "notes.txt": "Birds\nSee a/0.png first\nby Kim, 1 May"},
        {"test.json": json.dumps(TEST), "classes.csv": "id,label\n0,a\n1,b\n"},
        {"test.csv": lines("{path},{name}", TEST, "path,label")},
        {"info.csv": both("path,label,Test?", "{path},{name}", "", "x")},
        {"info.csv": both("path,label,holdout", "{path},{name}", "no", "yes")},
        {"info.csv": both("path,label,in_train", "{path},{name}", 1, 0)},
        {"splits.csv": both("path,split", "{path}")},
        {"info.csv": both("path,label,Usage", "{path},{name}", "Training", "PublicTest")},
        {"trainval.txt": lines("{path}", TRAIN), "test.txt": lines("{path}", TEST)},
        {"labels.csv": lines("{path},{name}", IMAGES, "path,label"), "test.txt": "\n".join(TEST)},
    ],
)
def test_lists_and_tables_divide_class_folders(classes, files):
    for name, content in files.items():
        put(classes / name, content)
    assert_divided(classes)
    pile = listing.to_train_on([classes], Path("model"))
    assert [path[-7:] for path in pile] == TRAIN
    assert len(load(classes, need_labels=False).train.labels) == 4


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("split.json", json.dumps({"train": TRAIN, "test": TEST})),
        ("split.json", json.dumps({"test": [[path, 0] for path in TEST]})[:-3]),
        ("meta/test.txt", "c/2.jpg"),
        ("test_list.mat", "MATLAB"),
        ("split.yaml", lines("- {path}", TEST, "test:")),
        ("tasks.json", json.dumps([{"data": {"image": path}, "use": "test"} for path in TEST])),
        ("fold one.txt", lines("{path}", TEST)),
        ("sizes.csv", lines("{path},4,4", IMAGES, "path,width,height")),
        ("images.txt", "1 a/0.png\n2 a/1.png\n3 b/0.png\n"),
    ],
)
def test_a_file_that_names_images_must_be_accounted_for(classes, name, content):
    put(classes / name, content)
    assert {"ignore": name} in named_options(common_refusal(classes))
    assert training_labels(classes, ignore=name) == list("aaabbb")


@pytest.mark.parametrize(
    ("files", "options"),
    [
        ({"exam.txt": lines("{path}", TEST)}, {"test_part": "exam"}),
        (
            {"a.csv": both("path,TrainValTest", "{path}", 1, 3)},
            {"train_part": "1", "test_part": "3"},
        ),
        ({"a.csv": both("path,partition", "{path}", 0, 2)}, {"train_part": "0", "test_part": "2"}),
        (
            {"a.csv": both("path,Teil", "{path}", "lernen", "prüfen")},
            {"part_column": "teil", "train_part": "lernen", "test_part": "prüfen"},
        ),
        (
            {"train1.txt": "\n".join(TRAIN), "test1.txt": "\n".join(TEST), "train2.txt": TEST[0]},
            {"table": "*1.txt"},
        ),
        ({"train.txt": "\n".join(IMAGES), "test_from_train.txt": TEST[0]}, None),
    ],
)
def test_parts_that_cannot_be_read_are_refused_until_the_user_says(classes, files, options):
    for name, content in files.items():
        put(classes / name, content)
    assert named_options(common_refusal(classes))
    if options:
        assert_divided(classes, **options)


def test_a_mistyped_option_is_refused(classes):
    put(classes / "train.txt", lines("{path},{n},0", IMAGES))
    assert "no such column" in common_refusal(classes, label_column="4")
    assert "No table here called" in common_refusal(classes, table="trian.txt")
    assert "no part called tset" in common_refusal(classes, label_column="none", test_part="tset")


def test_a_list_with_fine_and_coarse_labels(data):
    paths = "train/fruit/apple/0.png train/fruit/pear/0.png train/milk/0.png test/fruit/pear/0.png"
    write_images(data, f"{paths} icons/apple.png")
    put(
        data / "train.txt",
        "".join(f"{p}, {i}, {i // 2}\n" for i, p in enumerate(paths.split()[:3])),
    )
    put(data / "test.txt", "test/fruit/pear/0.png, 1, 0\n")
    put(data / "classes.csv", "Name,Number,Icon\napple,0,/icons/apple.png\n")
    option = named_options(common_refusal(data))[0]
    assert training_labels(data, **option) == ["0", "1", "2"]
    assert load(data, **option).test.labels.tolist() == [1]


def test_a_table_labels_a_flat_test_folder_beside_padded_class_folders(data):
    write_images(data, "Train/Images/00/0.png Train/Images/01/0.png My_Test/Images/7.png")
    put(data / "My_Test/GT.csv", "Filename;Roi;ClassId\n7.png;3;1\n")
    put(data / "My_Test/Images/GT.test.csv", "Filename;Roi;Side\n7.png;3;4\n")
    assert training_labels(data) == ["00", "01"]
    assert load(data).test.labels.tolist() == [1]
    ((_, name),) = labels.read(data / "My_Test/GT.csv", Path("model"), ["00", "01"], test=True)
    assert name == "01"
    put(data / "Other_Test/0.png", noise(1, seed=1)[0])
    put(data / "Other_Test/GT.csv", "Filename;Class\n0.png;0\n")
    assert "--test_part" in common_refusal(data)
    assert load(data, test_part="Other_Test").test.labels.tolist() == [0]


def test_a_table_that_contradicts_the_folders_is_refused(classes):
    put(classes / "data.csv", "path,label\na/0.png,x\nb/0.png,x\nb/1.png,y\n")
    by_table, _, by_folders = named_options(common_refusal(classes))
    assert training_labels(classes, **by_table) == list("xxy")
    assert training_labels(classes, **by_folders) == list("aaabbb")


def test_a_table_of_counted_ids_is_no_legend_of_classes(data):
    write_images(data, "may/0.png may/1.png june/2.png")
    put(data / "labels.csv", "id,label,time\n0,a,9:00\n1,b,9:05\n2,a,9:10\n")
    put(data / "names.csv", "id,label\n0,a\n1,b\n")
    put(data / "may/0.json", '{"imagePath": "0.png"}')
    assert training_labels(data) == ["a", "a", "b"]


def test_an_image_without_a_row_does_not_undo_parts_in_names(data):
    write_images(data, "train_0.png test_0.png logo.png")
    put(data / "labels.csv", "id,label\ntrain_0,a\ntest_0,a\n")
    assert training_labels(data) == ["a"]


def test_a_named_table_is_read_as_it_stands(data):
    write_images(data, "monday/0.png test/0.png unlabeled/0.png")
    table = put(data / "a.csv", "path,label\nmonday/0.png,a\ntest/0.png,b\nunlabeled/0.png,c\n")
    assert training_labels(table) == training_labels(data, table="a.csv") == list("abc")


@pytest.mark.parametrize(
    ("more", "ignored"),
    [
        ("test/0.png", "test"),
        ("Validation_Images/0.png", "Validation_Images"),
        ("a_test/0.png", "a_test"),
        ("a/val/0.png", "val"),
        ("masks/0.png", "masks"),
        ("Ground Truth/a/0.png", "Ground Truth"),
        ("a/gt/0.png b/gt/0.png", "gt"),
        ("images/0.png", "images"),
        ("b/seg-0.png b/seg-1.png b/seg-2.png", "seg-*.png"),
        ("a/0_mask.png a/1_mask.png a/2_mask.png", "*_mask.png"),
    ],
)
def test_a_folder_that_may_be_no_class_is_refused(data, more, ignored):
    write_images(data, [*IMAGES, *re.split(r"(?<=png) ", more)])
    *_, ignore, allow = named_options(common_refusal(data))
    assert ignore == {"ignore": ignored}
    assert training_labels(data, **ignore) == list("aaabbb")
    assert len(training_labels(data, **allow)) == 6 + more.count(".png")


@pytest.mark.parametrize(
    "names", ["mask no_mask", "ford_gt ground", "photo sketch", "dark dark_blue", "犬 猫", "1 2"]
)
def test_ordinary_classes_are_not_doubted(data, names):
    write_images(data, [f"{name}/0.png" for name in names.split()])
    assert training_labels(data) == names.split()


def test_a_mask_of_another_format_beside_each_photograph(data):
    write_images(data, [*IMAGES, *(path.replace("png", "jpg") for path in IMAGES[:2])])
    assert named_options(common_refusal(data))[0] == {"ignore": "*.png"}
    (data / "a/0.jpg").unlink()  # One namesake is a coincidence.
    assert len(load(data).train.labels) == 7


@pytest.mark.parametrize("word", ["unlabeled", "_Unlabelled", "no label", "Ignore"])
def test_a_word_for_no_label_leaves_its_images_out(data, word):
    write_images(data, ["a/0.png", "b/0.png", f"{word}/0.png"])
    assert training_labels(data) == ["a", "b"]
    table = put(data / "a.csv", f"path,label\na/0.png,a\nb/0.png,{word}\n")
    assert training_labels(table) == ["a"]
    np.savez(data / "a.npz", x=noise(3), y=["b", word, "a"])
    assert load(data / "a.npz").train.images.tobytes() == noise(3)[::2].tobytes()
    assert load(data / "a.npz").train.labels.tolist() == [1, 0]


@pytest.mark.parametrize(
    "word",
    ["-1", "NA", "n/a", "None", "?", "unknown", "a b", "b|c", "a, b", "a or b", "Unlabeled images"],
)
def test_a_label_that_may_be_none_or_several_is_refused(classes, word):
    rows = f'path,label\na/0.png,a\na/1.png,b\na/2.png,"{word}"\n'
    table = put(classes / "labels.csv", rows)
    allow, leave_out = named_options(common_refusal(table))
    assert training_labels(table, **allow) == ["a", "b", word]
    assert training_labels(table, **leave_out) == ["a", "b"]
    assert len(labels.read(table, Path("model"), known=[word])) == 3


def test_a_respelled_cell_is_refused(classes):
    table = put(classes / "x.csv", "path,label\na/0.png,heron\na/1.png,HERON.\n")
    allow, _ = named_options(common_refusal(table))
    assert training_labels(table, **allow) == ["heron", "HERON."]


def test_only_the_rarer_spelling_is_doubted(classes):
    table = put(classes / "x.csv", "path,label\na/0.png,owl\na/1.png,owl\na/2.png,Owl?\n")
    _, leave_out = named_options(common_refusal(table))
    assert training_labels(table, **leave_out) == ["owl", "owl"]


def test_measurements_are_no_classes(classes):
    rows = "".join(f"{path},0.{number}7\n" for number, path in enumerate(IMAGES))
    table = put(classes / "x.csv", "path,target\n" + rows)
    _, allow = named_options(common_refusal(table))
    assert len(set(training_labels(table, **allow))) == 6


def test_allowing_all_classes_keeps_the_test_folder_from_training(data):
    write_images(data, [f"{'test' if path in TEST else 'train'}/{path}" for path in IMAGES])
    assert_divided(data, allow_classes="*")


def test_classes_that_hold_the_same_folders_are_refused(data):
    write_images(data, [f"{part}/{name}/0.png" for part in ("lernen", "prüfen") for name in "ab"])
    *_, allow = named_options(common_refusal(data))
    assert training_labels(data, **allow) == ["lernen", "lernen", "prüfen", "prüfen"]
    assert training_labels(data, train_part="lernen", test_part="prüfen") == ["a", "b"]


def test_a_test_folder_among_the_classes_is_settled_by_its_refusal(data):
    write_images(data, "a/0.png b/0.png test/b/0.png")
    option = named_options(common_refusal(data))[0]
    assert training_labels(data, **option) == ["a", "b"]
    assert load(data, **option).test.labels.tolist() == [1]


def test_several_parts_are_trained_on(classes):
    rows = "".join(f"{path},{path[0]},{path[2]}\n" for path in IMAGES)
    put(classes / "labels.csv", "path,label,fold\n" + rows)
    assert_divided(classes, part_column="fold", train_part="0,1", test_part="2")


@pytest.mark.parametrize(
    ("masks", "options"), [("trimaps", {"table": "*.txt"}), ("cut", {"ignore": "cut"})]
)
def test_an_id_means_the_photograph_and_not_its_mask(data, masks, options):
    ids = ["a_0", "b_0", "b_1", "b_2"]
    write_images(data, [f"{f}/{i}.png" for f in ("images", f"lists/{masks}") for i in ids])
    put(data / "lists/trainval.txt", "a_0 1\nb_0 2\n")
    put(data / "lists/test.txt", "b_1 2\n")
    assert training_labels(data, **options) == ["1", "2"]
    assert load(data, **options).train.images.tobytes() == noise(8)[:2].tobytes()


def test_a_named_list_may_have_numbers_for_ids(data):
    write_images(data, "images/101.png images/102.png")
    put(data / "list.txt", "101 a\n102 b\n")
    assert training_labels(data, table="list.txt") == ["a", "b"]


def test_json_that_gives_each_image_its_label(classes):
    table = put(classes / "x.json", json.dumps({"a/0.png": "owl", "b/0.png": "jay"}))
    assert training_labels(table) == ["owl", "jay"]


def test_a_folder_or_a_shard_may_mean_no_label_too(data):
    write_images(data / "set", "NA/0.png a/0.png b/0.png")
    assert "--no_label=NA" in common_refusal(data)
    assert training_labels(data, no_label="NA") == ["a", "b"]
    shard(data / "a.parquet", noise(2), label=["NA", "a"])
    assert "no_label=NA" in refusal(data)
    assert load(data, no_label="NA").train.images.tobytes() == noise(2)[1].tobytes()


def test_labels_in_lists_and_a_total_below(classes):
    rows = 'image,labels\na/0.png,"[""a""]"\na/1.png,[]\nb/0.png,[\'b\']\n'
    assert training_labels(put(classes / "x.csv", rows + "Total,3\n,3\n")) == ["a", "b"]
    assert training_labels(put(classes / "x.csv", "id,x,y\na/0,1,0\nb/0,0,1\nSum,7,7")) == [
        "x",
        "y",
    ]
    assert "several classes" in common_refusal(put(classes / "x.csv", rows + 'b/1.png,"[1, 2]"\n'))


def test_a_list_of_paths_with_spaces_and_numbers(data):
    write_images(data, ["my birds/a b.png", "my birds/c.png"])
    assert training_labels(put(data / "x.txt", "my birds/a b.png 7\nmy birds/c.png  3\n")) == [
        "7",
        "3",
    ]


def test_a_shard_that_is_named_for_both_parts(data):
    shard(data / "trainval.parquet", noise(2), label=[0, 1])
    shard(data / "test.parquet", noise(1, seed=1), label=[1])
    assert (len(load(data).train.labels), len(load(data).test.labels)) == (2, 1)
    shard(data / "train.parquet", noise(1), label=[1])
    assert "trainval.parquet is named both" in refusal(data)
    assert len(load(data, ignore="trainval*").train.labels) == 1
