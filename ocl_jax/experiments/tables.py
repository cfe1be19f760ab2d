"""Arranges groups of results in sections and lines, beside the papers' figures."""

import dataclasses
import statistics
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from ocl_jax._options import suggestion
from ocl_jax.errors import UserError
from ocl_jax.experiments import flat_configs, names, recipes
from ocl_jax.experiments.collect import Group, Run, matching
from ocl_jax.experiments.names import Heading, Name
from ocl_jax.experiments.study import Figure, Study
from ocl_jax.methods import METHODS, Readout
from ocl_jax.methods.readouts import SWITCHED
from ocl_jax.reporting.summary import has_unequal_tasks

COLUMNS = ("n", "paper", "diff", "time", "compiling", "peak", "stored")

_LISTED = 8


@dataclasses.dataclass(frozen=True)
class Line:
    """One row of a table: the results of one config.

    Attributes:
        name: The row's name.
        runs: By seed, in order; none for a missing cell.
        paper: The paper's figure for each metric, where the protocol is the paper's.
        readout: What the row is scored by, if not the main readout.
        fields: The flat config of the runs; empty for a missing cell.
        diverged: How many further seeds ended with a loss that was not finite.
    """

    name: Name
    runs: Mapping[int, Run]
    paper: Mapping[str, Figure]
    readout: str = ""
    fields: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    diverged: int = 0

    def values(self, metric: str) -> dict[int, float]:
        """Returns a metric by seed, for the runs that have it."""
        values = {seed: run.figure(metric, self.readout) for seed, run in self.runs.items()}
        return {seed: value for seed, value in values.items() if value is not None}

    def summary(self, metric: str) -> tuple[float | None, float | None]:
        """Returns a metric's mean and sample standard deviation over the seeds."""
        return summary(list(self.values(metric).values()))

    def differences(self, other: "Line", metric: str) -> list[float]:
        """Returns this line's metric less the other's, for each seed that both have."""
        ours, theirs = self.values(metric), other.values(metric)
        return [ours[seed] - theirs[seed] for seed in ours if seed in theirs]

    def budget(self, kind: str) -> float | None:
        """Returns the runs' mean time or their most memory, or None unless every run knows it.

        `minutes` and `core_minutes` leave out compilation, if all the runs know how long that took.
        """
        known = [run.budget[kind] for run in self.runs.values() if kind in run.budget]
        if not known or len(known) < len(self.runs):
            return None
        if not kind.endswith("minutes"):
            return max(known)
        return statistics.fmean(known) - (self.budget(f"compile_{kind}") or 0)


@dataclasses.dataclass(frozen=True)
class Section:
    """One table.

    Attributes:
        heading: The data and the protocol.
        metrics: A column for each.
        lines: The rows.
        source: The paper's table that a recipe makes.
        note: A recipe's remark.
        against: The index of the line that the others are compared with, seed by seed.
        columns: Those of `COLUMNS` that are shown beside the metrics.
        key: A short name, for the LaTeX label and the plots' files.
    """

    heading: Heading
    metrics: tuple[str, ...]
    lines: list[Line]
    source: str = ""
    note: str = ""
    against: int | None = None
    columns: Sequence[str] = COLUMNS
    key: str = ""

    @property
    def title(self) -> str:
        """The source and the heading, as text."""
        return ": ".join(filter(None, [self.source, ", ".join(self.heading)]))

    @property
    def runs(self) -> list[Run]:
        """The runs of all lines."""
        return [run for line in self.lines for run in line.runs.values()]

    @property
    def caveats(self) -> list[str]:
        """Each sentence of the runs' caveats, once."""
        texts = (str(run.results["caveat"] or "") for run in self.runs)
        return sorted({f"{s.rstrip('.')}." for text in texts for s in text.split(". ") if s})

    @property
    def shared(self) -> tuple[tuple[str, str], ...]:
        """The fields that the names of several rows all list, which a table states only once."""
        return names.common([line.name.fields for line in self.lines]) if self.lines[1:] else ()

    def find(self, text: str) -> int | None:
        """Returns the index of the line of this name: whole, as it is shown, or only its base."""
        shared = self.shared
        for form in (str, lambda name: str(name.less(shared)), lambda name: name.base):
            texts = [form(line.name).casefold() for line in self.lines]
            if texts.count(text.casefold()) == 1:
                return texts.index(text.casefold())
        return None


def summary(values: Sequence[float]) -> tuple[float | None, float | None]:
    """Returns the mean and the sample standard deviation, as far as there are enough values."""
    mean = statistics.fmean(values) if values else None
    return mean, statistics.stdev(values) if len(values) > 1 else None


def of_study(study: Study, groups: Sequence[Group]) -> list[Section]:
    """Returns a study's sections, with a line for each cell, whether or not it has results."""
    headed: dict[Heading, list[Line]] = {}
    for cell in study.cells:
        paper = recipes.paper_figures(cell.setup.fields) if cell.paper is None else cell.paper
        found = matching(groups, cell.setup)
        lines = _lines([cell.row] * len(found), found, [paper] * len(found), cell.readout)
        headed.setdefault(cell.section, []).extend(lines or [Line(cell.row, {}, paper)])
    return [_section(*item, study) for item in headed.items()]


