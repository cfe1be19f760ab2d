"""Figures for a paper, from results alone. A band or a bar is one standard deviation over seeds."""

import collections
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ocl_jax._text import printable, shortened, slug
from ocl_jax.errors import UserError
from ocl_jax.experiments import flat_configs, names
from ocl_jax.experiments.collect import Run
from ocl_jax.experiments.names import Name
from ocl_jax.experiments.tables import Line, Section, added_readouts
from ocl_jax.reporting.run_plots import draw_matrix
from ocl_jax.reporting.summary import heading, titles

# Okabe and Ito's colours, which readers with any colour vision can tell apart.
COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
STYLE: Any = {"font.size": 9, "text.parse_math": False, "pdf.fonttype": 42, "savefig.dpi": 200}

_MARKERS = "osD^vPX<"
_RETAINED_TASKS = 3
_LEGEND_ROWS = 18
_SPLIT_FIELDS = ("data.num_tasks", "data.classes_per_task", "data.task_sizes")


def save_all(named: Iterable[tuple[str, str, Figure]], folder: Path) -> int:
    """Saves figures as PNG and PDF, each under its table's key and its name, and counts them."""
    taken: collections.Counter[str] = collections.Counter()
    folder.mkdir(parents=True, exist_ok=True)
    with matplotlib.rc_context(STYLE):  # A generator draws its figures within this style.
        for key, name, figure in named:
            stem = "-".join(filter(None, [key, slug(name)]))
            taken[stem] += 1
            stem += f"_{taken[stem]}" if taken[stem] > 1 else ""
            figure.savefig(folder / f"{stem}.png", bbox_inches="tight")
            figure.savefig(
                folder / f"{stem}.pdf", bbox_inches="tight", metadata={"CreationDate": None}
            )
    return taken.total()


def figures(section: Section) -> Iterator[tuple[str, Figure]]:
    """Yields each figure of a section, with its name."""
    curves: dict[str, tuple[Callable[[Run, str], np.ndarray], str, str]] = {
        "accuracy": (_mean_so_far, "Tasks learned", "Accuracy on the tasks so far (%)"),
        "retention": (_first_tasks, "Tasks learned", "Accuracy on the first three tasks (%)"),
        "one-batch": (_one_batch, "Task", "Accuracy on the new task after one batch (%)"),
    }
    shared = section.shared
    lines = [dataclasses.replace(x, name=x.name.less(shared)) for x in section.lines if x.runs]
    for name, (curve, x_label, y_label) in curves.items():
        figure, axes = canvas(section)
        if _draw_curves(axes, [*lines, *_of_added_readouts(lines)], curve):
            axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
            yield name, _finished(figure, axes, x_label, y_label)
    figure, axes = canvas(section)
    if _draw_robustness(axes, lines):
        yield "robustness", _finished(figure, axes, "Clean accuracy (%)", "Robust accuracy (%)")
    for line in lines:
        figure, axes = canvas(section, line)
        draw_matrix(axes, np.mean([_matrix(run, line.readout) for run in line.runs.values()], 0))
        yield of_line("matrix", section, line), figure


def sensitivity(sections: Sequence[Section], field: str, metric: str) -> Figure:
    """Draws a metric against a config field, with a curve for the rows that differ only in it."""
    curves: dict[object, list[tuple[names.Heading, Line]]] = {}
    moving = _SPLIT_FIELDS if field in _SPLIT_FIELDS else (field,)
    for section in sections:
        for line in section.lines:
            if isinstance(line.fields.get(field), int | float) and line.values(metric):
                own = flat_configs.as_typed(dict(line.fields))
                rest = frozenset(item for item in own.items() if item[0] not in moving)
                curves.setdefault((rest, line.readout), []).append((section.heading, line))
    if not curves:
        raise UserError(
            f"no row with {metric} has a number in {field}; give the field's whole name, such as "
            "method.learning_rate"
        )
    shared = names.common([parts for curve in curves.values() for parts, _ in curve])
    lines = [line for curve in curves.values() for _, line in curve]
    figure, axes = canvas(Section(shared, (metric,), lines))
    for index, curve in enumerate(curves.values()):
        own_lines = sorted((line for _, line in curve), key=lambda line: line.fields[field])
        first, bases = own_lines[0], {line.name.base for line in own_lines}
        base = first.name.base if len(bases) == 1 else first.fields["method.name"]
        facts = [part for part in names.common([parts for parts, _ in curve]) if part not in shared]
        fields = [x for x in names.common([x.name.fields for x in own_lines]) if x[0] != field]
        label = shortened(str(Name(", ".join([base, *facts]), tuple(fields))), 80)
        means, deviations = np.array([line.summary(metric) for line in own_lines], float).T
        places = [line.fields[field] for line in own_lines]
        axes.errorbar(places, means, deviations, capsize=2, **_style(index, label))
    places = sorted({line.fields[field] for line in lines})
    if 0 < 10 * places[0] <= places[-1]:
        axes.set_xscale("log")
    axes.set_xticks(places, [f"{place:g}" for place in places])
    axes.minorticks_off()
    results = [run.results for line in lines for run in line.runs.values()]
    return _finished(figure, axes, printable(field), printable(heading(metric, results)))


