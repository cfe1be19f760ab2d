"""Arranges groups of results in sections and lines, beside the papers' figures."""

import dataclasses
import re
import statistics
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from ocl_jax._options import suggestion
from ocl_jax.configuration.counts import paper_memory
from ocl_jax.errors import UserError
from ocl_jax.experiments import flat_configs, recipes
from ocl_jax.experiments.collect import Group, Run, matching
from ocl_jax.experiments.study import Figure, Study
from ocl_jax.methods import METHODS, Readout
from ocl_jax.methods.readouts import SWITCHED
from ocl_jax.reporting.summary import has_unequal_tasks

COLUMNS = ("n", "paper", "diff", "time", "compiling", "peak", "stored")

_LISTED = 8


@dataclasses.dataclass(frozen=True)
class Line:
    """One config's results.

    Attributes:
        label: Its name.
        runs: By seed, in order; none for a missing cell.
        paper: The paper's figure for each metric, where the protocol is the paper's.
        readout: What it is scored by, if not the main readout.
        fields: Those of its runs; none for a missing cell.
    """

    label: str
    runs: Mapping[int, Run]
    paper: Mapping[str, Figure]
    readout: str = ""
    fields: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def values(self, metric: str) -> dict[int, float]:
        """By seed, for the runs that have this metric."""
        values = {seed: run.figure(metric, self.readout) for seed, run in self.runs.items()}
        return {seed: value for seed, value in values.items() if value is not None}

    def differences(self, other: "Line", metric: str) -> list[float]:
        """This line less the other, for each seed that both have."""
        theirs = other.values(metric)
        return [
            value - theirs[seed] for seed, value in self.values(metric).items() if seed in theirs
        ]

    def budget(self, kind: str) -> float | None:
        """The mean of the runs' times, or the most of their memory. All must know it.

        `minutes` and `core_minutes` leave out compilation, if all the runs know how long that took.
        """
        values = [run.budget.get(kind) for run in self.runs.values()]
        known = [value for value in values if value is not None]
        if not known or len(known) < len(values):
            return None
        if not kind.endswith("minutes"):
            return max(known)
        return statistics.fmean(known) - (self.budget(f"compile_{kind}") or 0)


@dataclasses.dataclass(frozen=True)
class Section:
    """One table.

    `against` is the line that the others are compared with, seed by seed. `columns` are those of
    `COLUMNS` that are shown beside the metrics.
    """

    title: str
    metrics: tuple[str, ...]
    lines: list[Line]
    note: str = ""
    against: Line | None = None
    columns: tuple[str, ...] = COLUMNS

    @property
    def runs(self) -> list[Run]:
        """Those of all its lines."""
        return [run for line in self.lines for run in line.runs.values()]

    @property
    def caveats(self) -> list[str]:
        """Each sentence of its runs' caveats, once."""
        texts = (str(run.results["caveat"]) for run in self.runs if run.results.get("caveat"))
        return sorted({sentence for text in texts for sentence in re.split(r"(?<=\.) ", text)})


def summary(values: Sequence[float]) -> tuple[float | None, float | None]:
    """The mean, and the sample standard deviation, as far as there are enough values."""
    mean = statistics.fmean(values) if values else None
    return mean, statistics.stdev(values) if len(values) > 1 else None


def of_study(study: Study, groups: Sequence[Group]) -> list[Section]:
    """A line for each cell, whether or not it has results."""
    sections: dict[str, Section] = {}
    for cell in study.cells:
        title = ": ".join(filter(None, [study.title, cell.section]))
        lines = sections.setdefault(title, Section(title, study.metrics, [], study.note)).lines
        paper = recipes.paper_figures(cell.setup.fields) if cell.paper is None else cell.paper
        found = matching(groups, cell.setup)
        for label, group in zip(_told_apart([cell.row] * len(found), found), found, strict=True):
            lines.append(_line(label, group, paper, cell.readout))
        if not found:
            lines.append(Line(cell.row, {}, paper))
    return [_with_further_columns(_with_split(section)) for section in sections.values()]


