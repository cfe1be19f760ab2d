"""Reports, over altered copies of stored results."""

import csv
import dataclasses
import io
import json
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from ocl_jax import cli
from ocl_jax.experiments import plots, tables
from ocl_jax.experiments.collect import collect
from ocl_jax.experiments.names import Name
from ocl_jax.training import run
from tests.support import ROOT, TINY_RUN

NAMES = ["a_b&c", "=1+1", r"\input{x}%|<b>$^~#", "[1]*", "é漢\x1b[2J"]


def write(
    name, acc, seed=0, source="openacl/table1/cifar-100-50-labels-er", fingerprint=None, **method
):
    results = json.loads((ROOT / "results" / source / "seed0.json").read_text())
    results.pop("checksum", None)
    results["config"]["seed"], results["metrics"]["acc"] = seed, acc
    results["config"]["method"] |= method
    results["data"]["fingerprints"] |= {"data": fingerprint} if fingerprint else {}
    path = Path("runs", name, "results.json")
    path.parent.mkdir(parents=True)
    path.write_text(json.dumps(results))
    return path


def write_odd_names():
    for number, name in enumerate(NAMES):
        path = write(str(number), 50)
        path.write_text(path.read_text().replace('"er"', json.dumps(name)))


@pytest.fixture
def rows(capsys):
    def report(*flags, status=0):
        assert cli.main(["report", "runs", "--format=csv", *flags]) == status
        return {row["row"]: row for row in csv.DictReader(io.StringIO(capsys.readouterr().out))}

    return report


def test_seeds_are_averaged_and_configs_are_not(rows):
    for name, acc, seed in (("a", 60, 0), ("b", 62, 1), ("c", 67, 2), ("copy", 60, 0)):
        write(name, acc, seed)
    write("rate", 10, learning_rate=0.5)
    write("memory", 20, memory_size=100)
    table = rows()
    figures = [float(table["er"][k]) for k in ("n", "mean", "sd", "paper", "difference")]
    assert figures == pytest.approx([3, 63, 13**0.5, 57.8, 5.2], abs=1e-3)
    assert [table["er (learning_rate=0.5)"][k] for k in ("n", "sd", "paper")] == ["1", "", "57.8"]
    assert table["er (memory_size=100)"]["paper"] == ""


def test_other_images_make_another_row(rows):
    write("a", 60)
    write("b", 30, seed=1, fingerprint="0123456789")
    assert [row["n"] for row in rows().values()] == ["1", "1"]
    assert rows("--config=configs/online.py:er,cifar100")["er (data=01234567)"]["mean"] == "30.0"


def test_differences_pair_the_seeds(capsys):
    for seed, acc in ((0, 60), (1, 70), (2, 99)):
        write(f"a{seed}", acc, seed)
    for seed, acc in ((0, 61), (1, 73), (5, 0)):
        write(f"b{seed}", acc, seed, learning_rate=0.5)
    assert cli.main(["report", "runs", "--against=er"]) == 0
    assert "+2.0 (+1.0, +3.0)" in capsys.readouterr().out
    assert cli.main(["report", "runs", "--against=er", "--seeds=1,2"]) == 0
    assert "+3.0 (one seed)" in capsys.readouterr().out


def test_a_row_is_found_by_its_short_name_and_a_further_readout_gets_a_column():
    write("a", 60, source="openacl/control/cifar-100-task-il-er-none")
    write("b", 70, source="openacl/table1/cifar-100-50-labels-openacl")
    assert cli.main(["report", "runs", "--against=er", "--out=t.md", "--out=t.tex"]) == 0
    for text in (Path("t.md").read_text(), Path("t.tex").read_text()):
        assert "+10.0" in text and "Discriminant" in text


def test_versions_of_a_users_code_are_named(rows):
    for code, rate in (("aaaa", 0.1), ("bbbb", 0.2)):
        path = write(code, 60, learning_rate=rate)
        marked = f'"fingerprints": {{"code": "{code}", '
        path.write_text(path.read_text().replace('"fingerprints": {', marked))
    assert list(rows()) == [
        "er (learning_rate=0.1, code=aaaa)",
        "er (learning_rate=0.2, code=bbbb)",
    ]


