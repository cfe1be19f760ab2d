"""Turns a section into rows of text, which every format but CSV shares."""

import collections
from collections.abc import Iterator, Sequence
from typing import Any

from ocl_jax.experiments import names
from ocl_jax.experiments.tables import Line, Section, summary
from ocl_jax.methods import METHODS
from ocl_jax.reporting.summary import heading
from ocl_jax.reporting.tables import Grid

_BUDGETS = {
    "time": "Time",
    "compiling": "Compile time",
    "peak": "Peak memory",
    "stored": "Stored state",
}
_LOWER_IS_BETTER = ("forgetting", "robust_forgetting", "open_space_risk", "step_ms", "parameters")
_FINGERPRINTS = {"data": "images", "external": "pool", "backbone": "weights"}


def lay_out(section: Section) -> Grid:
    """Returns a table of each metric's mean and spread, the paper's figure, and the budgets."""
    lines, shared = section.lines, section.shared
    labels = [str(line.name.less(shared)) for line in lines]
    columns, bold = [("", labels)], set()

    def offer(column: str, title: str, cells: Sequence[str]) -> None:
        if column in section.columns and any(cells):
            columns.append((title, list(cells)))

    offer("n", "Seeds", [str(len(line.runs)) for line in lines])
    for metric in section.metrics:
        ours, papers, gaps = zip(*(_figures(line, metric) for line in lines), strict=True)
        bold |= {(1 + index, len(columns)) for index in _best(lines, metric)}
        columns.append((heading(metric, [run.results for run in section.runs]), list(ours)))
        offer("paper", "Paper", papers)
        offer("diff", "Δ vs. paper", gaps)
        if section.against is not None:
            cells = [_against(line, lines[section.against], metric) for line in lines]
            columns.append((f"Δ vs. {labels[section.against]}", cells))
    budgets = zip(*map(_budgets, lines), strict=True)
    for (column, title), texts in zip(_BUDGETS.items(), budgets, strict=True):
        offer(column, title, texts)
    rows = [list(row) for row in zip(*([name, *cells] for name, cells in columns), strict=True)]
    alike: dict[str, list[str]] = {}
    for label, departures in zip(labels, differences(lines), strict=True):
        alike.setdefault(departures, []).append(label)
    listed = [f"{' / '.join(own)}: {text}" for text, own in alike.items() if text]
    remarks = [f"All rows have {names.listed(shared)}."] if shared else []
    return Grid(section.title, rows, remarks + notes(section), listed, bold, section.key)


def notes(section: Section) -> list[str]:
    """Returns the runs' caveats, the recipe's note, the hardware, and how the runs were timed."""
    hardware = "; ".join(sorted({run.hardware for run in section.runs}))
    timed = [line for line in section.lines if line.runs and "time" in section.columns]
    lumped = [str(one.name) for one in timed if one.budget(f"compile_{_time_kind(one)}") is None]
    rows = "" if len(lumped) == len(timed) else f" for {' / '.join(lumped)}"
    timing = f"Time includes compilation{rows}." if lumped else ""
    texts = [*section.caveats, section.note, hardware and f"Run on {hardware}.", timing]
    return list(filter(None, texts))


def differences(lines: Sequence[Line]) -> list[str]:
    """Returns, for each line, where it departs from most others in ways that its name omits."""
    facts = [_facts(line) for line in lines]
    counts: dict[str, collections.Counter] = collections.defaultdict(collections.Counter)
    for own in facts:
        for field, value in own.items():
            counts[field][value] += 1
    uses = [next((r.beyond_protocol for r in line.runs.values()), None) for line in lines]
    disclosed = [used for used in uses if used is not None]
    shared = collections.Counter(one for used in disclosed for one in used)

    def departures(line: Line, own: dict[str, Any], used: Sequence[str] | None) -> Iterator[str]:
        for field, value in own.items():
            ((usual, _),) = counts[field].most_common(1)
            in_base = field == "add_on.name" and value in line.name.base.lower()
            if value != usual and field not in dict(line.name.fields) and not in_base:
                yield f"{names.listed([(field, _text(value))])} (not {_text(usual)})"
        for one, count in shared.items():
            if used is not None and (one in used) != (2 * count > len(disclosed)):
                yield f"uses {one}" if one in used else f"does not use {one}"

    return ["; ".join(departures(*row)) for row in zip(lines, facts, uses, strict=True)]


def spread(mean: float | None, deviation: float | None, digits: int = 1) -> str:
    """Returns a mean and any standard deviation as text.

    >>> spread(66.46, 0.52), spread(-0.01, None), spread(None, None)
    ('66.5 ± 0.5', '0.0', '')
    """
    if mean is None:
        return ""
    return f"{mean:z,.{digits}f}" + (f" ± {deviation:,.{digits}f}" if deviation is not None else "")


def _facts(line: Line) -> dict[str, Any]:
    """A line's settings, inputs, seeds and machines."""
    if not line.runs:
        return {}
    marks = next(iter(line.runs.values())).results["data"]["fingerprints"]
    return {
        **{field: value for field, value in line.fields.items() if field != "method.name"},
        **{name: str(marks[part])[:8] for part, name in _FINGERPRINTS.items() if part in marks},
        "seeds": ",".join(map(str, line.runs)),
        "machine": " or ".join(sorted({run.hardware for run in line.runs.values()})),
    }


def _text(value: Any) -> str:
    return str(value) or "''"


def _figures(line: Line, metric: str) -> tuple[str, str, str]:
    (mean, deviation), paper = line.summary(metric), line.paper.get(metric)
    digits, count = 0 if metric == "parameters" else 1, len(line.values(metric))
    ours = spread(mean, deviation if digits else None, digits) or "n/a"
    ours += f" (n = {count})" if 0 < count < len(line.runs) else ""
    ours += f" ({line.diverged} diverged)" if line.diverged else ""
    gap = f"{mean - paper.mean:+z,.{digits}f}" if paper and mean is not None else ""
    absent = "diverged" if line.diverged else "missing"
    return ours if line.runs else absent, spread(*paper, digits) if paper else "", gap


def _best(lines: Sequence[Line], metric: str) -> list[int]:
    """The lines whose mean is best, as it is shown. Joint training is a bound, and no rival."""
    sign = -1 if metric in _LOWER_IS_BETTER else 1
    means = {
        index: round(sign * mean, 1)
        for index, line in enumerate(lines)
        if (mean := line.summary(metric)[0]) is not None
        and not getattr(METHODS.get(line.fields["method.name"]), "merges_tasks", False)
    }
    best = [index for index, mean in means.items() if mean == max(means.values())]
    return best if len(best) < len(means) else []


def _against(line: Line, other: Line, metric: str) -> str:
    gaps = line.differences(other, metric) if line is not other else []
    listed = f" ({', '.join(f'{gap:+z.1f}' for gap in gaps)})"
    if len(gaps) == 1:
        listed = " (one seed)" if len(line.runs) + len(other.runs) > 2 else ""
    return f"{summary(gaps)[0]:+z.1f}{listed}" if gaps else ""


def _budgets(line: Line) -> list[str]:
    time = _time_kind(line)
    time_unit = "min" if time == "minutes" else "core-min"
    units = {time: time_unit, f"compile_{time}": time_unit, "peak_gb": "GB", "stored_mb": "MB"}
    values = [(line.budget(kind), unit) for kind, unit in units.items()]
    return [
        "" if value is None else f"{value:.{1 + (value < 0.1)}f} {unit}" for value, unit in values
    ]


def _time_kind(line: Line) -> str:
    return "minutes" if line.budget("core_minutes") is None else "core_minutes"
