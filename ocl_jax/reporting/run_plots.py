"""A run's results as a picture."""

from pathlib import Path
from typing import Any

import numpy as np

from ocl_jax import metrics
from ocl_jax.reporting.summary import Results, just_learned, title


def save(results: Results, path: Path) -> None:
    """Draws the accuracy matrix beside the accuracy curves."""
    # Imported late because it is slow; a bare `Figure` needs no display.
    from matplotlib.figure import Figure

    matrix = np.array(results["accuracy_matrix"], float)
    stages, tasks = matrix.shape
    figure = Figure(figsize=(11, 4.6), layout="constrained")
    figure.suptitle(title(results), parse_math=False)
    left, right = figure.subplots(1, 2)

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
        means = [metrics.mean(row) for row in robust]
        curves["Under attack"] = means if stages == tasks else robust[-1]
    for (label, values), marker in zip(curves.items(), "os^xv", strict=False):
        right.plot(np.arange(tasks) + 1, np.array(values, float), marker=marker, ms=4, label=label)
    right.set(xlabel="Task", ylabel="Accuracy (%)", ylim=(-2, 102), xlim=(0.5, tasks + 0.5))
    right.grid(alpha=0.3)
    right.legend(fontsize="small")
    right.locator_params("x", integer=True, min_n_ticks=1)
    figure.savefig(path, dpi=130)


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
