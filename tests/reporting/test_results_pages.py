"""The results pages say what the stored results give."""

import dataclasses
import json
import shutil

import figures
import pytest
import update

from tests.support import ROOT

CONTROL = ROOT / "results/openacl/control/cifar-100-task-il-er-none/seed0.json"


def test_the_pages_are_current_and_each_result_is_in_its_place():
    groups = update.read(update.FOLDER)
    pages = update.Pages(groups)
    for path, text in pages.texts.items():
        assert text == path.read_text(encoding="utf-8"), "run python results/update.py"
    assert update.places(pages, groups) == {p: p for p in update.FOLDER.glob("**/*.json")}


def test_a_copied_result_is_filed_and_reaches_every_page(monkeypatch, tmp_path):
    """The control's discriminant is its better readout here, 10 points below OpenACL+."""
    folder, plus = tmp_path / "results", "openacl/plus_task_il/openacl-plus"
    for part in ("templates", plus):
        shutil.copytree(update.FOLDER / part, folder / part)
    (tmp_path / "docs").mkdir()
    shutil.copy(ROOT / "README.md", tmp_path)
    results = json.loads(CONTROL.read_text())
    results.pop("checksum", None)
    results["config"]["method"]["augmentation"] = "crop_flip"
    ours = json.loads((folder / plus / "seed0.json").read_text())["metrics"]["acc"]
    results["metrics"] |= {"acc": 50, "discriminant_acc": ours - 10}
    (folder / "results.json").write_text(json.dumps(results))
    results["config"]["method"]["replay_size"] = 77
    (tmp_path / "unlisted.json").write_text(json.dumps(results))
    monkeypatch.setattr(update, "FOLDER", folder)
    monkeypatch.setattr(update, "ROOT", tmp_path)
    update.main([tmp_path / "unlisted.json"])
    assert (folder / "openacl/control/cifar-100-task-il-er-crop-flip/seed0.json").exists()
    assert len(list(folder.glob("other/further/*/seed0.json"))) == 1
    assert not (folder / "results.json").exists()
    assert f"| {ours - 10:.1f} (1 seed) |" in (tmp_path / "README.md").read_text()
    assert "| +10.0 (1 seed) |" in (tmp_path / "docs/results.md").read_text()
    assert "**holds** |" not in (tmp_path / "docs/results.md").read_text()
    assert "## Further runs" in (tmp_path / "docs/results_other.md").read_text()


@pytest.mark.parametrize(
    ("gaps", "paper", "verdict"),
    [
        ([], 5, "untested"),
        ([1.9, 1.9], 1, "open"),
        ([-1.9], 5, "open"),
        ([2.5], 10, "holds"),
        ([-2.5], 5, "fails"),
        ([0.5, 1.0, 1.5], 1.5, "holds"),
        ([0.5, 1.0, 1.5], 5, "fails"),
    ],
)
def test_a_small_difference_needs_three_seeds(gaps, paper, verdict):
    (run,) = update.read(CONTROL)[0].runs.values()

    def score(values):
        runs = {i: dataclasses.replace(run, figures={"acc": v}) for i, v in enumerate(values)}
        return figures.Score(figures.tables.Line(figures.Name(""), runs, {}))

    row = figures.leads("", score([50 + gap for gap in gaps]), score([50] * 3), paper)
    assert f"**{verdict}**" in row
