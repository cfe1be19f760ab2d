"""Only what a person meant is learned, and what a person corrected stays corrected."""

import csv
import os
import shutil
from pathlib import Path

import pytest

from ocl_jax import cli
from ocl_jax.errors import UserError
from ocl_jax.learner import Learner
from ocl_jax.learner.features import key_of
from ocl_jax.learner.storage import examples, migration
from tests.learner.pictures import picture, save, snapshot, write_classes, write_pile

ALL = {"cat": 10, "dog": 10, "owl": 10}


@pytest.fixture
def old():
    """The folder that the model was made from, at another place."""
    return write_classes("old", {"cat": 0, "dog": 1, "owl": 2})


def table(name, *rows):
    Path(name).write_text("\n".join(["path,label", *rows]))
    return name


def review(name, saved, *rows):
    lines = [f"{Path(p).absolute()},{label},{key_of(p).hex()},{saved}" for p, label in rows]
    Path(name).write_text("\n".join(["path,label,id,saved", *lines]))
    return name


def test_only_corrected_and_confirmed_predictions_are_learned(learner):
    write_pile("pile", [0, 5], count=3)
    assert cli.main(["predict", "model", "pile", "--out=p.csv"]) == 0
    before = snapshot("model")
    assert learner.update("p.csv").repeat
    assert snapshot("model") == before
    rows = sorted(csv.DictReader(Path("p.csv").read_text().splitlines()), key=lambda r: r["path"])
    rows[0] |= {"checked": "x", "unknown": "false"}
    rows[1]["checked"] = "no"
    rows[3]["label"], rows[4]["checked"] = "ant", "x"
    assert rows[3]["unknown"] == rows[4]["unknown"] == "true"
    with Path("edited.csv").open("w", newline="") as file:
        csv.writer(file, delimiter=";").writerows([rows[0], *(row.values() for row in rows)])
    learner.update("edited.csv")
    assert learner.counts() == ALL | {"cat": 11, "ant": 1}


def test_predictions_that_a_spreadsheet_saved_again_are_kept_aside(learner):
    write_pile("pile", [0], count=2)
    arguments = ["predict", "model", "pile", "--out=p.csv"]
    assert cli.main(arguments) == 0
    written = Path("p.csv").read_bytes()
    Path("p.csv").write_bytes(saved := b"\xef\xbb\xbf" + written.replace(b",", b";"))
    assert cli.main(arguments) == 0
    assert [Path(name).read_bytes() for name in ("p.csv", "p-kept-1.csv")] == [written, saved]


def test_a_delivery_that_the_model_already_has_takes_no_update(learner, old):
    learner.update(table("fix.csv", "old/cat/0.png,dog"))
    learner.rename("owl", "bird")
    before, copy = snapshot("model"), shutil.copytree(old, "copy")
    report = learner.update([old, copy])
    assert (report.repeat, report.number, snapshot("model")) == (True, 3, before)
    assert "the class owl is now bird (10 images)" in str(report)
    assert learner.update(unlabeled=old).repeat
    assert not learner.update(old, write_pile("pile", [0], count=1, seed=7)).repeat


def test_a_corrected_label_outlasts_the_old_folder_until_it_is_revoked(learner, old, capsys):
    report = learner.update([old, table("fix.csv", "old/cat/0.png,dog")])
    assert [(c.old, c.new, c.source) for c in report.corrected] == [(("cat",), "dog", "cat/0.png")]
    learner.rename("dog", "hound")
    save(picture(0, 50), "old/cat/new.png")
    report = learner.update(old)
    assert learner.counts() == {"cat": 10, "hound": 11, "owl": 10}
    assert "update 2: the label cat is now hound (1 image, cat/0.png)" in str(report)
    assert "update 3: the class dog is now hound (10 images)" in str(report)
    assert len(learner.update(old).applied) == 2
    assert cli.main(["corrections", "model"]) == 0
    assert len(capsys.readouterr().out.splitlines()) == 3
    assert cli.main(["revoke", "model", "--image", "cat/0.png"]) == 0
    learner.update(old)
    assert learner.counts() == {"cat": 11, "hound": 10, "owl": 10}


def test_the_table_that_made_a_correction_can_change_it_and_another_cannot(learner, old):
    learner.update(table("fix.csv", "old/cat/0.png,dog"))
    learner.update(table("all.csv", "old/cat/0.png,cat"))
    assert learner.counts()["dog"] == 11
    learner.update(table("fix.csv", "old/cat/0.png,cat"))
    assert learner.counts() == ALL


def test_a_correction_holds_for_an_image_that_the_model_had_no_room_for(learner, monkeypatch):
    monkeypatch.setattr(examples, "MOST_PER_CLASS", 15)
    learner.update(write_classes("a", {"ant": 3}, count=20))
    stored = {image.source for image in learner.images("ant")}
    source = next(f"ant/{n}.png" for n in range(20) if f"ant/{n}.png" not in stored)
    learner.rename("ant", "bee")
    learner.update(table("fix.csv", f"a/{source},owl"))
    assert sum(learner.update("a").applied.values()) == 20 + 1
    assert source in {image.source for image in learner.images("owl")}