def of_line(kind: str, section: Section, line: Line) -> str:
    """Returns the name of a figure that shows one line, such as `matrix er 2`."""
    name = line.name.less(section.shared)
    return " ".join([kind, name.base, *(value for _, value in name.fields)])


def canvas(section: Section, line: Line | None = None) -> tuple[Figure, Any]:
    """An empty figure, titled with its section, any line, and any reduced preset's caveat."""
    title = [", ".join(section.heading), *([_label(line)] if line else []), *section.caveats]
    figure = Figure(figsize=(4.6, 3.5))
    axes = figure.subplots()
    axes.set_title("\n".join(map(printable, title)), fontsize=9)
    return figure, axes


def legend(axes: Any) -> None:
    """Draws a legend beside the axes, where it hides nothing."""
    columns = -(-len(axes.get_legend_handles_labels()[0]) // _LEGEND_ROWS)
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize=8, ncols=columns)


def _of_added_readouts(lines: Sequence[Line]) -> Iterator[Line]:
    for line in lines:
        named = titles(*(run.results for run in line.runs.values()))
        for name in () if line.readout else added_readouts(line.runs.values()):
            row = Name(f"{line.name.base}, {named[name]}", line.name.fields)
            yield dataclasses.replace(line, name=row, readout=name)


def _finished(figure: Figure, axes: Any, x_label: str, y_label: str) -> Figure:
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    legend(axes)
    return figure


def _draw_curves(axes: Any, lines: Sequence[Line], curve: Callable[[Run, str], np.ndarray]) -> bool:
    for index, line in enumerate(lines):
        values = np.array([curve(run, line.readout) for run in line.runs.values()])
        measured = np.isfinite(values).all(0)
        tasks, values = np.flatnonzero(measured) + 1, values[:, measured]
        if tasks.size:
            mean, style = values.mean(0), _style(index, _label(line))
            dashes = ("-", "--", ":")[index // len(COLORS) % 3]
            axes.plot(tasks, mean, linestyle=dashes, linewidth=1.3, markersize=3.5, **style)
            if len(values) > 1:
                band = values.std(0, ddof=1)
                axes.fill_between(tasks, mean - band, mean + band, fc=style["color"], alpha=0.15)
    return bool(axes.lines)


def _draw_robustness(axes: Any, lines: Sequence[Line]) -> bool:
    for index, line in enumerate(lines):
        (x, dx), (y, dy) = line.summary("acc"), line.summary("robust_acc")
        if x is not None and y is not None:
            axes.errorbar(x, y, dy, dx, linestyle="none", capsize=2, **_style(index, _label(line)))
    axes.margins(0.15)
    return bool(axes.lines)


def _style(index: int, label: str) -> dict[str, str]:
    color, marker = COLORS[index % len(COLORS)], _MARKERS[index % len(_MARKERS)]
    # Matplotlib hides a label that begins with an underscore.
    return {"color": color, "marker": marker, "label": f" {label}"}


def _label(line: Line) -> str:
    return f"{shortened(str(line.name))}, n = {len(line.runs)}"


def _matrix(run: Run, readout: str) -> np.ndarray:
    return run.matrices.get(readout.removesuffix("_transfer"), run.matrices[""])


def _mean_so_far(run: Run, readout: str) -> np.ndarray:
    """Returns a run's mean accuracy after each task; for joint training, only after the last."""
    matrix = _matrix(run, readout)
    means = np.ma.masked_invalid(matrix).mean(1).filled(np.nan)
    return np.pad(means, (matrix.shape[1] - len(means), 0), constant_values=np.nan)


def _first_tasks(run: Run, readout: str) -> np.ndarray:
    matrix = _matrix(run, readout)
    if matrix.shape[1] <= _RETAINED_TASKS:
        return np.full(1, np.nan)
    means = matrix[:, :_RETAINED_TASKS].mean(1)
    return np.pad(means, (matrix.shape[1] - len(means), 0), constant_values=np.nan)


def _one_batch(run: Run, readout: str) -> np.ndarray:
    return np.full(1, np.nan) if readout else run.one_batch
