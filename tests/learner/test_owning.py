"""Listing, editing, evaluating and calibrating a model whose original files are gone."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from ocl_jax import cli
from ocl_jax.data.feature_cache import FeatureCache
from ocl_jax.errors import UserError
from ocl_jax.learner import Learner
from tests.learner.pictures import picture, save, snapshot, write_classes, write_pile


def answers(learner):
    return list(learner.predict(write_pile("test", range(3), count=1, seed=9)))


def test_images_are_listed_with_their_sources(learner, capsys):
    learner.update(write_classes("more", {"=ant": 3}, count=2))
    assert cli.main(["images", "model", "=ant"]) == 0
    rows = list(csv.DictReader(capsys.readouterr().out.splitlines()))
    assert sorted((r["label"], r["update"], r["source"]) for r in rows) == [
        ("'=ant", "2", f"./=ant/{n}.png") for n in range(2)
    ]
    for row in rows:
        assert np.array_equal(Image.open(row["path"]), Image.open(f"more/{row['source']}"))


@pytest.mark.parametrize(
    ("command", "counts", "labels"),
    [
        ("rename model cat lion", {"lion": 10, "dog": 10, "owl": 10}, ["lion", "dog", "owl"]),
        ("merge model owl --into cat", {"cat": 20, "dog": 10}, ["cat", "dog", "cat"]),
        ("merge model dog owl --into pet", {"cat": 10, "pet": 20}, ["cat", "pet", "pet"]),
        ("remove model --class cat", {"dog": 10, "owl": 10}, [None, "dog", "owl"]),
        ("remove model --image cat/3.png", {"cat": 9, "dog": 10, "owl": 10}, ["cat", "dog", "owl"]),
    ],
)
def test_an_edit_takes_effect_and_is_rolled_back(learner, command, counts, labels):
    before = snapshot("model")
    assert cli.main(command.split()) == 0
    assert (learner.counts(), learner.classes) == (counts, tuple(counts))
    assert [p.label if p.novelty < 0.6 else None for p in answers(learner)] == labels
    assert learner.rollback() == 1
    assert snapshot("model") == before


def test_what_was_removed_can_be_given_again_once_that_is_revoked(learner):
    learner.update(write_classes("a", {"ant": 3}))
    learner.remove(["ant", "cat", "dog", "owl"])
    with pytest.raises(UserError, match="no class yet"):
        answers(learner)
    learner.revoke("ant")
    assert not learner.update("a").repeat
    assert learner.counts() == {"ant": 10}


def test_an_erased_image_leaves_no_trace_even_if_it_was_removed_before(learner):
    learner.update(write_classes("a", {"ant": 3}))
    (image,) = (one for one in learner.images("ant") if one.source == "ant/4.png")
    key, backbone = bytes.fromhex(image.id), learner._model().backbone
    cache = FeatureCache(backbone.digest, backbone.image_size)
    traces = key, cache.get([key])[key].tobytes(), Path(image.path).read_bytes(), b"ant/4.png"

    def found():
        return [any(trace in file for file in snapshot("model").values()) for trace in traces]

    learner.remove(images="a/ant/4.png")
    assert all(found())
    learner.erase(image.id[:8])
    assert not any(found())
    assert not cache.get([key])
    assert len(list(Path("model/arrays").iterdir())) == 2
    with pytest.raises(UserError, match="cannot go back to before an image was erased"):
        learner.rollback()


def test_an_export_leaves_out_a_class_without_images(learner):
    Path("relabeled").mkdir()
    for number, image in enumerate(learner.images("cat")):
        save(Image.open(image.path), f"relabeled/owl/{number}.png", compress_level=1)
    learner.update("relabeled")
    learner.export("deploy")
    import jax

    program = jax.export.deserialize(bytearray(Path("deploy/model.jax").read_bytes()))
    names = json.loads(Path("deploy/export.json").read_text())["classes"]
    assert names == ["dog", "owl"]
    assert program.call(np.stack([picture(kind, 0, 9) for kind in (1, 2)]))["label"].tolist() == [
        0,
        1,
    ]


def test_evaluation_warns_of_a_class_that_may_be_misspelled(learner, caplog):
    learner.evaluate(write_classes("test", {"Cat": 0, "dog": 1}, count=2, seed=8))
    assert "'Cat' and 'cat' are two classes; if by mistake" in caplog.text


@pytest.mark.parametrize("image", [b"\x89PNG", picture(0, 0), [picture(0, 0)]])
def test_an_image_in_memory_is_refused_with_the_remedy(learner, image):
    with pytest.raises(UserError, match="save an image in memory first"):
        learner.predict(image)


def test_evaluation_scores_the_test_part_and_leaves_out_what_was_learned(learner, capsys, caplog):
    write_classes("data/train", {"cat": 2})
    write_classes("data/test", {"cat": 0, "dog": 1, "fox": 5}, count=4, seed=8)
    save(picture(0, 0, 9), "data/test/dog/misfiled.png")
    shutil.copy(learner.images("cat")[0].path, "data/test/cat/learned.png")
    scored = learner.evaluate("data", top=3)
    assert scored.confusion == [[4, 0, 0], [1, 4, 0], [0, 0, 0]]
    assert scored.class_accuracy == {"cat": 100, "dog": 80}
    assert (scored.accuracy, scored.top_accuracy) == (pytest.approx(800 / 9), 100)
    assert (scored.unknown_images, scored.detection_rate, scored.auroc) == (4, 1, 1)
    assert cli.main(["evaluate", "model", "data"]) == 0
    assert "False alarms: " in capsys.readouterr().out
    assert "count as unknown: fox." in caplog.text
    assert Image.open("evaluation/confusion.png").width > 500
    assert '"dog",5,80.0,"cat"' in Path("evaluation/classes.csv").read_text()


def test_calibration_sets_the_rate_for_another_camera_and_outlasts_updates(learner):
    def photographed(folder, seed):
        for path in write_classes(folder, {"cat": 0, "dog": 1, "owl": 2}, 20, seed).glob("*/*"):
            noise = np.random.default_rng([seed, int(path.stem)]).normal(0, 25, (8, 8, 3))
            Image.fromarray((Image.open(path) + noise).clip(0, 255).astype("u1")).save(path)
        return folder

    assert learner.evaluate(photographed("later", 6)).false_alarm_rate > 0.5
    assert learner.update(calibrate=photographed("tests", 5)).calibration_images == 60
    assert learner.counts() == {"cat": 10, "dog": 10, "owl": 10}
    report = learner.update(write_classes("a", {"ant": 3}))
    assert (report.on_test_images, report.false_alarm_rate) == (True, 3 / 61)
    assert learner.evaluate("later").false_alarm_rate < 0.2
    assert learner.remove("owl").calibration_images == 40
    assert not learner.remove(["cat", "dog"]).on_test_images
    with pytest.raises(UserError, match=r"it takes 19 test images .*, not 3"):
        learner.update(calibrate=write_classes("few", {"ant": 3}, count=3, seed=4))


def test_a_models_last_image_can_be_erased():
    learner = Learner("model")
    learner.update(write_classes("one", {"ant": 3}, count=1))
    learner.erase("one/ant/0.png")
    assert (learner.counts(), list(Path("model/images").iterdir())) == ({}, [])


def test_predictions_have_their_novelty_and_their_next_classes(learner, capsys):
    assert cli.main(["predict", "model", str(write_pile("pile", [1, 5], count=1)), "--top=4"]) == 0
    known, new = csv.DictReader(capsys.readouterr().out.splitlines())
    assert float(known["novelty"]) < 0.5 < float(new["novelty"])
    assert {known["label_2"], known["label_3"], known["label_4"]} == {"cat", "owl", ""}
    assert float(known["score"]) > float(known["score_2"]) >= float(known["score_3"])