def test_renames_merges_and_removals_outlast_a_delivery_and_apply_to_tests(learner):
    learner.rename("cat", "kitten")
    learner.merge(["kitten", "dog"], into="pet")
    learner.remove("owl")
    new = write_classes("new", {"cat": 0, "dog": 1, "owl": 2}, count=2, seed=4)
    applied = learner.update(new).applied
    assert {(*c.old, c.new, n) for c, n in applied.items()} == {
        ("cat", "pet", 2),
        ("dog", "pet", 2),
        ("owl", "", 2),
    }
    assert learner.counts() == {"pet": 24}
    scored = learner.evaluate(write_classes("test", {"cat": 0, "owl": 2}, count=2, seed=5))
    assert (scored.confusion, scored.unknown_images) == ([[2]], 2)
    learner.revoke(["dog", "owl"])
    learner.update(new)
    assert learner.counts() == {"pet": 22, "dog": 2, "owl": 2}
    learner.rollback()
    learner.rollback()
    assert len(learner.corrections()) == 4


def test_swapped_names_stay_swapped(learner, old):
    for names in (("cat", "x"), ("dog", "cat"), ("x", "dog")):
        learner.rename(*names)
    save(picture(1, 50), "old/cat/new.png")
    learner.update(old)
    assert {image.source[:3] for image in learner.images("dog")} == {"cat"}
    assert learner.counts() == ALL | {"cat": 11}


@pytest.mark.parametrize("verb", ["remove model --image", "erase model"])
def test_a_removed_image_stays_out_of_labels_and_piles(learner, old, verb):
    assert cli.main([*verb.split(), "old/cat/0.png"]) == 0
    assert learner.update(old, unlabeled="old/cat").repeat
    assert learner.update(old, unlabeled="old/cat", false_alarm_rate=0.1).unlabeled == 9
    assert learner.counts() == ALL | {"cat": 9}
    learner.revoke(images="old/cat/0.png")
    learner.update(old)
    assert learner.counts() == ALL


@pytest.mark.parametrize(
    "command",
    [
        "rename model cat lion",
        "merge model cat dog --into pet",
        "remove model --class cat",
        "erase model cat/3.png",
    ],
)
def test_an_edit_can_be_given_again_after_a_kill(learner, command):
    assert cli.main(command.split()) == 0
    before = snapshot("model")
    assert cli.main(command.split()) == 0
    assert snapshot("model") == before


def test_the_last_saved_table_of_a_review_counts_in_any_order(learner):
    learner.discover(write_pile("pile/test", [5], count=3), "review")
    with pytest.raises(UserError, match="holds no table yet"):
        learner.update("review")
    files = [f"pile/test/{n}.png" for n in range(3)]
    first = review("review/labels-1.csv", "2026-01-01T10:00Z", *((f, "ant") for f in files))
    learner.update("review")
    assert learner.counts()["ant"] == 3
    review("review/labels-2.csv", "2026-01-01T11:00Z", (files[0], "bee"), (files[1], ""))
    for given in ("review", first):
        learner.update(given)
        assert learner.counts() == ALL | {"ant": 1, "bee": 1}
    learner.update(review("again.csv", "2026-01-01T12:00Z", (files[0], "ant")))
    assert learner.counts() == ALL | {"ant": 2}
    table("review/labels.csv", "../pile/test/2.png,owl")
    with pytest.raises(UserError, match="give --labeled the files that you mean"):
        learner.update("review")


def test_a_file_that_was_replaced_since_its_review_is_not_learned(learner):
    write_pile("pile", [5], count=2)
    review("labels.csv", "2026-01-01T10:00Z", ("pile/0.png", "ant"), ("pile/1.png", "ant"))
    save(picture(0, 77), "pile/0.png")
    report = learner.update("labels.csv")
    assert (report.labeled, [Path(path).name for path in report.skipped]) == (1, ["0.png"])


def test_the_renames_and_merges_of_format_2_become_corrections():
    history = [
        {"classes": ["a", "b", "c"]},
        {"classes": ["x to y", "b", "c"], "change": "renamed a to x to y"},
        {"classes": ["y", "c"], "change": "merged b, x to y into y"},
        {"classes": ["y", "c", "b"]},
    ]
    last = migration.with_corrections(history)[-1]["corrections"]
    assert [(*c["old"], c["new"], c["update"]) for c in last] == [("a", "y", 2), ("x to y", "y", 3)]


def test_a_moved_model_keeps_the_correction_of_a_file_of_any_name(learner, old):
    save(picture(0, 0), os.fsdecode(b"fix/dog/h\xe9ron.png"))
    learner.update("fix")
    moved = Learner(shutil.move("model", "elsewhere"))
    assert "ron.png" in str(moved.update(old)).encode().decode()
    assert moved.counts()["dog"] == 11
    assert cli.main(["corrections", "elsewhere"]) == 0
