"""Label tables as the tools that people use write them, for a research run and an update alike."""

import csv
import io
import json
import logging
import re
import tempfile
import unicodedata
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ocl_jax._text import as_text_cell
from ocl_jax.learner import labels
from ocl_jax.learner.listing import Flags
from ocl_jax.learner.writing import csv_files
from tests.data.miniatures import (
    common_refusal,
    load,
    noise,
    pack,
    put,
    refusal,
    training_labels,
    write_images,
)

ROWS = [("images/01.png", "heron"), ("images/02.png", "stork"), ("images/03.png", "heron")]
NAMES = [name for _, name in ROWS]


@pytest.fixture
def images(data):
    write_images(data, [path for path, _ in ROWS])
    return data


def lines(header, row):
    body = (
        row.format(path=p, name=n, i=i, h=int(n == "heron"), s=int(n == "stork"))
        for i, (p, n) in enumerate(ROWS, 1)
    )
    return "\n".join([header, *body]) + "\n"


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("path,label", "{path},{name}"),
        ("", "{path},{name}"),
        ("Birds,", "{name},{path}"),
        ("", "0{i},{name}"),
        ("sep=;\nFichier;Espèce", "{path};{name}"),
        (",id,kind", "{i},0{i},{name}"),
        ("image_id,label", "{i},{name}"),
        ("id,breed,age", "{i}.0,{name},{i}"),
        ("filename,class", "0{i}.PNG,{name}"),
        ("path,label", "C:\\Users\\kim\\images\\0{i}.png,{name}"),
        ("filename, Unlabeled, heron, stork", "0{i}.png, 0, {h}, {s}"),
        ("image,heron,stork,unknown", "0{i},{h}.0,{s}.0,0.0"),
        ("annotator,choice,id,image", "1,{name},9,/data/upload/3/8f2a1b3c-0{i}.png"),
        ("annotator,bird,id,image,lead_time", "1,{name},9,/data/local-files/?d=x%2F{path},2.5"),
        ("image,choice", "http://127.0.0.1:8080/birds/0{i}.png?key=1,{name}"),
        ("image,heron,stork", "0{i},{h}.00E+00,{s}.00E+00"),
        ("group,image_id,label", "1,0{i},{name}"),
        ("path,label,unknown\nimages/01.png,crane,true", "{path},{name},false"),
        ("path,label\nimages/01.png,Ignore", "{path},{name}"),
    ],
)
def test_a_table_reads_the_same_by_itself_and_in_its_folder(images, header, row):
    table = put(images / "labels.csv", lines(header, row))
    assert training_labels(table) == training_labels(images) == NAMES


@pytest.mark.parametrize(
    ("encoding", "names", "said"),
    [
        ("utf-8", "maçã 猫", ""),
        ("utf-8-sig", "maçã 猫", ""),
        ("cp1252", "héron œuf", "cp1252"),
        ("cp1252", "Größe maçã", "cp1252"),
        ("utf-16", "héron 猫", "utf-16"),
        ("utf-16-le", "héron 猫", "utf-16-le"),
        ("cp1251", "кошка собака", "cp1251"),
        ("cp932", "アオサギ コウノトリ", "cp932"),
        ("gbk", "苹果 香蕉", "gb18030"),
    ],
)
def test_an_encoding_other_than_utf8_is_read_and_named(images, encoding, names, said, caplog):
    first, second = names.split()
    content = f"path;label\r\nimages/01.png;{first}\r\nimages/02.png;{second}\r\n"
    table = put(images / "labels.csv", content.encode(encoding))
    assert training_labels(table) == training_labels(table) == [first, second]
    assert [f"was read as {said}," in line for line in caplog.messages] == [True] * (
        4 if said else 0
    )


@pytest.mark.parametrize("kind", ["csv", "jsonl", "parquet"])
def test_hugging_faces_metadata_gives_the_labels_whatever_the_folders(data, kind):
    write_images(data, "train/monday/0.png train/sunday/0.png test/0.png")
    for part, rows in (
        ("train", {"monday/0.png": "b", "sunday/0.png": "a"}),
        ("test", {"0.png": "b"}),
    ):
        records = [{"file_name": path, "label": name} for path, name in rows.items()]
        table = data / part / f"metadata.{kind}"
        if kind == "parquet":
            pq.write_table(pa.Table.from_pylist(records), table)
        elif kind == "jsonl":
            put(table, "\n".join(map(json.dumps, records)))
        else:
            put(table, "\n".join(map(",".join, [("file_name", "label"), *rows.items()])))
    assert training_labels(data) == ["b", "a"]
    assert load(pack(data, "zip")).test.labels.tolist() == [1]