@pytest.mark.parametrize(
    "flags",
    [
        "--recipe=openacl-table4 --digits",
        "--seeds=7",
        "--config=configs/online.py:gem --tune.method.epochs=1,2",
    ],
)
def test_a_report_without_any_result_fails_and_replaces_no_file(flags, capsys):
    write("a", 60)
    Path("table.md").write_text("earlier")
    assert cli.main(["report", "runs", "--out=table.md", *flags.split()]) == 1
    assert "no row has a result" in capsys.readouterr().err
    assert Path("table.md").read_text() == "earlier"


def test_a_recipe_marks_its_missing_cells_and_a_reduced_preset_is_marked(rows):
    write("a", 60, source="openacl/table1/cifar-100-50-labels-openacl")
    write("b", 50, source="cil_qud/stored100/cil-qud")
    table = rows("--recipe=openacl-table5", "--only=CIFAR-100", "--metrics=acc")
    assert [row["n"] for row in table.values()] == ["0", "0", "0", "1"]
    assert (table["No k-means"]["notes"], table["No k-means"]["paper"]) == ("missing", "66.2")
    assert "Not the paper's network" in rows()["cil_qud"]["notes"]
    assert rows()["cil_qud"]["paper"] == ""


def test_tasks_stands_for_a_column_for_each_task(capsys):
    results = json.loads(write("a", 50, source="cil_qud/robust/rcil-qud-rkd-rtc").read_text())
    assert cli.main(["report", "runs", "--metrics=tasks,robust_tasks,cem_task_2"]) == 0
    header, *_, row = (x for x in capsys.readouterr().out.splitlines() if "T1" in x or "min" in x)
    assert re.search(r"T1\W+T2.*T5\W+Robust ACC, T1.*Robust ACC, T5\W+CEM, T2", header)
    last = {name: matrix[-1] for name, matrix in results["matrices"].items()}
    shown = [*last["primary"], *last["robust_primary"], last["cem"][1]]
    assert re.findall(r"\d+\.\d", row)[:11] == [f"{value:.1f}" for value in shown]
    line = tables.Line(Name(""), collect([Path("runs")])[0][0].runs, {}, "cem")
    assert line.values("task_3") == {0: last["cem"][2]}
    assert line.values("robust_task_3") == {0: last["robust_cem"][2]}


def test_a_row_with_a_readout_shows_that_readout():
    results = json.loads(write("a", 50, source="cil_qud/robust/rcil-qud-rkd-rtc").read_text())[
        "metrics"
    ]
    (group,), _ = collect([Path("runs")])
    for readout in ("cem", "cem_transfer"):
        line = tables.Line(Name(""), group.runs, {}, readout)
        assert line.values("acc") == {0: results["cem_acc"]}
        assert line.values("robust_acc") == {0: results[f"robust_{readout}_acc"]}
        assert line.values("bwt") == {}


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:500], "is damaged"),
        (lambda text: "[" * 100_000, "is damaged"),
        (lambda text: text.replace('"format_version": 1', '"format_version": 2'), "upgrade"),
        (lambda text: text.replace('"method":', '"other":'), "it lacks 'method'"),
        (lambda text: text.replace('"metrics"', '"other"'), "it lacks 'metrics'"),
        (lambda text: text.replace('"acc": 1,', '"acc": "high",'), "is damaged"),
        (lambda text: text.replace('"acc": 1,', '"acc": NaN,'), "is damaged"),
        (lambda text: text.replace('"acc": 1,', '"acc": 4100,'), "not a percentage"),
        (lambda text: text.replace('"label_fraction": 0.5', '"label_fraction": {}'), "is damaged"),
    ],
)
def test_a_bad_file_is_named_and_the_others_are_reported(damage, message, capsys, caplog):
    write("good", 61.5)
    bad = write("bad", 1, seed=1)
    bad.write_text(damage(bad.read_text()))
    assert cli.main(["report", "runs"]) == 1
    assert "er      1  61.5" in capsys.readouterr().out
    assert str(bad) in caplog.text
    assert message in caplog.text


