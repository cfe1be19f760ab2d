"""A run's results as pictures."""

import itertools
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ocl_jax import metrics
from ocl_jax._text import shortened
from ocl_jax.reporting.summary import Results, just_learned, title, titles

# The most classes whose counts, and whose names, a confusion plot has room for.
_COUNTED, _NAMED = 20, 100


def font_file() -> str:
    """Returns the path of the font that plots and contact sheets are lettered in."""
    from matplotlib import font_manager

    return font_manager.findfont("DejaVu Sans")


def legible(text: str) -> str:
    """Returns the text with each letter that the font lacks spelled as its code, such as U+732B."""
    from matplotlib import font_manager

    font = font_manager.get_font(font_file())
    return "".join(c if font.get_char_index(ord(c)) else f"<U+{ord(c):04X}>" for c in text)


def save_accuracy(results: Results, path: Path) -> None:
    """Draws the accuracy matrix beside its curves, and each readout's if there are several."""
    # Imported late because it is slow; a bare `Figure` needs no display.
    from matplotlib.figure import Figure

    matrix = np.array(results["accuracy_matrix"], float)
    stages, tasks = matrix.shape
    readouts = {k: v for k, v in results["matrices"].items() if not k.startswith("robust_")}
    figure = Figure(figsize=(16 if readouts else 11, 4.6), layout="constrained")
    figure.suptitle(title(results), parse_math=False)
    left, right, *more = figure.subplots(1, 3 if readouts else 2)

    draw_matrix(left, matrix)

    curves = {"Each task at the end": matrix[-1]}
    if stages == tasks:
        curves = {
            "Mean of the tasks so far": [metrics.final_accuracy([row]) for row in matrix],
            "First task": matrix[:, 0],
            "Newest task": just_learned(results),
            "Newest task, before training": results["new_task_accuracy"]["before_training"],
        }
    if robust := results["matrices"].get(f"robust_{results['main_readout']}"):
        curves["Under attack"] = _course(robust)
    _draw_curves(right, curves.items())
    for axes in more:
        _draw_curves(axes, ((titles(results)[k], _course(rows)) for k, rows in readouts.items()))
        axes.set_title("By readout", fontsize="medium")
    figure.savefig(path, dpi=130)


def save_confusion(results: Results, path: Path) -> None:
    """Saves a picture of a run's confusion matrix and of each class's accuracy."""
    matrix, names = results["confusion_matrix"], results["class_names"]
    draw_confusion(matrix, names, results["class_accuracy"], title(results), path)


def draw_confusion(
    matrix: Sequence[Sequence[int]],
    names: Sequence[str],
    accuracies: Sequence[float | None],
    heading: str,
    path: Path,
) -> None:
    """Draws the share of each class's test images that went to each class, and its accuracy."""
    from matplotlib.figure import Figure

    counts = np.array(matrix, float)
    shares = 100 * counts / np.maximum(counts.sum(1, keepdims=True), 1)
    side = np.clip(2 + len(names) / 8, 6, 15)
    figure = Figure(figsize=(1.45 * side, side), layout="constrained")
    figure.suptitle(heading, parse_math=False, fontsize="medium", wrap=True)
    left, right = figure.subplots(1, 2, sharey=True, width_ratios=(4, 1))
    image = left.imshow(shares, vmin=0, vmax=100, cmap="Blues", aspect="auto")
    figure.colorbar(image, ax=right, label="Share of the true class's images (%)")
    left.set(xlabel="Predicted class", ylabel="True class")
    places, small = np.arange(len(names)), 9 if len(names) <= _COUNTED else 6
    right.barh(places, np.array(accuracies, float))
    right.set(xlabel="Accuracy (%)", xlim=(0, 100))
    if len(names) <= _NAMED:
        style = {"size": small, "parse_math": False}
        labels = [legible(shortened(name, 24)) for name in names]
        left.set_xticks(places, labels, rotation=90, **style)
        left.set_yticks(places, labels, **style)
    for i, j in np.argwhere(counts) if len(names) <= _COUNTED else ():
        color = "white" if shares[i, j] > 55 else "black"
        left.text(j, i, f"{counts[i, j]:.0f}", color=color, ha="center", va="center", size=8)
    figure.savefig(path, dpi=130)


def _course(rows: list[list[float | None]]) -> list[float | None]:
    """Returns the mean accuracy after each task; for joint training, each task's accuracy."""
    return [metrics.mean(row) for row in rows] if len(rows) == len(rows[0]) else rows[-1]


def _draw_curves(axes: Any, curves: Iterable[tuple[str, Any]]) -> None:
    for (label, values), marker in zip(curves, itertools.cycle("os^xvD")):
        tasks, label = np.arange(len(values)) + 1, f" {legible(shortened(label))}"
        axes.plot(tasks, np.array(values, float), marker=marker, ms=4, label=label)
    axes.set(xlabel="Task", ylabel="Accuracy (%)", ylim=(-2, 102), xlim=(0.5, len(tasks) + 0.5))
    axes.grid(alpha=0.3)
    for text in axes.legend(fontsize="small").get_texts():
        text.set_parse_math(False)
    axes.locator_params("x", integer=True, min_n_ticks=1)


def draw_matrix(axes: Any, matrix: np.ndarray) -> None:
    """Draws an accuracy matrix, whose NaNs stay blank."""
    stages, tasks = matrix.shape
    extent = (0.5, tasks + 0.5, stages + 0.5, 0.5)
    image = axes.imshow(matrix, vmin=0, vmax=100, extent=extent, aspect="auto")
    axes.figure.colorbar(image, label="Accuracy (%)")
    axes.set(xlabel="Task evaluated", ylabel="After learning task")
    axes.locator_params(integer=True, min_n_ticks=1)
    if stages != tasks:
        axes.set(yticks=[], ylabel="After joint training")
    style = {"ha": "center", "va": "center", "size": 6 if tasks > 8 else 10}
    for i, j in np.argwhere(~np.isnan(matrix) & (tasks <= 20)):
        color = "black" if matrix[i, j] > 55 else "white"
        axes.text(j + 1, i + 1, f"{matrix[i, j]:.0f}", color=color, **style)
