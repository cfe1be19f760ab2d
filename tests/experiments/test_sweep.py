"""Sweeps of a user's own tiny method: in this process, in their own, and through submitit."""

import dataclasses
import json
import os
import re
import signal
import subprocess
import sys
import time
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import filelock
import jax
import pytest

from ocl_jax import _backend, cli
from ocl_jax.data import load
from ocl_jax.experiments import local, recipes, slurm, study
from ocl_jax.experiments.jobs import Job, Planner

MINE = """
import flax.linen as nn

from ocl_jax.methods import Single
from ocl_jax.presets import online_config
from ocl_jax.training import register

@register("flat")
class Flat(nn.Module):
    def __call__(self, images, mask, train):
        return images.reshape(len(images), -1)

@register("mine")
class Mine(Single):
    fails: bool = False

    def begin_task(self, key, state, data):
        if self.fails:
            raise ValueError("it fails")
        return state, {}

def get_config(words=""):
    return online_config("mine", words, {"": {"model.name": "flat", "data.first_tasks": 2}})
"""
SWEEP = ["sweep", "--config=mine.py"]


@pytest.fixture(autouse=True)
def _mine(_alone):
    Path("mine.py").write_text(MINE)


@pytest.fixture
def started(monkeypatch):
    """Runs a sweep's jobs in this process, and lists them."""
    jobs = []

    def run(given, _):
        for job in given:
            jobs.append(job)
            yield job, "failed" * cli.main(["train", *job.arguments, f"--workdir={job.folder}"])

    monkeypatch.setattr(local, "run", run)
    monkeypatch.setattr(local, "find_slots", lambda count: [])
    return jobs


def plan(**axes):
    return Planner(Path("runs"), {}, False).jobs(study.grid(["mine.py"], axes), [0])


def test_finished_runs_are_shared_until_the_code_changes(started):
    assert cli.main(["train", "--config=mine.py"]) == 0
    assert cli.main([*SWEEP, "--seeds=0,1"]) == 0
    assert [job.arguments[-1] for job in started] == ["--config.seed=1"]
    assert cli.main([*SWEEP, "--seeds=1", "--config.method.epochs=5"]) == 0  # Its own value.
    assert len(started) == 1
    Path("mine.py").write_text(MINE + "# Changed.\n")
    assert cli.main([*SWEEP, "--seeds=1"]) == 0
    assert len(started) == 2


def test_a_run_that_cannot_start_is_reported_and_stops_no_other(started, capsys):
    assert cli.main([*SWEEP, "--seeds=0", "--config.method.epochs=0,5"]) == 1
    output = capsys.readouterr()
    assert "mine (epochs=0), seed 0: method.epochs must be at least 1" in output.err
    assert "missing" in output.out
    assert [job.is_finished() for job in started] == [True]


def test_test_accuracy_never_chooses(started, monkeypatch, capsys):
    """With the test labels swapped within each task, the best rate is the worst on test."""
    digits, origin = load._load_digits(0)
    test = dataclasses.replace(digits.test, labels=digits.test.labels ^ 1)
    swapped = dataclasses.replace(digits, test=test)
    monkeypatch.setattr(load, "_load_digits", lambda _: (swapped, origin))
    assert cli.main([*SWEEP, "--seeds=0", "--tune.method.learning_rate=0,0.05"]) == 0
    assert "(chosen)" in capsys.readouterr().out
    *trials, final = (json.loads((job.folder / "results.json").read_text()) for job in started)
    assert [(t["config"]["data"]["evaluate_on"], t["config"]["seed"]) for t in trials] == [
        ("validation", 100)
    ] * 2
    assert final["config"]["method"]["learning_rate"] == 0.05
    assert (final["config"]["data"]["validation_fraction"], final["config"]["seed"]) == (0, 0)
    assert final["metrics"]["acc"] < 10

    # Nor does a better test result that lies in the same folder.
    assert cli.main([*SWEEP, "--seeds=100", "--config.method.learning_rate=0"]) == 0
    assert json.loads((started[-1].folder / "results.json").read_text())["metrics"]["acc"] > 20
    capsys.readouterr()
    assert (
        cli.main(["report", "runs", "--config=mine.py", "--tune.method.learning_rate=0,0.05"]) == 0
    )
    assert "mine (learning_rate=0.05)      1" in capsys.readouterr().out


