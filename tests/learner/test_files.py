"""Images and label tables as people have them, and the tables that we write."""

import csv
import os
import shutil
import unicodedata
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from ocl_jax import cli
from ocl_jax.errors import UserError
from ocl_jax.learner import features, labels
from ocl_jax.learner.listing import Flags
from ocl_jax.learner.storage import examples
from ocl_jax.learner.writing import csv_files
from tests.learner.pictures import picture, save, write_classes, write_pile

CLEAN = "path,label\nimages/a.png,007\nimages/é b.png,NA\n"


def read_labels(content):
    for name in ("a.png", "é b.png"):
        save(picture(0, 0), f"data/images/{name}")
    Path("data/labels.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return labels.read(Path("data/labels.csv"), Path("model"), (), Flags(allow_classes="NA"))


def table(path):
    with Path(path).open(encoding="utf-8-sig", errors="surrogateescape", newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace(",", ";").replace("\n", "\r\n"),
        CLEAN.replace(",", "\t").replace("\n", "\r"),
        "Labels, March;;\n;;\n" + CLEAN.replace(",", ";").replace("\n", ";\n;;\n"),
        CLEAN.replace("path,label", "File Name,CLASS").replace(",", " ,  "),
        CLEAN.replace("/", "\\"),
        unicodedata.normalize("NFD", CLEAN),
        CLEAN.encode("utf-16"),
        CLEAN.encode("cp1252"),
        CLEAN.removeprefix("path,label\n"),
        'sep=,\nnote,label,path\n"x, y",007,images/a.png\n,"NA","images/é b.png"\n,,images/c.png',
    ],
)
def test_a_table_reads_like_a_clean_one(content):
    assert read_labels(content) == [("data/images/a.png", "007"), ("data/images/é b.png", "NA")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("path,label,predicted,checked\nimages/a.png,cat,cat,wrong\n", "line 2 .* true or false"),
        (bytes(range(256)), "neither text nor named as a workbook"),
        ("images/a.png\n", "needs a header row with the columns path and label"),
        ("path,label\nimages/a.png,cat, black\n", "line 2 .* more cells"),
        ('path,label\nimages/a.png,"cat\nimages/b.png,dog\n', "quote left open"),
        ('path,label,note\nimages/a.png,cat,"big\nimages/b.png,dog,\n', "line 2 never ends"),
        ("path,label\nimages/a.png,\n", "labels no image"),
        ("path,label,Label\nimages/a.png,a,b\n", "two columns called label"),
        ("path,label,unknown\nimages/a.png,cat,IGAZ\n", "line 2 .* write true or false"),
    ],
)
def test_a_bad_table_names_its_fault(content, message):
    with pytest.raises(UserError, match=message):
        read_labels(content)


def test_mixed_files_are_classified_and_bad_ones_named(learner, caplog, monkeypatch):
    dog, upright = picture(1, 0).resize((64, 64), Image.Resampling.NEAREST), Image.Exif()
    upright[0x0112] = 6
    save(
        dog.transpose(Image.Transpose.ROTATE_90),
        "in/deep/er/turned.JPG",
        exif=upright,
        quality=99,
        subsampling=0,
    )
    save(dog.convert("CMYK"), "in/漢字.TIFF")
    save(dog.convert("RGBA").resize((128, 32), Image.Resampling.NEAREST), "in/wide.png")
    save(dog.convert("P"), os.fsdecode(b"in/latin\xe9.gif"))
    save(dog, "in/.hidden/x.png")
    save(dog.resize((200, 200)), "in/huge.png")
    Path("in/cut.png").write_bytes(Path("in/wide.png").read_bytes()[:60])
    Path("in/notes.txt").write_text("")
    monkeypatch.setattr("ocl_jax.data.images.MAX_PIXELS", 30_000)
    assert cli.main(["predict", "model", "in", "gone.png"]) == 1
    assert cli.main(["predict", "model", "in", "--out", "out/p.csv"]) == 0
    rows = {Path(row["path"]).stem: row for row in table("out/p.csv")}
    assert "more than 30,000 pixels" in rows.pop("huge")["error"]
    assert rows.pop("cut")["error"]
    assert [row["label"] for row in rows.values()] == ["dog"] * 4
    assert "in/notes.txt" in caplog.text
    report = learner.update(unlabeled="in")
    assert (report.unlabeled, sorted(report.skipped)) == (4, ["in/cut.png", "in/huge.png"])
    assert "skipped: 2" in str(report)


def test_an_image_with_two_labels_is_skipped(learner):
    write_classes("a", {"ant": 3, "bee": 4})
    save(picture(3, 0), "a/bee/copy.png")
    assert sorted(learner.update("a").skipped) == ["a/ant/0.png", "a/bee/copy.png"]


@pytest.mark.parametrize("name", ["=1+1", "'=1", "''-1", "'a"])
def test_names_are_no_formulas_and_read_back(learner, name):
    learner.rename("cat", name)
    save(picture(0, 0, seed=5), "@SUM(1).png")
    assert cli.main(["predict", "model", "@SUM(1).png", "--out=p.csv"]) == 0
    (row,) = table("p.csv")
    assert (row["path"], row["label"]) == ("./@SUM(1).png", name if name == "'a" else f"'{name}")
    Path("p.csv").write_text(Path("p.csv").read_text().replace('"true"', "").rstrip('"\n') + "x\n")
    assert labels.read(Path("p.csv"), Path("model")) == [("@SUM(1).png", name)]


