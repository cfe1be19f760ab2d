"""Updates of a model folder."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import filelock
import numpy as np
import pytest
import threadpoolctl

from ocl_jax import cli
from ocl_jax.errors import UserError
from ocl_jax.learner import Learner, features
from ocl_jax.learner.classifier import fitting
from ocl_jax.learner.storage import folder
from tests.learner.pictures import picture, save, snapshot, write_classes, write_pile
from tests.tiny_backbones import write_resnet


def labels(learner, kinds):
    shutil.rmtree("test", ignore_errors=True)
    write_pile("test", kinds, count=1, seed=9)
    return [p.label for p in learner.predict([f"test/{i}.png" for i in range(len(kinds))])]


def test_classes_grow_and_keep_their_places(learner):
    report = learner.update(write_classes("new", {"ant": 3}, count=3))
    assert learner.classes == ("cat", "dog", "owl", "ant")
    assert labels(learner, range(4)) == list(learner.classes)
    rows = [(c.new, c.replay, c.held_out, c.before, c.after) for c in report.classes]
    assert rows == [(False, 8, 2, 100, 100)] * 3 + [(True, 3, 0, None, None)]
    assert "too small to measure, with fewer than 5 held-out images: cat, dog, owl, ant." in str(
        report
    )
    assert "false alarms: at most 2.9% over all classes, from 33 labeled" in str(report)

    report = learner.update(write_classes("more", {"cat": 0}, count=20, seed=3))
    assert (report.classes[0].replay, report.classes[0].held_out) == (24, 6)
    assert "images: dog, owl, ant." in str(report)
    assert learner.update(unlabeled=write_pile("pile", [0, 5])).unlabeled == 30
    assert labels(learner, range(4)) == list(learner.classes)


def test_the_report_shows_an_old_class_getting_worse(learner):
    """A new class of cats takes the held-out cats."""
    report = learner.update(write_classes("new", {"kitten": 0}, count=200, seed=4))
    assert report.classes[0].before == 100
    assert report.classes[0].after < 100


def test_a_model_can_begin_without_a_class_or_with_one_image():
    learner = Learner("model")
    assert "no class yet" in str(learner.update(unlabeled=write_pile("pile", range(4))))
    with pytest.raises(UserError, match="no class yet"):
        learner.predict("pile")
    assert len(learner.discover("pile").groups) == 4
    other = Learner("other")
    assert "No image will be flagged" in str(other.update(write_classes("one", {"a": 0}, 1)))
    assert labels(other, [0, 1]) == ["a", "a"]


def test_flagging_stays_off_until_the_images_can_support_the_rate():
    learner, pile = Learner("model"), write_pile("pile", [0, 5])
    report = learner.update(write_classes("a", {"cat": 0, "dog": 1}, count=9))
    assert "takes 19 labeled images to set a false-alarm rate of 5%, and 18 can" in str(report)
    assert not any(p.unknown for p in learner.predict(pile))
    assert learner.update(write_classes("b", {"cat": 0}, count=1, seed=5)).false_alarm_rate == 0.05
    assert sum(p.unknown for p in learner.predict(pile)) in range(15, 20)


def test_a_misfiled_image_is_named_and_leaves_the_flagging_on(learner, capsys):
    assert cli.main(["images", "model", "--suspect"]) == 0
    assert "No label stands out" in capsys.readouterr().err
    learner.update(write_classes("wrong", {"cat": 1}, count=1, seed=7))
    assert all(p.unknown for p in learner.predict(write_pile("pile", [5])))
    assert [(s.image.source, s.suggestion) for s in learner.suspects()] == [("cat/0.png", "dog")]
    assert cli.main(["images", "model", "--suspect"]) == 0
    assert len(capsys.readouterr().out.splitlines()) == 2


def test_relabeling_a_stored_copy_moves_the_image(learner):
    Path("copies/dog").mkdir(parents=True)
    shutil.copy(learner.images("cat")[0].path, "copies/dog/any.png")
    learner.update("copies")
    assert learner.counts() == {"cat": 9, "dog": 11, "owl": 10}


def test_a_repeat_is_noticed_under_other_names_but_not_after_relabeling(learner):
    learner.update(write_classes("a", {"ant": 3}))
    before = snapshot("model")
    shutil.copytree("a", "b")
    Path("b/ant/0.png").rename("b/ant/other.png")
    assert (learner.update("b").repeat, learner.update("a").number) == (True, 2)
    assert snapshot("model") == before
    Path("b/ant").rename("b/bee")
    learner.update("b")
    assert labels(learner, [3]) == ["bee"]
    learner.revoke(updates=[3])
    assert not learner.update("a").repeat
    assert labels(learner, [3]) == ["ant"]
    assert learner.classes[3:] == ("ant", "bee")
    assert list(learner.counts()) == ["cat", "dog", "owl", "ant"]


def test_a_rollback_restores_every_file_and_has_a_limit(learner, monkeypatch):
    before = snapshot("model")
    learner.update(write_classes("a", {"ant": 3}))
    assert learner.rollback() == 1
    assert snapshot("model") == before
    with pytest.raises(UserError, match="no earlier update"):
        learner.rollback()
    monkeypatch.setattr(folder, "ROLLBACKS", 1)
    for rate in (0.2, 0.3):
        learner.update(false_alarm_rate=rate)
    assert learner.rollback() == 2
    with pytest.raises(UserError, match="can go back only"):
        learner.rollback()


@pytest.mark.parametrize("writes", [0, 5, 10, 11])
def test_a_killed_update_changes_nothing_and_resumes_without_embedding(
    learner, monkeypatch, writes
):
    sources = write_classes("a", {"ant": 3}, seed=writes)
    shutil.copytree("model", "unbroken")
    before, left, write = list(learner.predict(sources)), iter(range(writes)), folder._write

    def killed(path, content):
        write(path, content)
        if next(left, None) is None:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(folder, "_write", killed)
        learner.update(sources)
    assert list(Learner("model").predict(sources)) == before
    monkeypatch.setattr(features.Embedder, "pixels", lambda *_: pytest.fail("embedded again"))
    assert learner.update(sources) == Learner("unbroken").update(sources)
    assert snapshot("model").keys() == snapshot("unbroken").keys()


def test_a_second_update_is_refused_while_predictions_go_on(learner):
    with filelock.FileLock("model/.lock"):
        with pytest.raises(UserError, match="another process is updating"):
            learner.update(write_classes("a", {"ant": 3}))
        assert labels(learner, [1]) == ["dog"]


def test_the_folder_holds_no_path_and_needs_no_cache(learner, monkeypatch, tmp_path):
    learner.update(write_classes(tmp_path / "secret", {"ant": 3}))
    assert not any(b"secret" in content for content in snapshot("model").values())
    assert {Path(name).suffix for name in snapshot("model")} == {".json", ".png", ".safetensors"}
    save(picture(0, 0), "file", format="PNG")
    monkeypatch.setenv("OCL_JAX_CACHE", "file/cache")
    assert labels(learner, [3]) == ["ant"]


def edit(change):
    index = json.loads(Path("model/model.json").read_text())
    del index["checksum"]  # As in release 0.1.0.
    change(index)
    Path("model/model.json").write_text(json.dumps(index))


def flip_a_bit():
    path = min(Path("model/arrays").iterdir())
    path.write_bytes(path.read_bytes()[:-1] + bytes([path.read_bytes()[-1] ^ 1]))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (flip_a_bit, "is damaged; restore it"),
        (lambda: shutil.rmtree("model/arrays"), "was the model folder copied whole?"),
        (lambda: edit(lambda i: i.update(format_version=99)), "upgrade ocl_jax"),
        (lambda: edit(lambda i: i["updates"][0].pop("novelty_threshold")), "is damaged"),
        (lambda: edit(lambda i: i["updates"][0]["classes"].pop()), "is damaged"),
        (lambda: edit(lambda i: i["updates"][0]["files"].update(state="../x")), "names the file"),
        (lambda: Path("model/model.json").unlink(), "not a model folder"),
    ],
)
def test_a_damaged_model_is_refused_and_left_alone(learner, damage, message, capsys):
    damage()
    before, sources = snapshot("model"), str(write_classes("a", {"ant": 3}, count=1))
    for command in (["predict", "model", sources], ["update", "model", "--labeled", sources]):
        assert cli.main(command) == 1
        assert message in capsys.readouterr().err
    assert snapshot("model") == before


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("update model", "give labeled images"),
        ("update model --labeled nowhere", "there is no file or folder 'nowhere'"),
        ("update model --labeled a/ant", "needs a folder for each class"),
        ("update model --labeled a --backbone other/one", "make a new model"),
        ("update model --labeled a --false_alarm_rate nan", "from 0 to 0.5"),
        ("update model --labeled a --rollback", "no other option"),
        ("update a --labeled a", "not a model folder"),
        ("update nothing --rollback", "there is no model in nothing"),
        ("predict model a --out rows.JSON", "written as CSV; let --out end in .csv, not .JSON"),
        ("predict model a --out a/ant/0.png", "something other than our predictions"),
        ("predict model a --out model/p.csv", "is inside"),
        ("discover model a --out a/review", "is inside"),
        ("export model --out a", "holds other files"),
        ("predict model a --top 0", "top must be from 1 to 100"),
        ("discover model a --fineness nan", "from 0.25 to 4"),
        ("evaluate model a", "none of the test images is of a class that the model knows"),
        ("evaluate nothing a", "there is no model in nothing"),
        ("update model --calibrate a", "none of the test images is of a class"),
        ("rename model cats tiger", "no class 'cats'"),
        ("rename model cat dog", "merge them"),
        ("rename model cat ignore", "cannot be a class's name"),
        ("rename nothing cat dog", "there is no model in nothing"),
        ("merge model cat --into cat", "at least two classes"),
        ("remove model", "name the classes or the images"),
        ("remove model --class cat --image a/ant/0.png", "has no image 'a/ant/0.png'"),
        ("erase model 0123456789", "has no image '0123456789'"),
        ("images model ant", "no class 'ant'"),
    ],
)
def test_bad_commands_are_refused_and_change_nothing(learner, flags, message, capsys):
    write_classes("a", {"ant": 3}, count=1)
    before = snapshot(".")
    assert cli.main(flags.split()) == 1
    assert message in capsys.readouterr().err
    assert snapshot(".") == before


def test_a_resnet_model_exports_what_it_predicts():
    import jax

    learner, sources = Learner("model"), write_classes("a", {"cat": 0, "dog": 1})
    learner.update(sources, backbone=write_resnet(Path("resnet")), image_size=8)
    learner.export("deploy")
    program = jax.export.deserialize(bytearray(Path("deploy/model.jax").read_bytes()))
    predictions = list(learner.predict(sources))
    images = np.stack([pixels for _, pixels in features.read([p.path for p in predictions], 8)])
    answer = program.call(images)
    assert answer["score"] == pytest.approx(np.array([p.score for p in predictions]), abs=1e-4)
    assert answer["novelty"] == pytest.approx(np.array([p.novelty for p in predictions]), abs=1e-4)


def test_the_command_imports_no_slow_library_that_an_update_may_not_need():
    slow = "{'sklearn', 'matplotlib', 'optax', 'orbax.checkpoint', 'tensorboardX', 'scipy.linalg'}"
    program = f"import sys, ocl_jax.cli.update; print(*{slow} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", program]).split() == []


def test_a_fit_takes_one_thread_and_leaves_the_callers_number(learner, monkeypatch):
    def threads():
        return {
            x["num_threads"] for x in threadpoolctl.threadpool_info() if x["user_api"] == "blas"
        }

    fit, seen = fitting.fit, set()
    monkeypatch.setattr(fitting, "fit", lambda *given: seen.update(threads()) or fit(*given))
    with threadpoolctl.threadpool_limits(2, "blas"):
        before = threads()
        learner.update(write_classes(Path("more"), {"fox": 3}))
        assert seen <= {1}
        assert bool(seen) == bool(before)  # Apple's BLAS has no such setting.
        assert threads() == before
