"""Picks each cell's settings by their accuracy on validation images."""

import dataclasses
import functools
import statistics
from collections.abc import Sequence

from ocl_jax.errors import UserError
from ocl_jax.experiments import names, study
from ocl_jax.experiments.collect import Group, matching
from ocl_jax.experiments.layout import spread
from ocl_jax.experiments.study import Axes, Cell, Overrides, Setup, Study
from ocl_jax.reporting.tables import Grid

_HELD_OUT = 0.25
_TUNABLE = ("method", "model", "adapter", "optimizer", "add_on", "readout")


@dataclasses.dataclass(frozen=True)
class Tuning:
    """A search over every combination of some fields' values, for each cell of a study.

    Attributes:
        base: The study.
        axes: The values to try.
        seeds: Of the trials.
        first_tasks: A trial stops after this many tasks; 0 runs all.
    """

    base: Study
    axes: Axes
    seeds: Sequence[int]
    first_tasks: int

    def __post_init__(self) -> None:
        if self.first_tasks < 0:
            raise UserError(f"--tune_tasks must be at least 0, not {self.first_tasks}")
        for field in self.axes:
            # Trials must all be scored on the same images, under the same attack.
            if field.partition(".")[0] not in _TUNABLE:
                raise UserError(f"cannot tune {field}: only fields of {', '.join(_TUNABLE)}")

    @functools.cached_property
    def trials(self) -> list[dict[Overrides, Setup]]:
        """For each cell, the setup of each candidate. A cell with only one needs no trial."""
        setups = [cell.setup for cell in self.base.cells]
        return [
            {c: self._trial(setup, c) for c in candidates} if len(candidates) > 1 else {}
            for setup, candidates in zip(setups, self._candidates, strict=True)
        ]

    @functools.cached_property
    def _candidates(self) -> list[list[Overrides]]:
        return study.combine([cell.setup for cell in self.base.cells], self.axes)

    def as_study(self) -> Study:
        """Returns the trials as a study, for a sweep to run."""
        cells = tuple(
            Cell(("Tuning", *cell.section), cell.row.plus(dict(candidate)), setup)
            for cell, trials in zip(self.base.cells, self.trials, strict=True)
            for candidate, setup in trials.items()
        )
        return Study(cells)

    def winners(self, groups: Sequence[Group]) -> tuple[Study, list[Cell]]:
        """The study with each cell's best candidate, and the cells that have no finished trial."""
        chosen, undecided = [], []
        for cell, candidates, scores in zip(
            self.base.cells, self._candidates, self._scores(groups), strict=True
        ):
            if scores or len(candidates) == 1:
                chosen.append(study.changed(cell, _best(scores) if scores else candidates[0]))
            else:
                undecided.append(cell)
        return dataclasses.replace(self.base, cells=tuple(chosen)), undecided

    def grids(self, groups: Sequence[Group]) -> list[Grid]:
        """For each section, every candidate's accuracy, and a mark on the winner."""
        candidates = list(dict.fromkeys(c for trials in self.trials for c in trials))
        header = ["", *map(names.listed, candidates)]
        sections: dict[str, list[list[str]]] = {}
        for cell, trials, scores in zip(
            self.base.cells, self.trials, self._scores(groups), strict=True
        ):
            texts = {c: spread(scores.get(c), None) or "missing" for c in trials}
            for candidate, setup in trials.items():
                if any(group.diverged & set(self.seeds) for group in matching(groups, setup)):
                    texts[candidate] = "diverged"
            if scores:
                texts[_best(scores)] += " (chosen)"
            if trials:
                row = [str(cell.row), *(texts.get(c, "") for c in candidates)]
                sections.setdefault(", ".join(cell.section), [header]).append(row)
        tasks = f" of the first {self.first_tasks} tasks" if self.first_tasks else ""
        seeds = f"{'seeds' if len(self.seeds) > 1 else 'seed'} {', '.join(map(str, self.seeds))}"
        note = f"ACC on the validation images{tasks}, with {seeds}."
        return [Grid(f"Tuning: {title}", rows, [note]) for title, rows in sections.items()]

    def _trial(self, setup: Setup, candidate: Overrides) -> Setup:
        fields = {"data.evaluate_on": "validation"}
        if not setup.config["data"]["validation_fraction"]:
            fields["data.validation_fraction"] = str(_HELD_OUT)
        if self.first_tasks:
            fields["data.first_tasks"] = str(self.first_tasks)
        return setup.changed([*candidate, *fields.items()])

    def _scores(self, groups: Sequence[Group]) -> list[dict[Overrides, float]]:
        """For each cell, the mean accuracy of the candidates that finished with every seed."""
        return [
            {
                candidate: statistics.fmean(group.runs[seed].figures["acc"] for seed in self.seeds)
                for candidate, setup in trials.items()
                for group in matching(groups, setup)
                if group.runs.keys() >= set(self.seeds)
            }
            for trials in self.trials
        ]


def _best(scores: dict[Overrides, float]) -> Overrides:
    """Returns the candidate with the highest score, and of equals the first."""
    return max(scores, key=scores.__getitem__)