@pytest.mark.parametrize(("no", "yes"), [("false", "TRUE"), ("FAUX", "VRAI"), ("", "1")])
def test_predictions_teach_nothing_of_unknown_images(no, yes, caplog):
    rows = f"images/a.png,cat,0.9,{no},x\nimages/é b.png,cat,0.1,{yes},x\n"
    assert read_labels("path,label,score,unknown,checked\n" + rows) == [
        ("data/images/a.png", "cat")
    ]
    assert "flagged unknown, left out: 1" in caplog.text


@pytest.mark.parametrize(
    "content",
    [
        "path,label,score,unknown,error\nimages/a.png,cat,0.9,false,\n",
        "path,label,score,error\nimages/a.png,cat,0.1,\n",
        "path;label;predicted;checked\nimages/a.png;1;1,0;FALSCH\n",
    ],
)
def test_predictions_are_no_labels_whatever_columns_are_left(content):
    with pytest.raises(UserError, match="none is checked"):
        read_labels(content)


def test_predictions_read_back_with_a_file_name_that_is_not_utf8():
    path = os.fsdecode(b"latin\xe9.png")
    save(picture(0, 0), path)
    with csv_files.writing(Path("p.csv"), ("path", "label")) as write:
        write([csv_files.as_text_path(path), "héron"])
    assert labels.read(Path("p.csv"), Path("model")) == [(str(Path.cwd() / path), "héron")]


def test_a_respelled_label_is_its_old_class_or_a_warning(learner, caplog):
    learner.update(write_classes("may", {"0": 3, "grey heron": 4}, count=1))
    learner.update(write_classes("june", {"0.0": 3, "Grey_Héron": 5}, count=1, seed=1))
    assert learner.classes[3:] == ("0", "grey heron", "Grey_Héron")
    assert "Warning: 'Grey_Héron' and 'grey heron' are two classes" in caplog.text


def test_corrected_predictions_are_kept_and_untouched_ones_replaced(learner):
    write_pile("pile", [0], count=2)
    command, out = ["predict", "model", "pile", "--out=p.csv"], Path("p.csv")
    assert cli.main(command) == cli.main(command) == 0
    written = out.read_text()
    for name in ("ant", "bee"):
        out.write_text(written.replace('"cat"', name))
        assert cli.main(command) == 0
    assert [table(p)[0]["label"] for p in sorted(Path().glob("p*.csv"))] == ["ant", "bee", "cat"]


def test_a_path_may_mix_both_spellings_of_accents():
    path = "été/" + unicodedata.normalize("NFD", "éléphant") + "/a.png"
    save(picture(0, 0), f"data/{path}")
    assert read_labels("path,label\nété/éléphant/a.png,x\n") == [(f"data/{path}", "x")]


def test_a_class_that_is_emptied_is_named(learner, caplog):
    learner.update(write_classes("a", {"ant": 3}))
    assert "lost" not in caplog.text
    Path("a/ant").rename("a/bee")
    learner.update("a")
    assert "'ant' has lost all its images" in caplog.text


def test_piles_stream(learner, monkeypatch):
    pile, read, decoded = write_pile("pile", range(3), count=100, seed=7), features.read, []
    monkeypatch.setattr(features, "read", lambda p, size: decoded.extend(p) or read(p, size))
    monkeypatch.setattr(examples, "MOST_UNLABELED", 20)
    assert learner.update(unlabeled=pile).passed_over == 280
    assert len(decoded) == 20
    next(learner.predict(pile))
    assert len(decoded) <= 20 + features.FILES_AT_ONCE


def test_a_pile_loses_the_test_images_under_any_name(learner):
    write_classes("set/train", {"ant": 3, "bee": 4})
    write_classes("set/test", {"ant": 3, "bee": 4}, count=2, seed=1)
    write_classes("exam", {"ant": 3}, count=19, seed=2)
    for number, folder in enumerate(("set/test/ant", "exam/ant")):
        shutil.copytree(folder, f"pile/{number}")
    save(picture(3, 0, seed=7), "pile/new.png")
    assert learner.update(
        "set", ["set", "pile"], calibrate="exam", ignore="train/bee"
    ).unlabeled == 1 + len(list(Path("set/train/ant").iterdir()))
    assert np.sum(learner.evaluate("set").confusion) + learner.evaluate("set").unknown_images == 4
    learner.update(unlabeled="set/test/bee")
    assert learner.evaluate("set").unknown_images == 0  # The pile has shown it these.


def test_the_verbs_take_the_options_that_a_refusal_names(learner, capsys):
    write_classes("set", {"NA": 3, "ant": 4, "masks": 5}, count=2)
    write_classes("exam", {"NA": 3, "masks": 5}, count=2, seed=1)
    assert cli.main(["update", "model", "--labeled=set"]) == 1
    assert "--ignore=masks" in capsys.readouterr().err
    assert (
        cli.main(["update", "model", "--labeled=set", "--ignore=masks", "--allow_classes=NA"]) == 0
    )
    assert learner.classes[3:] == ("NA", "ant")
    assert cli.main(["evaluate", "model", "exam", "--ignore=masks"]) == 0
    assert cli.main(["predict", "model", "set", "--ignore=masks,ant", "--out=p.csv"]) == 0
    assert {Path(row["path"]).parent.name for row in table("p.csv")} == {"NA"}