def test_a_competition(data, caplog):
    write_images(data, "train_images/0.jpg train_images/1.jpg test_images/0.jpg test_images/2.jpg")
    put(data / "train.csv", "id,site,has_cactus\n0,north,1\n1,north,0\n")
    put(data / "test.csv", "id\n0\n2\n")
    put(data / "sample_submission.csv", "id,has_cactus\n0,0\n2,0\n")
    caplog.set_level(logging.INFO, "ocl_jax")
    assert training_labels(data) == training_labels(data / "train.csv") == ["1", "0"]
    assert caplog.messages[0] == (
        f"{data}: labels from train.csv, with the column has_cactus; 2 classes (0, 1); 2 training "
        "images from train_images; not used: test_images."
    )
    assert "placeholder labels" in common_refusal(data / "sample_submission.csv")
    (data / "train_images/0.jpg").unlink()  # The test image with its id must not stand in.
    assert "0 (no such file)" in refusal(data)


def test_roboflow_matches_its_columns_by_name(data):
    write_images(data, "train/0.jpg train/1.jpg valid/0.jpg test/0.jpg")
    put(data / "train/_classes.csv", "filename, a, b\n0.jpg, 0, 1\n1.jpg, 1, 0\n")
    put(data / "valid/_classes.csv", "filename, a, b\n0.jpg, 1, 0\n")
    put(data / "test/_classes.csv", "filename, b, a\n0.jpg, 1, 0\n")
    assert training_labels(data) == ["b", "a"]
    assert load(data).test.labels.tolist() == [1]


def test_label_studio_finds_the_original_or_its_own_copy(data):
    write_images(data, ["a/my cat (1).png", "b/0a1b2c3d-dog.png"])
    rows = {"8f2a1b3c-my_cat_1.png": "cat", "0a1b2c3d-dog.png": "dog"}
    records = [{"image": f"/data/upload/7/{file}", "choice": name} for file, name in rows.items()]
    assert training_labels(put(data / "export.json", json.dumps(records))) == ["cat", "dog"]


@pytest.mark.parametrize(
    "files",
    [
        {"labels.csv": "path,label,split\nimages/01.png,a,Train\nimages/02.png,a,eval\n"},
        {"labels.csv": "path,label,is_valid\nimages/01.png,a,False\nimages/02.png,a,True\n"},
        {"labels.csv": "id,label,phase\n01,a,train\n02,a,test\n"},
        {"labels.csv": "id,label,split\n01,a,train_set\n02,a,test_set\n"},
        {"labels.csv": "id,label,is_training_image\n01,a,1\n02,a,0\n"},
        {"labels.csv": "id,label,test\n01,a,0\n02,a,1\n"},
        {"birdsTrain.csv": "id,label\n01,a\n", "birdsTest.csv": "id,label\n02,a\n"},
        {
            "submission.csv": "id,label\n03,b\n",
            "train.csv": "id,label\n01,a\n",
            "dev.csv": "id,label\n02,a\n",
            "test.csv": "id,label\n03,-1\n",
        },
    ],
)
def test_held_out_rows_are_not_trained_on(images, files):
    for name, content in files.items():
        put(images / name, content)
    assert training_labels(images) == ["a"]
    assert load(images).test.images.tobytes() == noise(3)[1].tobytes()


@pytest.mark.parametrize("name", ["target", "index", "file", "train"])
def test_roboflows_classes_may_be_called_like_columns(images, name):
    put(images / "_classes.csv", lines(f"filename, heron, {name}", "{path}, {h}, {s}"))
    assert training_labels(images) == ["heron", name, "heron"]


def test_label_studios_export_is_found_in_its_folder(images):
    put(images / "project-1.json", json.dumps([{"image": p, "choice": n} for p, n in ROWS]))
    assert training_labels(images) == NAMES


@pytest.mark.parametrize("paths", ["images/0.png test/0.png", "train_0.png test_0.png"])
def test_rows_are_held_out_by_their_paths(data, paths):
    write_images(data, paths)
    put(data / "labels.csv", "path,label\n" + "".join(f"{path},a\n" for path in paths.split()))
    assert training_labels(data) == ["a"]


def test_a_cell_of_endless_digits(images):
    digits = "0" * 100_000
    assert "000x" in refusal(put(images / "a.csv", f"id,label\n01,1\n{digits}x,1\n"))
    table = put(images / "a.csv", f"id,label\n01,1\n02,2{digits}\n")
    assert load(table).class_names == ("1", f"2{digits}")


def test_a_part_may_have_several_tables(images):
    put(images / "train_0.csv", "id,label\n01,a\n")
    put(images / "train_1.csv", "id,label\n02,b\n")
    assert training_labels(images) == ["a", "b"]


def test_rows_take_the_part_of_their_folder(data):
    write_images(data, "train/0.png test/0.png")
    table = put(data / "labels.csv", "path,label\ntrain/0.png,a\ntest/0.png,a\n")
    assert training_labels(table) == training_labels(data) == ["a"]
    assert training_labels(put(table, "path,label\ntrain/0.png,train\ntest/0.png,test\n")) == [
        "test",
        "train",
    ]


