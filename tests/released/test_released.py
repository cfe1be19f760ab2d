"""What a release stored keeps opening."""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

from ocl_jax import cli
from ocl_jax.learner import Learner
from ocl_jax.learner.storage import index
from ocl_jax.methods import METHODS
from ocl_jax.training import checkpoints, open_run, reopening, rescoring, results, run, workdir
from tests.learner.pictures import latest, write_classes
from tests.support import Transparent, checkpoints_in, key, small

_SHAPES = Path(__file__).with_name("checkpoint_shapes.txt").read_text().splitlines()


@pytest.mark.parametrize("line", _SHAPES, ids=lambda line: line.partition(":")[0])
def test_a_method_keeps_the_arrays_of_its_released_checkpoints(line):
    name, _, released = line.partition(":")
    cls = METHODS[name]
    method = small(cls, backbone=Transparent(), class_il=cls.settings == ("class_il",))
    arrays = checkpoints._named(jax.eval_shape(lambda: method.init(key(), (8, 8, 3))))
    now = [f"{k}={x.dtype}{list(x.shape)}".replace(" ", "") for k, x in arrays.items()]
    assert now == released.split()


@pytest.fixture(params=sorted(Path(__file__).parent.glob("v*")), ids=lambda path: path.name)
def stored(request, tmp_path, monkeypatch):
    monkeypatch.setattr(cli.process, "prepare", lambda: None)
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "stored"))
    return json.loads(Path("finished/results.json").read_text())


def test_a_stored_result_is_reported(stored, capsys):
    assert cli.main(["report", "finished", "--format=csv"]) == 0
    assert f'"acc",1,{stored["metrics"]["acc"]},' in capsys.readouterr().out


def test_a_finished_run_opens_whole_and_scores_as_it_did(stored):
    folder = Path("finished").absolute()
    arrays, _ = checkpoints._read(checkpoints_in(folder)[-1])
    opened = checkpoints._named(reopening.with_data(folder, "images.npz")[1])
    assert all(np.array_equal(opened[name], array) for name, array in arrays.items())
    scores = rescoring.rescore(folder, {"attacks": "none"}, data_path="images.npz", progress=False)
    assert scores["accuracy"]["primary"]["clean"] == pytest.approx(stored["metrics"]["acc"])


def test_a_finished_run_predicts_as_it_scored(stored):
    opened = open_run("finished", data_path="images.npz")
    blueprint, _ = reopening.with_data(Path("finished"), "images.npz")
    for task, images in enumerate(blueprint.scenario.test):
        batch = images.take(np.arange(len(images)))
        given = {} if opened.method.class_il else {"task": task}
        right = opened.predict(batch.images, **given) == np.array(opened.class_names)[batch.labels]
        assert 100 * right.mean() == pytest.approx(stored["accuracy_matrix"][-1][task], abs=1e-3)


def test_a_stopped_run_continues_to_the_same_end(stored, caplog):
    config = stored["config"] | {"data": stored["config"]["data"] | {"path": "images.npz"}}
    caplog.set_level("INFO", "ocl_jax")
    continued = run(config, "stopped", progress=False)
    assert "Continuing from step 9" in caplog.text
    assert continued["accuracy_matrix"] == stored["accuracy_matrix"]
    ends = [
        checkpoints._read(checkpoints_in(Path(name).absolute())[-1])[0]["params:head"]
        for name in ("stopped", "finished")
    ]
    np.testing.assert_allclose(*ends, atol=0.02)


def require_stored_predictions(learner):
    expected = json.loads(Path("predictions.json").read_text())
    expected.pop("checksum", None)
    columns = ["label", "score", "unknown", "novelty"][: len(expected["0.png"])]
    answers = {Path(p.path).name: [getattr(p, c) for c in columns] for p in learner.predict("pile")}
    assert answers == {name: pytest.approx(row, abs=1e-4) for name, row in expected.items()}


def test_a_model_that_a_release_fine_tuned_predicts_as_it_did_and_goes_on(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("finetuned_v2"), tmp_path / "copy"))
    require_stored_predictions(learner := Learner("model"))
    tuned, report = latest("model").backbone, learner.update(write_classes("more", {"ant": 3}))
    assert latest("model").backbone == tuned
    # The backbone has seen the other images, so only the held-out ones can set the flag.
    assert report.calibration_images == sum(one.held_out for one in report.classes) == 4


def test_a_stored_model_predicts_as_it_did_and_goes_on(stored):
    require_stored_predictions(learner := Learner("model"))
    model = latest("model")
    (block,) = model.embedder.files(image.path for image in learner.images())
    remembered = model.examples.features[model.examples.labeled]
    np.testing.assert_allclose([image.features for image in block], remembered, atol=1e-4)
    count = len(json.loads(Path("model/model.json").read_text())["updates"])
    assert learner.update(write_classes("more", {"ant": 3}, count=5)).number == count + 1
    assert [learner.rollback() for _ in range(count)] == [*range(count, 0, -1)]
    assert learner.classes == ("cat", "dog")


@pytest.mark.parametrize(
    ("pattern", "module"),
    [
        ("*/finished/results.json", results),
        ("*/finished/run.json", workdir),
        ("*/finished/checkpoints/*/files.json", checkpoints),
        ("*/model/model.json", index),
    ],
)
def test_every_version_of_a_format_has_a_stored_example(pattern, module):
    files = Path(__file__).parent.glob(pattern)
    versions = {json.loads(file.read_text())["format_version"] for file in files}
    assert versions == set(range(1, module.FORMAT_VERSION + 1)), "run tests/released/store.py"


@pytest.mark.parametrize("stored", [Path(__file__).with_name("v2")], indirect=True)
def test_a_stored_model_keeps_its_sources_and_its_calibration(stored):
    learner = Learner("model")
    assert {image.source for image in learner.images("owl")} == {f"owl/{n}.png" for n in range(5)}
    report = learner.update(write_classes("more", {"ant": 3}, count=5))
    assert (report.on_test_images, report.calibration_images) == (True, 24)


@pytest.mark.parametrize("stored", [Path(__file__).with_name("v3")], indirect=True)
def test_a_stored_model_keeps_its_corrections(stored):
    learner = Learner("model")
    learner.update(write_classes("again", {"dog": 1, "owl": 2}, count=5))
    assert learner.counts() == {"cat": 5, "dog": 4, "hawk": 6}
