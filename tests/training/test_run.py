"""Whole runs in this process: their results, and how they stop and continue."""

import contextlib
import errno
import json
import logging
import os
import shutil
import signal
import struct

import jax
import numpy as np
import pytest
import safetensors.numpy
from orbax.checkpoint import v1 as ocp
from PIL import Image
from tensorboardX.proto.event_pb2 import Event

from ocl_jax import _formats, metrics
from ocl_jax.configuration.blueprint import build_blueprint
from ocl_jax.errors import UserError
from ocl_jax.reporting.summary import closing_table
from ocl_jax.training import (
    checkpoints,
    chunks,
    learn_task,
    loop,
    reopening,
    rescoring,
    run,
    workdir,
)
from tests.support import TINY_RUN, checkpoints_in, key, same
from tests.tiny_backbones import write_resnet


def changed(group, **fields):
    return TINY_RUN | {group: TINY_RUN.get(group, {}) | fields}


def outcome(results):
    varying = ("seconds", "peak_bytes", "checksum")  # The checksum covers the other two.
    return {name: value for name, value in results.items() if name not in varying}


def newest(folder, config=TINY_RUN):
    method = build_blueprint(config).method
    template = jax.eval_shape(lambda: method.init(key(), (8, 8, 3)))
    return checkpoints.Checkpoints(folder / "checkpoints").restore(template)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, plots):
    folder = tmp_path_factory.mktemp("unbroken")
    with pytest.MonkeyPatch.context() as patch:
        for name, real in plots.items():
            patch.setattr(f"ocl_jax.reporting.run_plots.{name}", real)
        return folder, run(TINY_RUN | {"checkpoint_seconds": 0}, folder, progress=False)


@pytest.fixture
def unfinished(unbroken, tmp_path):
    """A run that has its last checkpoints, but no results yet."""
    shutil.copytree(unbroken[0], tmp_path, dirs_exist_ok=True)
    (tmp_path / "results.json").unlink()
    return tmp_path


def test_results_hold_the_matrix_and_the_metrics_that_follow_from_it(unbroken):
    folder, results = unbroken
    text = (folder / "results.json").read_text()
    assert json.loads(text) == results
    assert "path" not in text and str(folder) not in text
    assert results["format_version"] == 1
    assert results["task_classes"] == [["0", "1"], ["2", "3"]]
    (first, missing), last = matrix = results["accuracy_matrix"]
    new, figures = results["new_task_accuracy"], results["metrics"]
    assert missing is None
    assert figures["acc"] == pytest.approx(np.mean(last), abs=1e-3)
    assert figures["gem_bwt"] == pytest.approx(last[0] - first, abs=1e-3)
    assert figures["bwt"] == pytest.approx(metrics.backward_transfer(matrix), abs=1e-3)
    for name, stage in [("fwt", "before_training"), ("fwt_before_adaptation", "before_adaptation")]:
        assert figures[name] == pytest.approx(new[stage][1] - new["untrained"][1], abs=1e-3)
    assert figures["one_batch_acc"] == new["after_one_batch"][1]
    assert figures["assignment_precision"] > 0
    assert f"{figures['acc']:.1f}" in closing_table(results)
    assert Image.open(folder / "accuracy.png").width > 1000


def test_tensorboard_gets_every_steps_loss_and_each_tasks_accuracy(unbroken):
    folder, results = unbroken
    (path,) = (folder / "tensorboard").iterdir()
    content, logged = path.read_bytes(), {}
    while content:
        (length,) = struct.unpack("<Q", content[:8])
        event, content = Event.FromString(content[12 : 12 + length]), content[16 + length :]
        for value in event.summary.value:
            logged.setdefault(value.tag, {})[event.step] = value.simple_value
    assert list(logged["train/loss"]) == list(range(1, results["steps"] + 1))
    assert logged["accuracy/mean"][results["steps"]] == pytest.approx(
        results["metrics"]["acc"], abs=1e-3
    )


