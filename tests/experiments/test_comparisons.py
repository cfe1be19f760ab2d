"""A table says how its rows differ, and a heading how the classes were split."""

import csv
import json
from pathlib import Path

import pytest

from ocl_jax import cli
from ocl_jax.reporting import stored_results
from ocl_jax.reporting.summary import title
from tests.experiments.test_report import write
from tests.support import ROOT

TIMES = "\N{MULTIPLICATION SIGN}"


def edit(path, change):
    results = json.loads(path.read_text())
    change(results)
    path.write_text(json.dumps(results))
    return stored_results.read(path)


def report(capsys, *flags):
    assert cli.main(["report", "runs", *flags]) == 0
    return capsys.readouterr().out


@pytest.mark.parametrize("kind", ["terminal", "markdown", "latex", "csv"])
def test_two_methods_rates_are_shown_in_every_format(kind, capsys):
    write("a", 60, learning_rate=0.15)
    edit(write("b", 61), lambda r: r["config"]["method"].update(name="mine"))
    assert "rate=0.05 (not 0.15)" in report(capsys, f"--format={kind}")


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda r: None, None),
        (lambda r: r["config"]["model"].update(width=64), "model.width=64 (not 20)"),
        (lambda r: r["config"]["optimizer"].update(name="adam"), "optimizer.name=adam (not sgd)"),
        (lambda r: r["config"]["method"].update(replay_size=99), "replay_size=99 (not 10)"),
        (lambda r: r["config"]["data"].update(class_order="random"), "data.class_order=random"),
        (lambda r: r["config"].update(seed=7), "seeds=7 (not 0)"),
        (lambda r: r["data"]["fingerprints"].update(data="0123456789"), "images=01234567 (not "),
        (lambda r: r["device"].update(cpu_cores=64), "machine=64 CPU cores"),
        (lambda r: r.update(beyond_protocol=["an oracle"]), "uses an oracle"),
    ],
)
def test_each_kind_of_difference_is_shown_and_nothing_else(change, said, capsys):
    edit(write("a", 60), lambda r: r.update(beyond_protocol=[]))
    other = write("b", 61)
    edit(other, lambda r: r["config"]["method"].update(name="gem"))
    edit(other, change)
    listed = [line for line in report(capsys).splitlines() if line.startswith("- ")]
    assert [line.startswith(f"- gem: {said}") for line in listed] == ([True] if said else [])
    assert ";" not in "".join(listed)


def test_a_sweeps_table_shows_the_rates_that_words_set(capsys):
    for name in ("er", "der"):
        write(name, 50, source=f"openacl/table2/cifar-100-20-labels-{name}")
    configs = [f"--config=configs/online.py:{name},cifar100,class_il" for name in ("er", "der")]
    text = report(capsys, *configs, "--config.data.label_fraction=0.2")
    assert "der (" not in text and "- der: learning_rate=0.015 (not 0.15)" in text


def test_unlike_splits_get_tables_of_their_own(capsys):
    write("a", 60)
    split = {"num_tasks": 10, "classes_per_task": 8}
    results = edit(write("b", 61), lambda r: r["config"]["data"].update(split))
    assert f"10 tasks {TIMES} 8 classes" in title(results)
    grid = ["--config=configs/online.py:er,cifar100", "--config.data.num_tasks=16,10"]
    for text in (report(capsys), report(capsys, *grid)):
        assert f"labels, 16 tasks {TIMES} 5 classes\n" in text
        assert f"labels, 10 tasks {TIMES} 8 classes\n" in text
    assert r"10 tasks $\times$ 8 classes" in report(capsys, "--format=latex")


def test_the_split_of_own_data_comes_from_its_results(capsys):
    edit(write("a", 60), lambda r: r["config"]["data"].update(name="custom"))
    assert f"16 tasks {TIMES} 5 classes" in report(capsys, "--config=configs/online.py:er,custom")


@pytest.mark.parametrize(
    "study", ["--config=configs/online.py:er,cifar100", "--recipe=openacl-table4 --only=CIFAR-100"]
)
def test_a_dry_run_gives_the_split(study, capsys):
    assert cli.main(["sweep", *study.split(), "--config.data.num_tasks=10", "--dry_run"]) == 0
    assert f"10 tasks {TIMES} 8 classes" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("typed", "full"),
    [
        ("configs/online.py:gss,class_il", "configs/online.py:gss,class_il,cifar100"),
        ("configs/online.py:digits,der++,simclr", "configs/online.py:der++,simclr,cifar100"),
        ("configs/openacl.py", "configs/openacl.py:cifar100"),
        ("configs/rcil_qud.py:rft", "configs/rcil_qud.py:rft,cifar10"),
        ("digits_only.py", None),
    ],
)
def test_the_command_after_the_digits_keeps_every_word(typed, full, capsys, monkeypatch):
    Path("digits_only.py").write_text(
        "from ocl_jax.presets import online_config\n"
        "def get_config(): return online_config('er', '')"
    )
    finished = stored_results.read(
        ROOT / "results" / "other/digits/task-il-50-labels-openacl/seed0.json"
    )
    monkeypatch.setattr("ocl_jax.cli.train.run", lambda *_: finished)
    assert cli.main(["train", f"--config={typed}"]) == 0
    assert capsys.readouterr().out.partition("ocl_jax.main --config=")[2].strip() == (full or "")


def test_time_leaves_compilation_out_so_that_a_warm_cache_reorders_nothing(capsys):
    for name, compiling, rest in (("er", 300, 60), ("gem", 6, 120)):
        seconds = dict.fromkeys(("total", "cpu", "training"), compiling + rest)
        seconds |= {f"compilation{part}": compiling for part in ("", "_cpu", "_in_training")}
        path = write(name, 50)
        edit(path, lambda r, name=name: r["config"]["method"].update(name=name))
        edit(path, lambda r, seconds=seconds: r.update(seconds=seconds, steps=1000))
    text = report(capsys)
    assert "1.0 core-min  5.0 core-min" in text and "2.0 core-min  0.1 core-min" in text
    assert "includes compilation" not in text
    rows = csv.DictReader(report(capsys, "--format=csv", "--metrics=step_ms").splitlines())
    figures = [[float(row[k]) for k in ("mean", "minutes", "compile_minutes")] for row in rows]
    assert figures == [[60, 1, 5], [120, 2, 0.1]]
    write("older", 50, seed=1)
    assert "Time includes compilation for er." in report(capsys)
