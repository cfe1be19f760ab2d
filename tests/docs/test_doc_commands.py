"""The docs' commands work. Those that need no download run, on a shortened stream.

The commands of devices.md, launch.md, own_images.md, results.md and sweeps.md are run beside the
other tests of their subjects.
"""

import importlib.metadata
import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from benchmarks.accelerators import agenda, compile_check, first_half_hour, pack
from ocl_jax import cli
from ocl_jax.data import load_dataset
from tests.learner.pictures import write_classes, write_pile
from tests.support import ROOT, documented_commands

SHORT = [
    "--config.model.width=4",
    "--config.model.blocks=1",
    "--config.data.first_tasks=2",
    "--config.method.epochs=1",
]
TUTORIAL = documented_commands("docs/own_images.md")


@pytest.mark.slow
def test_the_commands_run_in_the_order_of_reading(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(cli.process, "prepare", lambda: None)
    monkeypatch.setattr("ocl_jax.configuration.registry._entries", {})
    monkeypatch.chdir(tmp_path)
    Path("examples").symlink_to(ROOT / "examples")
    docs = (
        "baselines",
        "cil_qud",
        "extending",
        "openacl_free",
        "openacl_plus",
        "robustness",
        "scenarios",
    )
    pages = ["README.md", *(f"docs/{name}.md" for name in docs)]
    commands = [c for page in pages for c in documented_commands(page) if c not in TUTORIAL]
    assert {verb for verb, *_ in commands} == {"train", "evaluate", "sweep", "report"}
    for verb, *words in commands:
        more = {"train": SHORT, "sweep": ["--dry_run"]}.get(verb, [])
        if verb == "report":  # No run of the recipe was made, so it is shown the others.
            assert cli.main([verb, *words]) == 1
            words = [word for word in words if not word.startswith(("--recipe", "--only"))]
        if verb == "train" and re.search("my_(offline|readout|scenario)|er,class_il", words[0]):
            more = ["--dry_run"]  # Tests of their own train these.
        if verb == "train" and re.search("cifar|small|fast|custom", words[0]):
            more = ["--help"]  # It reads the config and the fields, and downloads nothing.
        assert cli.main([verb, *words, *more]) == 0, words
    assert capsys.readouterr().out.count("Final accuracy") == 5
    assert Path("table.tex").exists() and list(Path("figures").glob("*.pdf"))


def blocks(page, language):
    text = (ROOT / "docs" / page).read_text()
    return "".join(re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL))


def names_in(page):
    return set(re.findall(r"`(\w+)`", (ROOT / "docs" / page).read_text()))


@pytest.mark.slow
@pytest.mark.usefixtures("own_code")
def test_a_run_is_opened_and_its_page_names_all_that_it_stores():
    (command,) = documented_commands("docs/runs.md")
    assert cli.main([*command, *SHORT]) == 0
    exec(blocks("runs.md", "python"), page := {})
    assert len(page["names"]) == len(page["features"]) == 355
    results = page["finished"].results
    assert {*results, *results["metrics"], *results["new_task_accuracy"]} <= names_in("runs.md")
    text = (ROOT / "docs/runs.md").read_text()
    assert all(f"`{entry.name}" in text for entry in Path("runs/er").glob("[!.]*"))
    assert cli.main(["evaluate", "runs/er", "--attacks=none"]) == 0
    (scores,) = Path("runs/er/evaluations").glob("*.json")
    assert json.loads(scores.read_text()).keys() - {"checksum"} <= names_in("robustness.md")


@pytest.mark.slow
@pytest.mark.usefixtures("own_code")
def test_the_commands_for_your_own_files_pass_a_dry_run(capsys):
    for seed, folder in enumerate(("labeled", "pacs/photo", "pacs/sketch")):
        write_classes(folder, {"cat": 0, "dog": 1, "hen": 2, "owl": 3}, count=20, seed=seed)
    write_pile("unlabeled", [0, 1, 2, 3], count=60, seed=3)
    published, own = documented_commands("docs/configs.md")
    assert cli.main([*published, "--help"]) == 0
    assert "--config.data.label_fraction=0.2" in capsys.readouterr().out
    (domains,) = (c for c in documented_commands("docs/scenarios.md") if "custom" in c[1])
    (free,) = (c for c in documented_commands("docs/openacl_free.md") if "custom" in c[1])
    assert [cli.main([*command, "--dry_run"]) for command in (own, domains, free)] == [0] * 3
    assert "sketch" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.usefixtures("own_code")