def of_groups(groups: Sequence[Group]) -> list[Section]:
    """A section for each data set and setting, and in it a line for each config."""
    titled: dict[str, list[Group]] = {}
    for group in groups:
        title = flat_configs.with_split(flat_configs.section_title(group.fields), group.fields)
        titled.setdefault(title, []).append(group)
    sections = []
    for title, members in sorted(titled.items()):
        lines = [
            _line(label, group, recipes.paper_figures(group.fields))
            for label, group in zip(_told_apart(_labels(members), members), members, strict=True)
        ]
        attacked = any(line.values("robust_acc") for line in lines)
        metrics = ("acc", "robust_acc") if attacked else ("acc",)
        sections.append(Section(title, metrics, sorted(lines, key=lambda line: line.label)))
    return [*map(_with_further_columns, sections)]


def with_metrics(sections: Sequence[Section], metrics: Sequence[str]) -> list[Section]:
    """The same sections with other columns. `tasks` stands for a column for each task."""
    runs = [run for section in sections for run in section.runs]
    known = sorted({name for run in runs for name in (*run.figures, *run.results["metrics"])})
    listed = [*(name for name in known if not re.search(r"task_\d", name)), "tasks"]
    for metric in metrics:
        if runs and _each_task(metric, 1)[0] not in known:
            hint = suggestion(metric, listed) or f"; they have {', '.join(listed)}"
            raise UserError(f"these results have no metric {metric!r}{hint}")

    def columns(section: Section) -> tuple[str, ...]:
        count = max((len(run.results["task_classes"]) for run in section.runs), default=1)
        return tuple(column for metric in metrics for column in _each_task(metric, count))

    return [dataclasses.replace(section, metrics=columns(section)) for section in sections]


def compared(sections: Sequence[Section], label: str) -> list[Section]:
    """Compares each section's lines with its line of this name, if it has one."""
    result = [dataclasses.replace(s, against=_named(s.lines, label)) for s in sections]
    if not any(section.against for section in result):
        raise _no_such_row(sections, label)
    return result


def renamed(sections: Sequence[Section], label: str, name: str) -> list[Section]:
    """Gives each section's line of this label another name."""
    found = [_named(section.lines, label) for section in sections]
    if not any(found):
        raise _no_such_row(sections, label)
    return [
        dataclasses.replace(
            section,
            lines=[dataclasses.replace(x, label=name) if x is line else x for x in section.lines],
        )
        for section, line in zip(sections, found, strict=True)
    ]


def with_columns(sections: Sequence[Section], columns: Sequence[str]) -> list[Section]:
    """The same sections with only these of `COLUMNS`; `none` stands for none."""
    for column in set(columns) - {*COLUMNS, "none"}:
        hint = suggestion(column, COLUMNS) or f"; they are {', '.join(COLUMNS)}"
        raise UserError(f"there is no column {column!r}{hint}, and --metrics chooses the figures")
    return [dataclasses.replace(section, columns=tuple(columns)) for section in sections]


def without_shared_fields(section: Section) -> tuple[Section, list[str]]:
    """The section with the fields that all its labels list taken out of them, and those fields."""
    parts = [flat_configs.label_parts(line.label) for line in section.lines]
    shared = [x for x in parts[0][1] if all(x in own for _, own in parts)] if parts[1:] else []
    lines = []
    for line, (name, own) in zip(section.lines, parts, strict=True):
        left = ", ".join(field for field in own if field not in shared)
        label = f"{name} ({left})" if left else name
        lines.append(dataclasses.replace(line, label=label) if shared else line)
    return dataclasses.replace(section, lines=lines), shared


def _no_such_row(sections: Sequence[Section], label: str) -> UserError:
    labels = list(dict.fromkeys(line.label for section in sections for line in section.lines))
    listed = ", ".join(map(repr, labels[:_LISTED])) + (" and more" if labels[_LISTED:] else "")
    hint = suggestion(label, labels) or f"; the rows are {listed}"
    return UserError(f"no single row is called {label!r}{hint}")