def test_a_failed_trial_loses_and_is_reported(started, capsys):
    assert cli.main([*SWEEP, "--seeds=0", "--tune.method.fails=True,False"]) == 1
    assert "mine (fails=True), seed 100" in capsys.readouterr().err
    assert "--config.method.fails=False" in started[-1].arguments
    assert started[-1].is_finished()


def test_a_trial_that_diverges_is_an_answer_but_a_run_that_does_is_a_failure(started, capsys):
    tuning = ["--config=mine.py", "--seeds=0", "--tune.method.learning_rate=1e38,0.05"]
    for command in (["sweep"], ["sweep"], ["report", "runs"]):
        assert cli.main([*command, *tuning]) == 0
        assert re.search(r"mine +diverged +[\d.]+ \(chosen\)", capsys.readouterr().out)
    assert len(started) == 3  # The second sweep repeats nothing.
    assert cli.main([*SWEEP, "--seeds=0", "--config.method.learning_rate=1e38,0.05"]) == 1
    assert re.search(r"1e38\) +0 +diverged", capsys.readouterr().out)


def test_a_killed_trial_does_not_lose(started, monkeypatch, capsys):
    def run(jobs, slots, run=local.run):
        yield jobs[0], local._failure(jobs[0], -signal.SIGKILL)
        yield from run(jobs[1:], slots)

    monkeypatch.setattr(local, "run", run)
    assert cli.main([*SWEEP, "--seeds=0", "--tune.method.learning_rate=0.05,0"]) == 1
    assert "undecided, since a trial was killed" in capsys.readouterr().err
    assert [job.arguments[-1] for job in started] == ["--config.seed=100"]


@pytest.mark.slow
def test_a_killed_sweep_ends_with_the_table_of_an_unbroken_one(started, capsys):
    options = [*SWEEP, "--seeds=0,1"]
    script = Path(sys.executable).with_name("ocl-jax")
    command = [str(script), *options, "--config.checkpoint_seconds=0"]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL, start_new_session=True) as process:
        while not list(Path().glob("runs/*/checkpoints/1")):
            assert process.poll() is None
            time.sleep(0.02)
        os.killpg(process.pid, signal.SIGKILL)
    assert len(list(Path().glob("runs/*/results.json"))) == 0
    tables = []
    for folder in ("runs", "unbroken"):
        assert cli.main([*options, f"--workdir={folder}"]) == 0
        capsys.readouterr()
        assert cli.main(["report", folder, "--format=csv", "--metrics=acc,aaa,fwt"]) == 0
        tables.append([row.split(",")[:9] for row in capsys.readouterr().out.splitlines()])
    assert tables[0] == tables[1]
    assert len(tables[0]) == 4


@pytest.mark.slow
def test_submitit_runs_an_array_and_reports_its_failure():
    good, bad = plan(**{"method.fails": ["False,True"]})
    outcomes = dict(slurm.run([good, bad], Path("runs/.slurm"), {}, cluster="local"))
    assert outcomes[good] == ""
    assert good.is_finished()
    assert "ValueError: it fails" in outcomes[bad]


def test_a_folder_in_use_is_waited_for(monkeypatch):
    (job,) = plan()
    job.folder.mkdir(parents=True)
    lock = filelock.FileLock(job.folder / ".lock")
    lock.acquire()

    def other_process_finishes(_):
        (job.folder / "results.json").write_text('{"format_version": 1}')
        lock.release()

    monkeypatch.setattr(local.time, "sleep", other_process_finishes)
    assert list(local.run([job], [local.Slot()])) == [(job, "")]
    assert not job.log.exists()


def test_each_slot_has_a_device_or_cores_of_its_own(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    assert [s.environment["CUDA_VISIBLE_DEVICES"] for s in local.slots("gpu", 2)] == ["3", "5"]
    assert [s.environment["TPU_VISIBLE_CHIPS"] for s in local.slots("tpu", 4, 2)] == ["0", "1"]
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 2, 3}, raising=False)
    assert [slot.cores for slot in local.slots("cpu", 1, 2)] == [{0, 2}, {1, 3}]
    assert local.slots("cpu", 1) == [local.Slot()]