def test_the_benchmarks_commands_are_accepted_and_its_features_are_learned(capsys):
    *protocols, own = documented_commands("docs/benchmarks.md")
    assert [cli.main([*command, "--help"]) for command in protocols] == [0] * 3
    y = np.arange(80) % 4
    x = np.eye(4)[y] + np.random.default_rng(0).normal(0, 0.01, (80, 4))
    arrays = {"x": x[:60], "y": y[:60], "test_x": x[60:], "test_y": y[60:]}
    exec(blocks("benchmarks.md", "python"), {"np": np, **arrays})
    assert cli.main([*own, "--config.method.random_features=50"]) == 0
    assert re.search("Final accuracy.* 100", capsys.readouterr().out)


def test_the_data_example_loads_labeled_and_unlabeled_folders(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    write_classes(tmp_path / "birds", {"heron": 0, "stork": 1}, count=2)
    write_pile(tmp_path / "photos", [2], count=3)
    exec(blocks("data.md", "python"), page := {})
    assert page["birds"].class_names == ("heron", "stork")
    assert page["birds"].train.images.shape == (4, 64, 64, 3)
    assert page["pool"].train.labels.tolist() == [-1] * 3


@pytest.mark.slow
def test_the_hubs_client_accepts_the_download_commands(tmp_path):
    def is_accepted(command):
        """Offline it then fails, but not with the status of a wrong usage."""
        quiet = dict.fromkeys(["HF_HUB_OFFLINE", "HF_HUB_DISABLE_UPDATE_CHECK"], "1")
        words = [Path(sys.executable).with_name("hf"), *command.split()[1:]]
        environment = os.environ | quiet | {"HF_HOME": str(tmp_path)}
        return subprocess.run(words, cwd=tmp_path, env=environment).returncode != 2

    pages = "".join((ROOT / f"docs/{name}.md").read_text() for name in ("benchmarks", "data"))
    commands = re.findall("`(hf download.*?)`", pages)
    assert len(commands) == 2 and all(map(is_accepted, commands))
    assert not is_accepted("hf download NAME --local-folder DIR")


def test_the_options_that_the_sweep_page_names_exist(monkeypatch, capsys):
    monkeypatch.setattr(cli.process, "prepare", lambda: None)
    assert cli.main(["sweep", "--help"]) == cli.main(["report", "--help"]) == 0
    named = re.findall(r"`(--\w+)", (ROOT / "docs/sweeps.md").read_text())
    assert named and set(named) <= set(re.findall(r"--\w+", capsys.readouterr().out))


def test_the_accelerator_commands_are_accepted(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    Path("DIR").mkdir()
    monkeypatch.setattr(pack, "load_dataset", lambda *_: load_dataset("digits"))
    monkeypatch.setattr(pack, "TRAINING_IMAGES_A_CLASS", 2)
    script = blocks("accelerators.md", "sh")
    calls = {
        "compile_check": compile_check._arguments,
        "first_half_hour": first_half_hour._arguments,
        "pack": pack.main,
    }
    commands = re.findall(r"(?:\.ci/|python -m benchmarks\.accelerators\.)(.*)", script)
    assert len(commands) == 4
    for command in commands:
        monkeypatch.setattr(sys, "argv", shlex.split(command))
        calls[sys.argv[0]]()
    assert len(load_dataset("custom", f"carried/{agenda.PART}").train.labels) == 20
    assert set(agenda.STAGES) <= names_in("accelerators.md")

    extras = importlib.metadata.metadata("ocl-jax").get_all("Provides-Extra")
    assert set(re.search(r'"\.\[(.*)\]"', script)[1].split(",")) <= set(extras)
    for package in re.search("--target carried/packages (.*)", script)[1].split():
        assert importlib.metadata.version(package)