def added_readouts(runs: Collection[Run]) -> list[str]:
    """The readouts that these runs' configs ask for beside their main ones."""
    asked = [
        (name, run)
        for name in (readout.name for readout in SWITCHED)
        for run in runs
        if run.results["config"]["method"].get(name)
    ]
    asked += [(run.results["config"].get("readout", {}).get("name"), run) for run in runs]
    asked += [(Readout.name, run) for run in runs if run.results["config"].get("main_readout")]
    beside = (n for n, run in asked if n in run.matrices and n != run.results.get("main_readout"))
    return list(dict.fromkeys(beside))


def _each_task(metric: str, count: int) -> list[str]:
    if metric.rpartition("_")[2] != "tasks":
        return [metric]
    return [f"{metric[:-1]}_{task + 1}" for task in range(count)]


def _named(lines: Sequence[Line], label: str) -> Line | None:
    """The line with this label, or else the only one that has it before its fields."""
    wanted = re.sub(r" \(note \d+\)$", "", label.casefold())
    exact = [line for line in lines if line.label.casefold() == label.casefold()]
    short = [line for line in lines if line.label.casefold().partition(" (")[0] == wanted]
    # A table leaves out the fields that all of its rows share.
    shown = without_shared_fields(Section("", (), list(lines)))[0].lines
    exact += [
        x for x, y in zip(lines, shown, strict=True) if y.label.casefold() == label.casefold()
    ]
    return exact[0] if exact else short[0] if len(short) == 1 else None


def _with_split(section: Section) -> Section:
    """The split of the user's own data is known only from its results."""
    titles = {
        flat_configs.with_split(section.title, one.fields) for one in section.lines if one.runs
    }
    return dataclasses.replace(section, title=titles.pop()) if len(titles) == 1 else section


def _with_further_columns(section: Section) -> Section:
    """Adds a column for each added readout, and with unequal tasks for the pooled accuracy."""
    asked = [f"{name}_acc" for name in added_readouts(section.runs)]
    if any(has_unequal_tasks(run.results) for run in section.runs):
        asked.insert(0, "pooled_acc")
    return dataclasses.replace(section, metrics=tuple(dict.fromkeys([*section.metrics, *asked])))


def _line(label: str, group: Group, paper: Mapping[str, Figure], readout: str = "") -> Line:
    return Line(label, dict(sorted(group.runs.items())), paper, readout, group.fields)


def _labels(groups: Sequence[Group]) -> list[str]:
    """Each method's name, its variant, and what sets a config apart from the method's others."""
    names = [_method(group.fields) for group in groups]
    values: dict[tuple[str, str], set[object]] = {}
    for name, group in zip(names, groups, strict=True):
        for field, value in (group.fields | {"code": group.code}).items():
            values.setdefault((name, field), set()).add(value)
    labels = []
    for name, group in zip(names, groups, strict=True):
        own, method = group.fields, group.fields["method.name"]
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
            and not _is_papers_memory(field, own)
            and (len(values[name, field]) > 1 or (field in variants and field in usual))
        }
        if len(values[name, "code"]) > 1:
            fields["code"] = group.code[:8]
        labels.append(flat_configs.label(name, fields))
    return labels


def _is_papers_memory(field: str, own: flat_configs.FlatConfig) -> bool:
    protocol = own["setting"], own["data.num_tasks"], own["data.label_fraction"]
    return field == "method.memory_size" and own[field] == paper_memory(*protocol)


def _method(own: flat_configs.FlatConfig) -> str:
    add_on = own.get("add_on.name", "none")
    return own["method.name"] + ("" if add_on == "none" else f" + {add_on}")


def _told_apart(labels: list[str], groups: Sequence[Group]) -> list[str]:
    """Adds the fingerprints to labels that would otherwise be equal."""
    return [
        flat_configs.label(label, {part: str(digest)[:8] for part, digest in group.fingerprints})
        if labels.count(label) > 1
        else label
        for label, group in zip(labels, groups, strict=True)
    ]
