"""A run's results for the eye: the closing table, and a picture."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ocl_jax import metrics
from ocl_jax.training.record import Accuracies
from ocl_jax.training.results import Results

_METRIC_NAMES = {
    "acc": "Final accuracy (ACC)",
    "robust_acc": "Final robust accuracy",
    "aaa": "Anytime accuracy (AAA)",
    "bwt": "Backward transfer",
    "gem_bwt": "Backward transfer, GEM's",
    "forgetting": "Forgetting",
    "robust_forgetting": "Forgetting of robustness",
    "fwt": "Forward transfer",
    "fwt_before_adaptation": "Forward transfer before adaptation",
    "one_batch_acc": "Accuracy after one batch",
    "assignment_precision": "Proxy assignment precision",
    "open_space_risk": "Open-space risk",
}
_MATRIX_NAMES = {
    "primary": "Primary head",
    "auxiliary": "Auxiliary head",
    "cem": "CEM",
    "il2m": "Primary head + IL2M",
    "auxiliary_il2m": "Auxiliary head + IL2M",
    "class_means": "Nearest class mean",
    "robust_cem": "Robust: CEM, adaptive attack",
    "robust_cem_transfer": "Robust: CEM, head attack only",
}
_CLASSES_WIDTH = 50


def closing_table(results: Results) -> str:
    """Each task's accuracy as the run went on, then the metrics that are defined."""
    lines = [title(results), "", "Task  Before  Learned   Final  Classes"]
    before = results["new_task_accuracy"]["before_training"]
    for task, (learned, names) in enumerate(
        zip(_learned(results), results["task_classes"], strict=True)
    ):
        classes = "".join(c if c.isprintable() else "?" for c in ", ".join(names))
        if len(classes) > _CLASSES_WIDTH:
            classes = classes[: _CLASSES_WIDTH - 3] + "..."
        cells = [_cell(v) for v in (before[task], learned, results["accuracy_matrix"][-1][task])]
        lines.append(f"{task + 1:>4}  {cells[0]:>6}  {cells[1]:>7}  {cells[2]:>6}  {classes}")
    if matrices := results.get("matrices"):
        rows = {_matrix_name(name): matrices[name][-1] for name in sorted(matrices, key=_place)}
        lines += ["", *task_table("After the last task", rows)]
    lines.append("")
    for key, name in _METRIC_NAMES.items():
        if results["metrics"].get(key) is not None:
            lines.append(f"{name:<35}{_cell(results['metrics'][key]):>6}")
    if used := results.get("beyond_protocol"):
        lines += ["", f"Beyond the protocol, it uses {'; '.join(used)}."]
    if threat := results.get("threat_model"):
        lines += ["", threat_line(threat, bool(results["cem_attack"]))]
    return "\n".join(lines)


def task_table(heading: str, rows: Mapping[str, Accuracies]) -> list[str]:
    """The lines of a table with each row's mean, and then its value for each task."""
    width, tasks = max(map(len, [heading, *rows])), len(next(iter(rows.values())))
    table = {heading: ["Mean", *(f"T{task + 1}" for task in range(tasks))]}
    table |= {name: [_cell(v) for v in (metrics.mean(row), *row)] for name, row in rows.items()}
    return [name.ljust(width) + "".join(f"{c:>7}" for c in cells) for name, cells in table.items()]


def threat_line(threat: Mapping[str, Any], with_cem: bool) -> str:
    """What belongs beside any robust accuracy."""
    line = f"Threat model: {threat['statement']}; {sum(threat['images']):,} images."
    adaptive = (
        "\nThe adaptive attack on CEM adds APGD within each task and on the vote, and a random "
        f"search, each with {threat['apgd_steps']} steps."
    )
    return line + adaptive * with_cem


def readout_name(name: str) -> str:
    """A readout's name for people."""
    return _MATRIX_NAMES.get(name, name)


def _matrix_name(name: str) -> str:
    if name.startswith("robust_") and name not in _MATRIX_NAMES:
        return f"Robust: {readout_name(name.removeprefix('robust_'))}"
    return readout_name(name)


def _place(name: str) -> tuple[bool, int]:
    readout = name.removeprefix("robust_").removesuffix("_transfer")
    return name.startswith("robust_"), [*_MATRIX_NAMES, readout].index(readout)


def save_picture(results: Results, path: Path) -> None:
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
            "Newest task": _learned(results),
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


def _learned(results: Results) -> list[float | None]:
    matrix = results["accuracy_matrix"]
    tasks = len(matrix[0])
    return [matrix[i][i] if len(matrix) == tasks else None for i in range(tasks)]


def title(results: Results) -> str:
    """What was run, on which data, and any caveat on a line of its own."""
    config = results["config"]
    data, setting = config["data"], "Class-IL" if config["setting"] == "class_il" else "Task-IL"
    pool = results["data"].get("pool")
    source = "" if pool in (None, data["name"]) else f"unlabeled images from {pool}, "
    readout = results.get("main_readout", "primary")
    method = config["method"]["name"]
    method += "" if readout in ("primary", method) else f" ({readout_name(readout)})"
    if (add_on := config.get("add_on", {}).get("name", "none")) != "none":
        method += f" with {add_on}"
    line = (
        f"{method} on {data['name']}, {setting}, "
        f"{100 * data['label_fraction']:g}% labels, {source}seed {config['seed']}, "
        f"{data['evaluate_on']} images"
    )
    return "\n".join(filter(None, [line, results.get("caveat")]))


def _cell(value: float | None) -> str:
    return "-" if value is None else f"{value:.1f}"