def test_learn_task_is_what_a_run_does(unbroken):
    blueprint = build_blueprint(TINY_RUN)
    state = jax.jit(blueprint.method.init, static_argnums=1)(key(), (8, 8, 3))
    for data in blueprint.scenario.tasks:
        state = learn_task(blueprint.method, state, data)
    assert same(state, newest(unbroken[0])[0])


def test_a_run_stopped_at_every_possible_point_ends_like_an_unbroken_one(
    unbroken, tmp_path, monkeypatch
):
    signalled = contextlib.nullcontext([signal.SIGTERM])
    monkeypatch.setattr("ocl_jax.training.signals.deferred", lambda: signalled)
    for stops in range(100):  # noqa: B007
        try:
            results = run(TINY_RUN, tmp_path, progress=False)
            break
        except KeyboardInterrupt:
            continue
    assert (
        stops == results["steps"] + 4
    )  # A process's first chunk is one step; tasks begin and end.
    assert outcome(results) == outcome(unbroken[1])
    assert same(newest(tmp_path)[0], newest(unbroken[0])[0])
    assert len(checkpoints_in(tmp_path)) == 2


def flip_bits(checkpoint):
    for path in checkpoint.glob("state/**/d/*"):
        content = bytearray(path.read_bytes())
        content[len(content) // 2] ^= 1
        path.write_bytes(content)


def rewrite(checkpoint, change):
    """Makes a change that Orbax cannot notice."""
    stored = ocp.load_checkpointables(checkpoint)
    content = json.loads(stored["run"]["json"])
    change(stored["state"], content)
    shutil.rmtree(checkpoint)
    stored["run"]["json"] = json.dumps(content)
    ocp.save_checkpointables(checkpoint, stored)


DAMAGES = {
    "flipped bits": flip_bits,
    "truncated": lambda path: os.truncate(path / "state/manifest.ocdbt", 10),
    "missing": lambda path: shutil.rmtree(path / "state"),
    "wrong array": lambda path: rewrite(
        path, lambda state, _: state.update(step=np.asarray(state["step"] + 1))
    ),
    "wrong record": lambda path: rewrite(
        path, lambda _, run: run["record"].update(untrained=[1.0])
    ),
}


@pytest.mark.parametrize("damage", DAMAGES.values(), ids=DAMAGES)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(damage, unbroken, unfinished, caplog):
    damage(checkpoints_in(unfinished)[-1])
    with caplog.at_level(logging.INFO, "ocl_jax"):
        results = run(TINY_RUN, unfinished, progress=False)
    assert "is damaged" in caplog.text
    assert f"Continuing from step {results['steps']}." in caplog.text
    assert outcome(results) == outcome(unbroken[1])
    assert len(list(unfinished.glob("checkpoints/*.damaged"))) == 1


def test_a_checkpoint_of_a_later_release_is_refused_and_left_alone(unfinished):
    path = checkpoints_in(unfinished)[-1]
    rewrite(path, lambda _, run: run.update(format_version=99))
    with pytest.raises(UserError, match=r"format version 99.*upgrade"):
        run(TINY_RUN, unfinished)
    assert path.exists()


def test_a_finished_run_is_not_repeated_and_may_move_or_save_more_often(unbroken, tmp_path):
    shutil.copytree(unbroken[0], tmp_path / "moved")
    assert run(TINY_RUN | {"checkpoint_seconds": 5}, tmp_path / "moved") == unbroken[1]


def test_a_changed_config_is_refused_with_the_field(unfinished):
    with pytest.raises(UserError, match=r"method\.scale was 10\.0, now 5\.0"):
        run(changed("method", scale=5), unfinished)


def test_changed_images_are_refused(unfinished):
    path = unfinished / "run.json"
    _formats.write_json(path, _formats.read_json(path, 1) | {"fingerprints": {"data": "other"}})
    with pytest.raises(UserError, match="images or their labels have changed"):
        run(TINY_RUN, unfinished)


def test_a_folder_from_a_release_with_fewer_fields_still_continues(unbroken, unfinished):
    path = unfinished / "run.json"
    content = json.loads(path.read_text())
    del content["config"]["method"]["kmeans_rounds"], content["checksum"]
    path.write_text(json.dumps(content))
    assert outcome(run(TINY_RUN, unfinished, progress=False)) == outcome(unbroken[1])


def test_default_folders_differ_exactly_when_the_result_can():
    configs = [TINY_RUN, TINY_RUN | {"checkpoint_seconds": 1}, TINY_RUN | {"seed": 1}]
    names = [build_blueprint(config).name for config in configs]
    assert names[0] == names[1] != names[2]
    assert names[0].startswith("openacl-digits-task_il-")


def test_a_folder_in_use_or_of_another_program_is_refused(tmp_path):
    with (
        workdir.claim(tmp_path / "a", build_blueprint(TINY_RUN)),
        pytest.raises(UserError, match="another process"),
    ):
        run(TINY_RUN, tmp_path / "a")
    (tmp_path / "checkpoints").mkdir()
    with pytest.raises(UserError, match=r"no run\.json"):
        run(TINY_RUN, tmp_path)
    with pytest.raises(UserError, match="local or mounted"):
        run(TINY_RUN, "unknown://bucket/run")


def test_a_non_finite_loss_names_its_step_and_keeps_the_last_good_checkpoint(tmp_path, monkeypatch):
    real = chunks.run

    def poison_from_step_seven(step, key, state, *rest):
        if state.step == 6:
            state = state.replace(params=jax.tree.map(lambda x: x * np.nan, state.params))
        return real(step, key, state, *rest)

    monkeypatch.setattr(chunks, "run", poison_from_step_seven)
    monkeypatch.setattr(loop, "_CHUNK_SECONDS", 1e-9)
    with pytest.raises(UserError, match=r"loss is not finite at step 7 \(task 2\)"):
        run(TINY_RUN | {"checkpoint_seconds": 0}, tmp_path, progress=False)
    state, _ = newest(tmp_path)
    assert state.step == 6
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(state.params))