def test_names_stay_text(rows, capsys):
    write_odd_names()
    assert {"a_b&c", "'=1+1"} < set(rows())
    texts = {}
    for kind in ("terminal", "markdown", "latex"):
        assert cli.main(["report", "runs", f"--format={kind}"]) == 0
        texts[kind] = capsys.readouterr().out
        assert "\x1b" not in texts[kind]
    assert r"| \\input{x}%\|\<b\>\$^\~# |" in texts["markdown"]
    assert "\na\\_b\\&c & 1 &" in texts["latex"]
    assert r"\input" not in texts["latex"]
    assert texts["latex"].isascii()


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_the_latex_compiles():
    write_odd_names()
    for number in range(60):
        write(f"rate{number}", 50, learning_rate=number)
    assert cli.main(["report", "runs", "--out=out/table.tex", "--against=a_b&c"]) == 0
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "table.tex"]
    done = subprocess.run(command, cwd="out", capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    assert "too large" not in done.stdout


def test_the_plots_show_the_results():
    groups, _ = collect([ROOT / "results" / "openacl/table1/cifar-100-50-labels-openacl"])
    (section,) = tables.of_groups(groups)
    drawn = {name: figure.axes[0] for name, figure in plots.figures(section)}
    assert list(drawn) == ["accuracy", "retention", "one-batch", "matrix openacl"]
    runs = [one.results for one in groups[0].runs.values()]
    last = np.mean([one["accuracy_matrix"][-1] for one in runs], 0)
    assert drawn["accuracy"].lines[0].get_ydata()[-1] == pytest.approx(last.mean())
    assert len(drawn["accuracy"].collections) == 1  # The band.
    assert list(drawn["retention"].lines[0].get_xdata()) == list(range(3, 17))
    assert drawn["retention"].lines[0].get_ydata()[-1] == pytest.approx(last[:3].mean())
    first = np.mean([one["new_task_accuracy"]["after_one_batch"] for one in runs], 0)
    assert drawn["one-batch"].lines[0].get_ydata() == pytest.approx(first)

    groups, _ = collect([ROOT / "results" / "cil_qud/robust/rcil-qud-rkd-rtc"])
    (section,) = tables.of_groups(groups)
    metrics = groups[0].runs[0].results["metrics"]
    point = dict(plots.figures(section))["robustness"].axes[0].lines[0].get_xydata()
    assert point.tolist() == [[metrics["acc"], metrics["robust_acc"]]]


@pytest.mark.slow
def test_figures_are_saved_in_both_formats_and_a_map_needs_the_checkpoint(caplog):
    run(TINY_RUN, "runs/whole", progress=False)
    assert cli.main(["report", "runs", "--plots=out", "--feature_maps"]) == 0
    names = sorted(path.name.removeprefix("the-digits-") for path in Path("out").iterdir())
    kinds = ("accuracy", "map-openacl", "matrix-openacl", "one-batch")
    assert names == [f"{kind}.{suffix}" for kind in kinds for suffix in ("pdf", "png")]
    shutil.rmtree("runs/whole/checkpoints")
    assert cli.main(["report", "runs", "--plots=out", "--feature_maps"]) == 0
    assert "No feature map of openacl" in caplog.text


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("nowhere", "there is no file or folder nowhere"),
        ("runs --metrics=ac", "did you mean acc?"),
        ("runs --against=ers", "did you mean er?"),
        ("runs --out=runs/a/results.json", "--out must end in"),
        ("runs --plots=runs/a/results.json", "cannot use"),
    ],
)
def test_bad_reports_are_refused(flags, message, capsys):
    write("a", 50)
    assert cli.main(["report", *flags.split()]) == 1
    assert message in capsys.readouterr().err


def table(capsys, *flags):
    assert cli.main(["report", "runs", "--format=markdown", *flags]) == 0
    return capsys.readouterr().out


def test_the_best_is_bold_unless_it_is_joint_training(capsys):
    write("a", 60), write("b", 70, learning_rate=0.5)
    path = write("joint", 90, source="openacl/table1/cifar-100-20-labels-joint")
    path.write_text(path.read_text().replace('"label_fraction": 0.2', '"label_fraction": 0.5'))
    text = table(capsys, "--metrics=acc,bwt")
    assert "| joint" in text
    assert re.findall(r"\| \*\*(.*?)\*\*", text) == ["70.0"]  # Of equals, none stands out.
    assert r"\textbf{70.0}" in table(capsys, "--format=latex")