def of_groups(groups: Sequence[Group]) -> list[Section]:
    """Returns a section for each data set and setting, with a line for each config."""
    headed: dict[Heading, list[Group]] = {}
    for group in groups:
        heading = names.with_split(names.heading(group.fields), group.fields)
        headed.setdefault(heading, []).append(group)
    sections = []
    for heading, members in sorted(headed.items()):
        papers = [recipes.paper_figures(group.fields) for group in members]
        lines = sorted(_lines(_names(members), members, papers), key=lambda line: str(line.name))
        attacked = any(line.values("robust_acc") for line in lines)
        study = Study((), ("acc", "robust_acc") if attacked else ("acc",))
        sections.append(_section(heading, lines, study))
    return sections


def with_metrics(sections: Sequence[Section], metrics: Sequence[str]) -> list[Section]:
    """Returns the sections with these metrics. `tasks` stands for a column for each task."""
    runs = [run for section in sections for run in section.runs]
    known = {name for run in runs for name in (*run.figures, *run.results["metrics"])}
    listed = [*sorted(name for name in known if "task_" not in name), "tasks"]
    for metric in metrics:
        if runs and _each_task(metric, 1)[0] not in known:
            hint = suggestion(metric, listed) or f"; they have {', '.join(listed)}"
            raise UserError(f"these results have no metric {metric!r}{hint}")

    def columns(section: Section) -> tuple[str, ...]:
        count = max((len(run.results["task_classes"]) for run in section.runs), default=1)
        return tuple(column for metric in metrics for column in _each_task(metric, count))

    return [dataclasses.replace(section, metrics=columns(section)) for section in sections]


def find_row(sections: Sequence[Section], text: str) -> list[int | None]:
    """Returns the index of the row of this name in each section. Some section must have it."""
    found = [section.find(text) for section in sections]
    if all(index is None for index in found):
        rows = list(dict.fromkeys(str(line.name) for one in sections for line in one.lines))
        listed = ", ".join(map(repr, rows[:_LISTED])) + (" and more" if rows[_LISTED:] else "")
        hint = suggestion(text, rows) or f"; the rows are {listed}"
        raise UserError(f"no single row is called {text!r}{hint}")
    return found


def added_readouts(runs: Collection[Run]) -> list[str]:
    """Returns the readouts that these runs' configs ask for beside their main ones."""
    asked = [
        (name, run)
        for name in (readout.name for readout in SWITCHED)
        for run in runs
        if run.results["config"]["method"].get(name)
    ]
    asked += [(run.results["config"].get("readout", {}).get("name"), run) for run in runs]
    asked += [(Readout.name, run) for run in runs if run.results["config"].get("main_readout")]
    beside = (n for n, run in asked if n in run.matrices and n != run.results["main_readout"])
    return list(dict.fromkeys(beside))


def _each_task(metric: str, count: int) -> list[str]:
    if metric.rpartition("_")[2] != "tasks":
        return [metric]
    return [f"{metric[:-1]}_{task + 1}" for task in range(count)]


def _section(heading: Heading, lines: list[Line], study: Study) -> Section:
    """Returns a section, with columns for added readouts and unequal tasks' pooled accuracy."""
    runs = [run for line in lines for run in line.runs.values()]
    pooled = ["pooled_acc"] if any(has_unequal_tasks(run.results) for run in runs) else []
    metrics = [*study.metrics, *pooled, *(f"{name}_acc" for name in added_readouts(runs))]
    # The split of a user's own data is known only from its results.
    split = {names.with_split(heading, line.fields) for line in lines if line.runs}
    heading = split.pop() if len(split) == 1 else heading
    return Section(heading, tuple(dict.fromkeys(metrics)), lines, study.title, study.note)


def _lines(
    rows: list[Name],
    groups: Sequence[Group],
    papers: Sequence[Mapping[str, Figure]],
    readout: str = "",
) -> list[Line]:
    """Returns a line for each group. Names that would be equal get the groups' fingerprints."""
    lines = []
    for row, group, paper in zip(rows, groups, papers, strict=True):
        marks = {part: str(digest)[:8] for part, digest in group.fingerprints}
        name = row.plus(marks) if rows.count(row) > 1 else row
        runs = dict(sorted(group.runs.items()))
        lines.append(Line(name, runs, paper, readout, group.fields, len(group.diverged)))
    return lines


def _names(groups: Sequence[Group]) -> list[Name]:
    """Each method's name, its variant, and what sets a config apart from the method's others."""
    bases = [_method(group.fields) for group in groups]
    configs = [flat_configs.as_typed(g.fields) | {"code": g.code[:8]} for g in groups]
    values: dict[tuple[str, str], set[object]] = {}
    for base, own in zip(bases, configs, strict=True):
        for field, value in own.items():
            values.setdefault((base, field), set()).add(value)
    found = []
    for base, own in zip(bases, configs, strict=True):
        method = own["method.name"]
        usual = flat_configs.of_result({"method": {"name": method}}) if method in METHODS else {}
        variants = [
            *flat_configs.VARIANT_FIELDS,
            *(f"method.{readout.name}" for readout in SWITCHED),
            *("readout.name", "main_readout"),
            *([] if own.get("data.all_classes") else ["data.unlabeled"]),
        ]
        fields = {
            field: value
            for field, value in own.items()
            if value != usual.get(field)
            and (len(values[base, field]) > 1 or (field in variants and field in usual))
        }
        found.append(Name(base).plus(fields))
    return found


def _method(own: flat_configs.FlatConfig) -> str:
    add_on = own.get("add_on.name", "none")
    return own["method.name"] + ("" if add_on == "none" else f" + {add_on}")