def test_a_table_outranks_folders_that_are_no_classes(data):
    write_images(data, "batch1/0.png batch1/1.png batch2/2.png")
    put(data / "skin_metadata.csv", "image_id,diagnosis\n0,a\n1,b\n2,a\n")
    assert training_labels(data) == ["a", "b", "a"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("filename,a,b\n01.png,1,0\n02.png,1,1\n", "line 3 of .* several classes"),
        ('image,choice\n01.png,"{""choices"": [""a"", ""b""]}"\n', "line 2 .* several classes"),
        ("path,label\n01.png,#N/A\n", "--no_label='#N/A'"),
        ("path,label\n01.png,#NV\n", "--no_label='#NV'"),
        ("path,label\n01.png,#WERT!\n", "--no_label='#WERT!'"),
        ('path,label\n01.png,"[{""x"": 3}]"\n', "boxes or a taxonomy"),
        ("path,label,split\n01.png,a,0\n02.png,a,1\n", "does not say which rows to train on"),
        ("id,label\n04,a\n", "line 2 .* may mean images/04.jpg or images/04.png"),
        ("left,right,kind\n01.png,02.png,a\n", "several columns of images"),
        ("path,site,kind\n01.png,x,a\n", "column site .* or kind .*--label_column=site"),
        ("01.png,a,b\n", "column 2 .* or 3 .*--label_column=2"),
        ("path,score,unknown,error\n01.png,0.5,false,\n", "needs a header row"),
    ],
)
def test_an_ambiguous_table_is_refused(images, content, cause):
    write_images(images, "images/04.jpg images/04.png")
    assert re.search(cause, common_refusal(put(images / "labels.csv", content)))


def test_tables_that_contradict_each_other_are_refused(images):
    put(images / "labels.csv", "id,label\n01,a\n02,b\n")
    put(images / "labels_old.csv", "id,label\n01,b\n")
    assert "Both labels.csv and labels_old.csv label images/01.png" in common_refusal(images)
    table = put(images / "labels.csv", "id,label,split\n01,a,train\n01,a,test\n")
    assert "both a training and a test image" in refusal(table)
    assert "is labeled a and b" in refusal(put(table, "id,label\n01,a\n01,b\n"))


def test_a_namesake_elsewhere_does_not_stand_in_for_a_missing_image(images, caplog):
    write_images(images, "backup/images/04.png")
    table = put(images / "labels.csv", "path,label\nimages/01.png,a\nimages/04.png,b\n")
    assert labels.read(table, Path("model"))[1] == (str(images / "images/04.png"), "b")
    assert "not found: 1, such as images/04.png" in caplog.text


def test_a_pool_has_every_image_whatever_its_table_lists(images, caplog):
    table = put(images / "labels.csv", "id,label\n02,a\n")
    assert len(load(images).train.labels) == 1
    assert "images that no table labels, left out: 2" in caplog.text
    assert load(images, need_labels=False).train.labels.tolist() == [-1, 0, -1]
    put(table, "filename,a,b\n01.png,1,1\n")
    assert load(images, need_labels=False).train.labels.tolist() == [-1, -1, -1]


def test_a_changed_image_beside_a_table_is_decoded_again(images):
    table = put(images / "labels.csv", lines("path,label", "{path},{name}"))
    before = load(table).fingerprint
    put(images / "images/02.png", noise(1, seed=5)[0])
    assert load(table).fingerprint != before


def test_decimal_points_and_spaces_make_no_second_class(images):
    table = put(images / "labels.csv", "id,label\n01,1\n02,1.0\n03,1.10\n")
    assert load(table).class_names == ("1", "1.10")
    put(table, "id,label\n01,grey\N{NO-BREAK SPACE}owl\n02,grey  owl\n")
    assert load(table).class_names == ("grey owl",)


def is_a_class_name(text):
    is_special = text.casefold() == "label" or text.startswith(("'", "#", "[", '{"choices"'))
    return (
        text.isprintable() and text == unicodedata.normalize("NFC", text).strip() and not is_special
    )


AWKWARD = st.sampled_from([*",;|\"=+-@'0.7 aé猫", "NA", "TRUE", "1e3"])
TEXT = st.lists(AWKWARD | st.characters(categories=["L", "N", "P", "S"]), min_size=1, max_size=6)


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(
    names=st.lists(TEXT.map("".join).filter(is_a_class_name), min_size=1, max_size=4),
    stem=st.lists(AWKWARD, max_size=4).map("".join),
    resaved=st.none()
    | st.tuples(st.sampled_from(",;\t"), st.sampled_from(["utf-8", "utf-8-sig", "utf-16"])),
)
def test_label_tables_round_trip(names, stem, resaved):
    """Whatever we write reads back, also after a spreadsheet has saved it in its own way."""
    with tempfile.TemporaryDirectory() as folder:
        table = Path(folder, "labels.csv")
        rows = [(put(Path(folder, f"x{stem}{i}.png"), b"").name, n) for i, n in enumerate(names)]
        with csv_files.writing(table, ("path", "label")) as write:
            for row in rows:
                write(row)
        if resaved:
            text = io.StringIO()
            cells = ([as_text_cell(cell) for cell in row] for row in [("path", "label"), *rows])
            csv.writer(text, delimiter=resaved[0]).writerows(cells)
            table.write_bytes(text.getvalue().encode(resaved[1]))
        read = labels.read(table, Path("model"), (), Flags(allow_classes="*"))
        assert [(Path(path).name, name) for path, name in read] == rows