@pytest.mark.parametrize(
    ("losses", "finite", "message"),
    [
        ([1, np.inf, np.nan], False, "loss is not finite at step 19"),
        ([1, 2], False, "weights are not finite at step 20"),
    ],
)
def test_the_first_bad_step_of_a_chunk_is_named(losses, finite, message):
    with pytest.raises(UserError, match=message):
        loop._check_finite(np.array(losses), finite, last_step=20, task=0)


@pytest.mark.parametrize("where", ["orbax.checkpoint.PyTreeCheckpointHandler.save", "os.fsync"])
def test_a_full_disk_gives_one_line_and_loses_nothing(where, unbroken, unfinished, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    shutil.rmtree(checkpoints_in(unfinished)[-1])
    with monkeypatch.context() as patch, pytest.raises(UserError, match="No space left on device"):
        patch.setattr(where, full)
        run(TINY_RUN, unfinished, progress=False)
    assert outcome(run(TINY_RUN, unfinished, progress=False)) == outcome(unbroken[1])


def test_a_checkpoint_is_not_begun_without_room_for_it(unfinished, monkeypatch, caplog):
    shutil.rmtree(checkpoints_in(unfinished)[-1])
    usage = shutil.disk_usage(unfinished)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(UserError, match=r"No space left on device for its 1\.\d MB"):
        run(TINY_RUN, unfinished, progress=False)
    assert len(checkpoints_in(unfinished)) == 1
    assert "a task has only about 4 steps" in caplog.text


@pytest.mark.parametrize("frozen", [True, False])
@pytest.mark.slow
def test_a_run_starts_from_a_pretrained_backbone_and_notices_other_weights(frozen, tmp_path):
    write_resnet(tmp_path / "weights")
    model = {"pretrained": str(tmp_path / "weights"), "frozen": frozen, "input_size": 8}
    config = {"data": TINY_RUN["data"], "model": model, "method": {"name": "single"}}
    blueprint = build_blueprint(config)
    method, data = blueprint.method, blueprint.scenario.tasks[0]
    state, pixels = method.init(key(), (8, 8, 3)), data.labeled.take([0, 1]).pixels
    before, after = (method.embed(s, pixels) for s in (state, learn_task(method, state, data)))
    assert np.array_equal(before, after) == frozen
    with workdir.claim(tmp_path / "run", blueprint):
        tensors = safetensors.numpy.load_file(path := tmp_path / "weights/model.safetensors")
        safetensors.numpy.save_file({name: x * 2 for name, x in tensors.items()}, path)
    with pytest.raises(UserError, match="pretrained weights have changed"):
        run(config, tmp_path / "run")


def test_joint_training_has_one_row_and_no_transfer(tmp_path):
    config = TINY_RUN | {
        "method": {"name": "joint"},
        "setting": "class_il",
        "confidence_threshold": 0.01,
    }
    results = run(config, tmp_path, progress=False)
    assert np.array(results["accuracy_matrix"], float).shape == (1, 2)
    defined = {name for name, value in results["metrics"].items() if value is not None}
    assert defined == {"acc", "pooled_acc", "open_space_risk"}
    assert 0 < results["metrics"]["open_space_risk"] < 100
    assert "Forward" not in closing_table(results)


def test_a_method_that_takes_no_steps_is_not_warned_of_too_few(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("ocl_jax.methods.OpenACL.phases", lambda *_: [])
    assert run(TINY_RUN, tmp_path, progress=False)["steps"] == 0
    assert "only about" not in caplog.text


def test_the_further_readouts_are_scored_clean_and_under_attack(tmp_path):
    method = {"name": "er", "memory_size": 40, "class_means": True, "discriminant": True}
    results = run(TINY_RUN | {"method": method}, tmp_path, progress=False)
    names, attack = ["discriminant", "class_means"], {"epsilon": 0.3, "steps": 2}
    scores = rescoring.rescore(tmp_path, attack, readouts=names, progress=False)["accuracy"]
    for name in names:
        assert scores[name]["clean"] == pytest.approx(results["metrics"][f"{name}_acc"], abs=1e-3)
        assert scores[name]["pgd"] < scores[name]["clean"] - 20


@pytest.fixture
def finished(unbroken, tmp_path):
    return shutil.copytree(unbroken[0], tmp_path / "a [2]*%20 é\n")


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def replace_in(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def without_checksum_or(key, path):
    content = json.loads(path.read_text())
    del content["checksum"], content[key]
    path.write_text(json.dumps(content))


@pytest.mark.parametrize(
    "damage",
    [
        lambda folder: replace_in(folder / "results.json", '"acc":', '"acb":'),
        lambda folder: without_checksum_or("metrics", folder / "results.json"),
        lambda folder: replace_in(folder / "run.json", '"seed": 0', '"seed": 1'),
        lambda folder: os.truncate(folder / "run.json", 10),
        lambda folder: flip_bits(checkpoints_in(folder)[-1]),
    ],
)
def test_evaluate_changes_nothing_and_names_a_remedy_that_works(damage, unbroken, finished):
    damage(finished)
    before = snapshot(finished)
    with pytest.raises(UserError, match=r"damaged.*training command") as caught:
        rescoring.rescore(finished, {"attacks": "none"})
    assert snapshot(finished) == before
    if " away" in str(caught.value):
        (finished / "results.json").unlink()
    assert outcome(run(TINY_RUN, finished, progress=False)) == outcome(unbroken[1])
    assert same(reopening.with_data(finished)[1], newest(unbroken[0])[0])


def test_a_damaged_run_json_does_not_let_another_run_in(unfinished):
    os.truncate(unfinished / "run.json", 10)
    before = snapshot(unfinished)
    with pytest.raises(UserError, match="nothing else shows that the folder is this run's"):
        run(changed("method", scale=5), unfinished)
    assert snapshot(unfinished) == before


def test_evaluate_notices_changed_code(finished, monkeypatch):
    monkeypatch.setattr(
        "ocl_jax.configuration.blueprint.code_and_weights", lambda *_: {"code": "a"}
    )
    with pytest.raises(UserError, match="your own code has changed since"):
        reopening.with_data(finished)
