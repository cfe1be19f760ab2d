"""A change to a method or a backbone does not leave its stored results looking current."""

import dataclasses

import figures
import pytest
import update

from ocl_jax.models import fast
from tests import first_steps
from tests.methods.cases import CASES, on_its_worker


@pytest.mark.parametrize("name", [*map(on_its_worker, first_steps.NAMES)])
def test_the_first_steps_are_those_of_the_stored_results(name):
    now, then = first_steps.measured(name), first_steps.recorded().get(name, [])
    assert first_steps.agree(now, then), f"{now} were {then}; run python -m tests.first_steps"


@pytest.mark.xdist_group("online")
def test_a_slightly_other_update_or_pool_is_noticed(monkeypatch):
    recorded = first_steps.recorded()
    hastier = dataclasses.replace(CASES["er"], learning_rate=1.05 * CASES["er"].learning_rate)
    assert not first_steps.agree(first_steps.of_method(hastier), recorded["er"])
    monkeypatch.setattr(fast, "_largest", lambda cells: cells.mean((1, 3)))
    assert not first_steps.agree(first_steps.measured("fast"), recorded["fast"])


def test_a_change_outdates_the_results_of_its_method_or_add_on(monkeypatch, tmp_path):
    groups = update.read(update.FOLDER / "openacl/table1")
    runs = first_steps.outdated_by(["dvc-class_il", "er-simclr"], groups)
    names = {run.path.parent.name for run in runs}
    assert {"cifar-100-20-labels-dvc", "cifar-100-20-labels-er-simclr"} <= names
    assert all(name.endswith(("-dvc", "-simclr")) for name in names)
    monkeypatch.setattr(figures, "OUTDATED", tmp_path / "outdated.txt")
    figures.OUTDATED.write_text(figures.digest(runs[0].path))
    assert (figures.mark(runs), figures.mark(runs[1:])) == ("†", "")