def test_more_runs_than_cards_share_them(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    shared = [slot.environment for slot in local.slots("gpu", 2, 4)]
    assert [variables["CUDA_VISIBLE_DEVICES"] for variables in shared] == ["0", "1", "0", "1"]
    assert {variables["XLA_PYTHON_CLIENT_PREALLOCATE"] for variables in shared} == {"false"}
    assert local.slots("gpu", 2, 1) == [local.Slot({"CUDA_VISIBLE_DEVICES": "0"})]


def test_a_tpu_v3_of_eight_devices_has_four_slots(monkeypatch):
    cores = [
        types.SimpleNamespace(platform="tpu", id=i, coords=[i // 2 % 2, i // 4, 0])
        for i in range(8)
    ]
    monkeypatch.setattr(jax, "local_devices", lambda: cores)
    room = local.slots("tpu", _backend.count_chips(), 8)
    assert [slot.environment["TPU_VISIBLE_CHIPS"] for slot in room] == ["0", "1", "2", "3"]


# A run that takes a while to lock its folder, as a real one does.
SLOW_TO_LOCK = """
import pathlib, sys, time
from ocl_jax._files import locked
folder = pathlib.Path(sys.argv[1])
time.sleep(0.2)
with locked(folder, "in use"):
    time.sleep(0.1)
    (folder / "results.json").write_text('{"format_version": 1}')
"""


def test_two_sweeps_started_together_divide_the_runs_and_both_succeed(monkeypatch):
    jobs, begun = [Job(name, (), Path(name)) for name in "abc"], []

    def start(job, _):
        begun.append(job.label)
        return subprocess.Popen([sys.executable, "-c", SLOW_TO_LOCK, job.place])

    monkeypatch.setattr(local, "_start", start)
    with ThreadPoolExecutor() as pool:
        outcomes = list(pool.map(lambda _: dict(local.run(jobs, [local.Slot()])), range(2)))
    assert outcomes == [dict.fromkeys(jobs, "")] * 2
    assert sorted(begun) == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("words", "axes", "expected"),
    [
        (
            ["er"],
            {"readout.name": ["moving_means", "none"], "readout.shrinkage": ["0.1,0.5"]},
            [["moving_means", "0.1"], ["moving_means", "0.5"], ["none"]],
        ),
        (
            ["er"],
            {"model.large_stem": ["true"], "model.name": ["fast", "resnet"]},
            [["fast"], ["true", "resnet"]],
        ),
        (["er", "er,vit_b16"], {"model.width": ["4,8"]}, [["4"], ["8"], []]),
    ],
)
def test_a_field_is_swept_where_the_chosen_parts_have_it(words, axes, expected):
    specs = [f"configs/online.py:{own}" for own in words]
    cells = study.grid(specs, axes).cells
    assert [[value for _, value in cell.setup.overrides] for cell in cells] == expected
    assert sum(study.count(study.Setup(spec), axes) for spec in specs) == len(expected)


@pytest.mark.parametrize(
    "rows",
    [
        ["--recipe=openacl-table4", "--digits"],
        ["--config=configs/openacl.py", "--config=configs/openacl.py:supervised"],
    ],
)
def test_a_flag_that_gives_a_control_the_methods_pool_is_refused(rows, capsys):
    sweep = ["sweep", *rows, "--dry_run"]
    assert cli.main([*sweep, "--config.method.epochs=1,2"]) == 0
    assert cli.main([*sweep, "--config.data.unlabeled=unknown"]) != 0
    assert "data.unlabeled, which sets the rows" in capsys.readouterr().err


def test_a_recipes_heading_follows_a_flag_that_changes_its_protocol():
    recipe = recipes.find("openacl-table4").only(["CIFAR-100"])
    varied = study.varied(recipe, {"data.label_fraction": ["0.2,0.5"], "method.epochs": ["2"]})
    assert {(cell.section, cell.setup.fields["data.label_fraction"]) for cell in varied.cells} == {
        (("CIFAR-100", "20% labels"), 0.2),
        (("CIFAR-100", "50% labels"), 0.5),
    }


def test_no_row_is_named_for_an_empty_memory_that_it_does_not_have(capsys):
    sweep = ["sweep", "--config=configs/online.py:er", "--dry_run"]
    assert cli.main([*sweep, "--config.method.memory_size=0,200"]) != 0
    assert "memory_size must be at least 1" in capsys.readouterr().err
