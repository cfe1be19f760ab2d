"""The recipes cover the papers, and each can run on the digits."""

from pathlib import Path

import pytest

from ocl_jax import cli
from ocl_jax.experiments import recipes, study
from ocl_jax.experiments.jobs import Planner


def test_every_table_and_figure_of_results_has_a_recipe():
    sources = " ".join(s.title.partition(". ")[0] + ";" for s in recipes.recipes().values())
    for number in (*range(3, 18), 20, 21):
        assert f"OpenACL, Table {number};" in sources
    for name in ("Tables 1 and 18", "Tables 2 and 19", "Figure 2", "Figure 3"):
        assert f"OpenACL, {name};" in sources
    tables = [f"Table {n}" for n in (1, 3, 4, "S5", "S6", "S7", "S9")]
    for name in (*tables, "Tables 2 and S8", "Figure 1", "Figure 5", "Figure 6"):
        assert f"CIL-QUD, {name}" in sources


@pytest.mark.slow
def test_every_recipe_suits_the_digits():
    cells = {c.setup: c for s in recipes.recipes().values() for c in recipes.on_digits(s).cells}
    planner = Planner(Path("runs"), {}, may_download=False)
    jobs = planner.jobs(study.Study(tuple(cells.values())), [0])
    assert len(jobs) > 200
    assert [(job.label, job.obstacle) for job in jobs if job.obstacle] == []
    assert planner.missing == {}


@pytest.mark.parametrize(
    ("recipe", "name", "metric", "figure"),
    [
        ("openacl-table1", "CIFAR-100, 20% labels: ER + SimCLR", "acc", (54.8, 1.74)),
        ("openacl-table2", "Tiny-ImageNet, 50% labels: GSS", "acc", (5.0, 0.13)),
        ("openacl-table14", "Tiny-ImageNet, 50% labels: SVHN only", "fwt", (5.6, 1.28)),
        ("QUD-TABLE2", "CIFAR-100: RFT + CEM, head attack", "robust_acc", (11.98, None)),
    ],
)
def test_figures_are_in_their_cells(recipe, name, metric, figure):
    (cell,) = (c for c in recipes.find(recipe).cells if str(c) == name)
    assert cell.paper[metric] == figure


@pytest.mark.parametrize(
    ("spec", "fields", "figure"),
    [
        ("online.py:der,cifar100", {}, 44.0),
        ("online.py:der,cifar100", {"method.learning_rate": "1", "optimizer.name": "adam"}, 44.0),
        ("openacl.py:cifar100,no_kmeans", {}, 66.2),
        ("online.py:der++,cifar100", {}, None),
        ("online.py:der,cifar100", {"method.memory_size": "5000"}, None),
        ("online.py:der,cifar100", {"data.first_tasks": "3"}, None),
        ("online.py:der,cifar100", {"model.width": "64"}, None),
        ("online.py:der", {}, None),
        ("cil_qud.py:fast", {}, None),
    ],
)
def test_only_the_papers_protocol_gets_its_figure(spec, fields, figure):
    setup = study.Setup(f"configs/{spec}", tuple(fields.items()))
    found = recipes.paper_figures(setup.fields).get("acc")
    assert (found and found.mean) == figure


def test_a_changed_recipe_keeps_its_figures_only_with_its_protocol():
    table = recipes.find("openacl-table4").only(["CIFAR-100", "supervised only"])
    cells = study.varied(table, {"method.epochs": ["1,2"], "method.scale": ["5"]}).cells
    assert [bool(cell.paper) for cell in cells] == [True, False]


def test_a_dry_run_lists_runs_and_missing_data_and_writes_nothing(capsys, monkeypatch):
    monkeypatch.setattr("ocl_jax.data.download.fetch", lambda *_: pytest.fail("downloaded"))
    for recipe in ("openacl-table4", "openacl-table12"):
        assert cli.main(["sweep", f"--recipe={recipe}", "--dry_run", "--only=OpenACL"]) == 0
    output = capsys.readouterr().out
    assert output.count("ocl-jax train --config=configs/openacl.py:") == 12
    assert "Missing data: tiny_imagenet; it will be downloaded" in output
    assert "Missing data: stanford_cars; give your copy with --data=stanford_cars=PATH." in output
    assert not list(Path().iterdir())


def test_a_dry_run_does_not_ask_for_a_backbone(capsys, monkeypatch):
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *_, **__: pytest.fail("asked"))
    backbone = "--config.model.pretrained=nobody/nothing"
    assert cli.main(["sweep", "--config=configs/online.py", backbone, "--dry_run"]) == 0
    assert "Missing data: nobody/nothing; it will be downloaded" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "give a --recipe"),
        ("--recipe=openacl-tabel1", "did you mean openacl-table1?"),
        ("--recipe=qud-table1 --config=configs/online.py", "exclude each other"),
        ("--recipe=qud-table1 --only=nothing", "--only finds no 'nothing'"),
        ("--recipe=qud-table1 --only=DMC|IL3M", "--only finds no 'IL3M'"),
        ("--config=configs/online.py --config.method.epochs=0,1", "3 of the runs would be refused"),
        (
            "--config=configs/online.py --config.method.epoch=2",
            "did you mean --config.method.epochs",
        ),
        ("--config=configs/online.py --config.method.epochs=1,x", "epochs"),
        ("--config=configs/online.py --config.seed=1", "--seeds"),
        ("--config=configs/online.py --seeds=-1", "whole numbers"),
        ("--config=configs/online.py --data=nowhere", "holds nothing named"),
        ("--config=configs/online.py --tune.data.label_fraction=0.2,0.5", "cannot tune"),
        ("--config=configs/online.py --tune.method.epochs=1,2 --tune_seeds=1", "fresh ones"),
        ("--config=configs/online.py --tune.method.epochs=1,2 --tune_tasks=-1", "--tune_tasks"),
        (
            "--config=configs/online.py"
            + "".join(
                f" --config.method.{name}=" + ",".join(map(str, range(1, 30)))
                for name in ("epochs", "batch_size", "replay_size")
            ),
            "more than 20,000",
        ),
    ],
)
def test_bad_sweeps_are_refused(flags, message, capsys):
    assert cli.main(["sweep", "--dry_run", *flags.split()]) == 1
    assert message in capsys.readouterr().err


HUNDRED = ",".join(map(str, range(1, 101)))


@pytest.mark.parametrize(
    ("flags", "runs"),
    [
        (
            "--config=configs/online.py --config.method.epochs={0} --config.method.batch_size={0}",
            30,
        ),
        ("--config=configs/online.py --config.method.epochs={0} --seeds=0,{0},999,{1}", 30),
        ("--recipe=openacl-table4 --tune.method.epochs={0} --tune_seeds={0} --seeds=0", 60),
    ],
)
def test_too_many_runs_are_refused_before_their_configs_are_made(flags, runs, capsys, monkeypatch):
    monkeypatch.setattr(study.Setup, "changed", lambda *_: pytest.fail("made a config"))
    more = ",".join(map(str, range(101, 299)))
    assert cli.main(["sweep", "--dry_run", *flags.format(HUNDRED, more).split()]) == 1
    assert f"has {runs},00" in capsys.readouterr().err


def test_sections_that_the_digits_make_equal_are_shown_once():
    assert len(recipes.on_digits(recipes.find("openacl-table4")).cells) == 3
