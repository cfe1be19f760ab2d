"""Figures for a paper, from results alone. A band or a bar is one standard deviation over seeds."""

import dataclasses
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ocl_jax._text import printable, shortened
from ocl_jax.experiments.collect import Run
from ocl_jax.experiments.flat_configs import label_parts, without_split
from ocl_jax.experiments.tables import Line, Section, added_readouts, summary, without_shared_fields
from ocl_jax.reporting.run_plots import draw_matrix
from ocl_jax.reporting.summary import titles

# Okabe and Ito's colours, which readers with any colour vision can tell apart.
COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
STYLE: Any = {"font.size": 9, "text.parse_math": False, "pdf.fonttype": 42, "savefig.dpi": 200}

_MARKERS = "osD^vPX<"
_RETAINED_TASKS = 3
_LEGEND_ROWS = 18
_LONGEST_PART = 110  # Of a file's name, which has two.


def save_all(sections: Sequence[Section], folder: Path) -> list[Path]:
    """Saves, as PNG and as PDF, every figure that a section's results can make."""
    saved: list[Path] = []
    with matplotlib.rc_context(STYLE):
        for section in sections:
            for name, figure in figures(section):
                saved.append(save(figure, folder, section.title, name, saved))
    return saved


def figures(section: Section) -> Iterator[tuple[str, Figure]]:
    """Each figure of a section, with its name."""
    curves: dict[str, tuple[Callable[[Run, str], np.ndarray], str, str]] = {
        "accuracy": (_mean_so_far, "Tasks learned", "Accuracy on the tasks so far (%)"),
        "retention": (_first_tasks, "Tasks learned", "Accuracy on the first three tasks (%)"),
        "one-batch": (_one_batch, "Task", "Accuracy on the new task after one batch (%)"),
    }
    lines = [line for line in without_shared_fields(section)[0].lines if line.runs]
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
        yield f"matrix {line.label}", figure


def canvas(section: Section, line: Line | None = None) -> tuple[Figure, Any]:
    """An empty figure, titled with its section, any line, and any reduced preset's caveat."""
    title = [section.title.rpartition(": ")[2], *([_label(line)] if line else []), *section.caveats]
    figure = Figure(figsize=(4.6, 3.5))
    axes = figure.subplots()
    axes.set_title("\n".join(map(printable, title)), fontsize=9)
    return figure, axes


def save(figure: Figure, folder: Path, title: str, name: str, taken: Sequence[Path]) -> Path:
    """Saves both files, named after a section's title and the figure. Returns the PNG's path."""
    stem = f"{_slug(without_split(title))[-_LONGEST_PART:]}-{_slug(name)[:_LONGEST_PART]}".strip(
        "-"
    )
    names = (folder / (f"{stem}-{n}.png" if n > 1 else f"{stem}.png") for n in itertools.count(1))
    path = next(name for name in names if name not in taken)
    folder.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, bbox_inches="tight")
    figure.savefig(path.with_suffix(".pdf"), bbox_inches="tight", metadata={"CreationDate": None})
    return path


def legend(axes: Any) -> None:
    """Beside the axes, where it hides nothing."""
    columns = -(-len(axes.get_legend_handles_labels()[0]) // _LEGEND_ROWS)
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize=8, ncols=columns)


def _slug(text: str) -> str:
    return "-".join(re.findall(r"[a-z0-9]+", re.sub(r"(?<=\w)\+", " plus", text).lower()))


def _of_added_readouts(lines: Sequence[Line]) -> Iterator[Line]:
    for line in lines:
        named = titles(*(run.results for run in line.runs.values()))
        for name in () if line.readout else added_readouts(line.runs.values()):
            method = label_parts(line.label)[0]
            label = f"{method}, {named[name]}{line.label[len(method) :]}"
            yield dataclasses.replace(line, label=label, readout=name)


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
            mean, style = values.mean(0), _style(index, line)
            dashes = ("-", "--", ":")[index // len(COLORS) % 3]
            axes.plot(tasks, mean, linestyle=dashes, linewidth=1.3, markersize=3.5, **style)
            if len(values) > 1:
                band = values.std(0, ddof=1)
                axes.fill_between(tasks, mean - band, mean + band, fc=style["color"], alpha=0.15)
    return bool(axes.lines)


def _draw_robustness(axes: Any, lines: Sequence[Line]) -> bool:
    for index, line in enumerate(lines):
        (x, dx), (y, dy) = (summary([*line.values(m).values()]) for m in ("acc", "robust_acc"))
        if x is not None and y is not None:
            axes.errorbar(x, y, dy, dx, linestyle="none", capsize=2, **_style(index, line))
    axes.margins(0.15)
    return bool(axes.lines)


def _style(index: int, line: Line) -> dict[str, str]:
    color, marker = COLORS[index % len(COLORS)], _MARKERS[index % len(_MARKERS)]
    # Matplotlib hides a label that begins with an underscore.
    return {"color": color, "marker": marker, "label": f" {_label(line)}"}


def _label(line: Line) -> str:
    return f"{shortened(line.label)}, n = {len(line.runs)}"


def _matrix(run: Run, readout: str) -> np.ndarray:
    return run.matrices.get(readout.removesuffix("_transfer"), run.matrices[""])


def _mean_so_far(run: Run, readout: str) -> np.ndarray:
    """Joint training has one point, at the last task."""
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