def test_rows_can_be_named_and_columns_chosen(capsys):
    write("a", 60), write("b", 70, learning_rate=0.5)
    names = "--rename=er (learning_rate=0.5)=Fast *ER* (r=0.5)", "--rename=er=ER"
    lines = table(capsys, *names, "--columns=paper", "--against=er").splitlines()
    assert lines[2:6] == [
        "|  | ACC | Paper | Δ vs. ER |",
        "|---|--:|--:|--:|",
        "| ER | 60.0 | 57.8 ± 0.8 |  |",
        r"| Fast \*ER\* (r=0.5) | **70.0** | 57.8 ± 0.8 | +10.0 |",
    ]
    for flag, message in [
        ("--columns=tim", "did you mean time?"),
        ("--rename=ER", "ROW=NAME"),
        ("--rename=gem=GEM", "no single row is called 'gem'"),
    ]:
        assert cli.main(["report", "runs", flag]) == 1
        assert message in capsys.readouterr().err


def test_what_all_rows_share_is_said_once(capsys):
    write("a", 60, averaging=0.5), write("b", 70, averaging=0.5, learning_rate=0.5)
    text = table(capsys, "--against=er (learning_rate=0.5)")
    assert text.count("averaging=0.5") == text.count("All rows have averaging=0.5.") == 1
    assert "| er (learning_rate=0.5) | 1 | **70.0**" in text


def test_a_long_label_keeps_its_method_in_legends_and_file_names(tmp_path):
    write("a", 60)
    (section,) = tables.of_groups(collect([Path("runs")])[0])
    row = Name("OpenACL+").plus({f"field_{n}": 1 for n in range(30)})
    section.lines[0] = dataclasses.replace(section.lines[0], name=row)
    *_, (name, matrix) = figures = list(plots.figures(section))
    assert figures[0][1].axes[0].get_legend_handles_labels()[1][0].startswith(" OpenACL+")
    assert plots.save_all([("", name, matrix)] * 2, tmp_path) == 2
    stems = {path.stem for path in tmp_path.glob("*.png")}
    assert len(stems) == 2
    assert all(stem.startswith("matrix-openacl-plus-1-1") and len(stem) < 50 for stem in stems)


def test_latex_labels_are_short_and_distinct(capsys):
    write("a", 60), write("b", 50, source="openacl/table1/cifar-100-20-labels-er")

    def labels(*flags):
        return re.findall(r"\\label{(.*)}", table(capsys, "--format=latex", *flags))

    assert labels() == ["tab:20-labels", "tab:50-labels"]
    assert labels("--label=my}%run") == ["tab:my-run-20-labels", "tab:my-run-50-labels"]
    assert labels("--recipe=openacl-table1", "--only=CIFAR-100, 50%") == ["tab:openacl-table1"]


def test_a_metric_is_plotted_against_a_field(monkeypatch, capsys):
    for rate, seed, acc in ((0.5, 0, 40), (0.01, 0, 50), (0.01, 1, 54), (0.1, 0, 60)):
        write(f"{rate}-{seed}", acc, seed, learning_rate=rate)
    write("other", 30, learning_rate=0.1, replay_size=99)
    write("fewer", 20, source="openacl/table1/cifar-100-20-labels-er", learning_rate=0.1)
    sections = tables.of_groups(collect([Path("runs")])[0])

    def curves(field):
        bars = plots.sensitivity(sections, field, "acc").axes[0].containers
        return {c.get_label().strip(): c.lines[0].get_xydata().tolist() for c in bars}

    assert curves("method.learning_rate") == {
        "er, 20% labels": [[0.1, 20]],
        "er, 50% labels": [[0.01, 52], [0.1, 60], [0.5, 40]],
        "er, 50% labels (replay_size=99)": [[0.1, 30]],
    }
    # The memory grows with the share of labels, and must not break the curve.
    assert [[0.2, 20], [0.5, 60]] in curves("data.label_fraction").values()
    monkeypatch.setattr(plots, "figures", lambda _: ())
    assert cli.main(["report", "runs", "--plots=out", "--plot_against=method.learning_rate"]) == 0
    assert {path.stem for path in Path("out").iterdir()} == {"acc-by-learning-rate"}
    assert cli.main(["report", "runs", "--plots=out", "--plot_against=rate"]) == 1
    assert "has a number in rate" in capsys.readouterr().err
