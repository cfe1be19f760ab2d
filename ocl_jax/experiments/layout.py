"""A section as rows of text, which every format but CSV shares."""

from collections.abc import Sequence

from ocl_jax.experiments.differences import differences
from ocl_jax.experiments.tables import Line, Section, summary, without_shared_fields
from ocl_jax.methods import METHODS
from ocl_jax.reporting.summary import heading
from ocl_jax.reporting.tables import Grid

_LONGEST_LABEL = 70
_BUDGETS = {
    "time": "Time",
    "compiling": "Compile time",
    "peak": "Peak memory",
    "stored": "Stored state",
}
_LOWER_IS_BETTER = ("forgetting", "robust_forgetting", "open_space_risk", "step_ms", "parameters")


def lay_out(section: Section) -> Grid:
    """Each metric's mean and spread, the paper's, any comparison, and the budgets."""
    brief, shared = without_shared_fields(section)
    labels = [line.label for line in brief.lines]
    footnotes = [f"All rows have {', '.join(shared)}."] if shared else []
    long = [index for index, label in enumerate(labels) if len(label) > _LONGEST_LABEL]
    for number, index in enumerate(long, 1):
        footnotes.append(f"Note {number}: {labels[index]}.")
        labels[index] = f"{labels[index].partition(' (')[0]} (note {number})"
    columns, bold = [("", labels)], set()

    def offer(column: str, title: str, cells: Sequence[str]) -> None:
        if column in section.columns and any(cells):
            columns.append((title, list(cells)))

    offer("n", "Seeds", [str(len(line.runs)) for line in section.lines])
    for metric in section.metrics:
        ours, papers, gaps = zip(*(_figures(line, metric) for line in section.lines), strict=True)
        bold |= {(1 + index, len(columns)) for index in _best(section.lines, metric)}
        columns.append((heading(metric, [run.results for run in section.runs]), list(ours)))
        offer("paper", "Paper", papers)
        offer("diff", "Δ vs. paper", gaps)
        if against := section.against:
            cells = [_against(line, against, metric) for line in section.lines]
            columns.append((f"Δ vs. {labels[section.lines.index(against)]}", cells))
    budgets = zip(*map(_budgets, section.lines), strict=True)
    for (column, title), texts in zip(_BUDGETS.items(), budgets, strict=True):
        offer(column, title, texts)
    rows = [list(row) for row in zip(*([name, *cells] for name, cells in columns), strict=True)]
    alike: dict[str, list[str]] = {}
    for label, departures in zip(labels, differences(section.lines), strict=True):
        alike.setdefault(departures, []).append(label)
    listed = [f"{' / '.join(names)}: {text}" for text, names in alike.items() if text]
    return Grid(section.title, rows, footnotes + notes(section), listed, bold)


def notes(section: Section) -> list[str]:
    """The recipe's note, each reduced preset's caveat, the hardware, and how it was timed."""
    hardware = "; ".join(sorted({run.hardware for run in section.runs}))
    where = hardware and f"Run on {hardware}."
    return list(filter(None, [*section.caveats, section.note, where, _compilation_note(section)]))


def spread(mean: float | None, deviation: float | None, digits: int = 1) -> str:
    """A mean and any standard deviation.

    >>> spread(66.46, 0.52), spread(-0.01, None), spread(None, None)
    ('66.5 ± 0.5', '0.0', '')
    """
    if mean is None:
        return ""
    return f"{mean:z,.{digits}f}" + (f" ± {deviation:,.{digits}f}" if deviation is not None else "")


def _figures(line: Line, metric: str) -> tuple[str, str, str]:
    values, paper = list(line.values(metric).values()), line.paper.get(metric)
    mean, deviation = summary(values)
    digits = 0 if metric == "parameters" else 1
    ours = spread(mean, deviation if digits else None, digits) or (
        "n/a" if line.runs else "missing"
    )
    ours += f" (n = {len(values)})" if 0 < len(values) < len(line.runs) else ""
    gap = f"{mean - paper.mean:+z,.{digits}f}" if paper and mean is not None else ""
    return ours, spread(*paper, digits) if paper else "", gap


def _best(lines: Sequence[Line], metric: str) -> list[int]:
    """The lines whose mean is best, as it is shown. Joint training is a bound, and no rival."""
    sign = -1 if metric in _LOWER_IS_BETTER else 1
    means = {
        index: round(sign * mean, 1)
        for index, line in enumerate(lines)
        if (mean := summary(list(line.values(metric).values()))[0]) is not None
        and not getattr(METHODS.get(line.fields["method.name"]), "merges_tasks", False)
    }
    best = [index for index, mean in means.items() if mean == max(means.values())]
    return best if len(best) < len(means) else []


def _against(line: Line, other: Line, metric: str) -> str:
    differences = line.differences(other, metric) if line is not other else []
    listed = f" ({', '.join(f'{d:+z.1f}' for d in differences)})"
    if len(differences) == 1:
        listed = " (one seed)" if len(line.runs) + len(other.runs) > 2 else ""
    return f"{summary(differences)[0]:+z.1f}{listed}" if differences else ""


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


def _compilation_note(section: Section) -> str:
    """Names the rows with a result that does not say how long it compiled."""
    measured = [line for line in section.lines if line.runs and "time" in section.columns]
    lumped = [one.label for one in measured if one.budget(f"compile_{_time_kind(one)}") is None]
    if not lumped:
        return ""
    rows = "" if len(lumped) == len(measured) else f" for {' / '.join(lumped)}"
    return f"Time includes compilation{rows}."
