"""Using a run: its predictions, its figures for each class, its callback, and a dry run."""

import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from ocl_jax import cli
from ocl_jax.data import load_dataset
from ocl_jax.errors import UserError
from ocl_jax.presets import online_config
from ocl_jax.training import open_run, run
from tests.support import ROOT, quick

pytestmark = pytest.mark.usefixtures("own_code")
NAMES = np.array(["zero", "$one$", "two", "三", "four", "five"])


def config(setting="class_il", **fields):
    fields = {"data__path": "digits.npz", "data__task_sizes": (3, 2), "method__epochs": 2} | fields
    return quick(online_config("er", f"custom,{setting}"), **fields)


@pytest.fixture(autouse=True)
def held_out(own_code):
    """Saves the digits 0 to 5 under `NAMES`, and returns their test images and those names."""
    data = load_dataset("digits")
    arrays = {}
    for prefix, part in (("", data.train), ("test_", data.test)):
        rows = part.labels < len(NAMES)
        arrays |= {
            f"{prefix}images": part.images[rows],
            f"{prefix}labels": NAMES[part.labels[rows]],
        }
    np.savez("digits.npz", **arrays)
    return arrays["test_images"], arrays["test_labels"]


def test_a_run_predicts_by_name_without_its_data_just_as_its_results_say(held_out, plots):
    results = run(config(method__class_means=True), "run", progress=False)
    Path("digits.npz").unlink()
    opened, (images, truth) = open_run(shutil.move("run", "moved")), held_out
    names, predicted = results["class_names"], np.array(opened.predict(images))
    assert list(opened.class_names) == names == sorted(NAMES)[:5]
    counts = [[int(np.sum((truth == a) & (predicted == b))) for b in names] for a in names]
    assert results["confusion_matrix"] == counts and np.trace(counts) / np.sum(counts) > 0.8
    shares = [100 * np.mean(predicted[truth == name] == name) for name in names]
    assert results["class_accuracy"] == pytest.approx(shares, abs=1e-3)

    enlarged = [Image.fromarray(x).resize((40, 24), Image.Resampling.BICUBIC) for x in images[:20]]
    assert np.mean(opened.predict(x.convert("L") for x in enlarged) == predicted[:20]) > 0.8
    features = opened.embed(images[:3])
    assert np.allclose(features, opened.method.embed(opened.state, images[:3] / 255), atol=1e-5)
    assert opened.predict([]) == [] and opened.embed(images[:0]).shape == (0, 48)
    sideways = Image.fromarray(np.rot90(images[0]))
    sideways.getexif()[0x0112] = 6
    sideways.save("turned.png", exif=sideways.getexif())
    assert np.allclose(
        opened.embed(["turned.png", Image.open("turned.png")]), features[0], atol=1e-5
    )
    for bad in (images[0], images / 255, "turned.png", ["absent.png"]):
        with pytest.raises(UserError, match=r"images must be|cannot read absent"):
            opened.predict(bad)
    with pytest.raises(UserError, match="no readout 'cem'; it has class_means, primary"):
        opened.predict(images, readout="cem")
    with pytest.raises(UserError, match="is not told an image's task"):
        opened.predict(images, task=0)

    for name, save in plots.items():
        save(results, Path(f"{name}.png"))
        assert np.asarray(Image.open(f"{name}.png").convert("L")).std() > 20
    assert {"accuracy.png", "confusion.png"} < {path.name for path in Path("moved").iterdir()}


def test_a_run_in_task_il_needs_the_task_and_answers_within_it(held_out):
    results, (images, truth) = run(config("task_il"), "run", progress=False), held_out
    opened, own = open_run("run"), np.isin(truth, results["task_classes"][1])
    assert set(opened.predict(images, task=1)) == set(results["task_classes"][1])
    right = 100 * np.mean(opened.predict(images[own], task=1) == truth[own])
    assert right == pytest.approx(results["accuracy_matrix"][1][1], abs=1e-3)
    for task in (None, 2, -1, np.arange(2)):
        with pytest.raises(UserError, match="from task=0 to task=1"):
            opened.predict(images, task=task)
    Path("run/results.json").unlink()
    with pytest.raises(UserError, match="has not finished"):
        open_run("run")
    assert run(config("task_il"), "run")["confusion_matrix"] == results["confusion_matrix"]


def test_the_callback_gets_every_scalar_and_its_failure_loses_nothing():
    def unreachable(step, scalars):
        if step == 5:
            raise ConnectionError("no route")

    with pytest.raises(UserError, match="the callback failed: no route"):
        run(config(checkpoint_seconds=0), "stopped", progress=False, callback=unreachable)
    calls = []
    results = run(config(), "run", progress=False, callback=lambda *call: calls.append(call))
    assert [step for step, x in calls if "train/loss" in x] == [*range(1, results["steps"] + 1)]
    latest = {name: value for _, scalars in calls for name, value in scalars.items()}
    assert {type(value) for value in latest.values()} == {float}
    assert latest["metrics/acc"] == results["metrics"]["acc"]
    assert latest["accuracy/task_1"] == pytest.approx(results["accuracy_matrix"][1][0], abs=1e-3)
    assert run(config(), "stopped")["accuracy_matrix"] == results["accuracy_matrix"]


def test_the_example_logs_to_mlflow(monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", Path("mlruns").absolute().as_uri())
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")  # A database needs the whole package.
    example = runpy.run_path(str(ROOT / "examples/log_to_mlflow.py"))
    results, mlflow = example["logged"](config(method__epochs=1)), example["mlflow"]
    logged = mlflow.last_active_run()
    assert logged.data.metrics["metrics/acc"] == results["metrics"]["acc"]
    losses = mlflow.MlflowClient().get_metric_history(logged.info.run_id, "train/loss")
    assert len(losses) == results["steps"] and logged.data.params["name"] == "er"


def test_a_dry_run_shows_the_tasks_and_the_steps_of_the_real_one_and_writes_nothing(capsys):
    text = f"import ml_collections\nget_config = lambda: ml_collections.ConfigDict({config()!r})"
    Path("mine.py").write_text(text)

    def shown(*more):
        assert cli.main(["train", "--config=mine.py", "--dry_run", *more]) == 0
        return capsys.readouterr().out

    before = shown()
    assert "(new)" in before and not Path("runs").exists()
    results = run(config(), progress=False)
    (folder,) = Path("runs").iterdir()
    assert f"{folder} (finished)" in shown() and f"{results['steps']} steps" in before
    assert f"{results['parameters']:,} parameters" in before
    first = before.splitlines()[1].split()
    assert first[1] == str(results["data"]["labeled_images"][0]) and first[5:] == [
        "3:",
        "$one$,",
        "five,",
        "four",
    ]
    refused = ["train", "--config=mine.py", "--dry-run", "--config.seed=1", f"--workdir={folder}"]
    assert cli.main(refused) == 1 and "seed was 0, now 1" in capsys.readouterr().err
