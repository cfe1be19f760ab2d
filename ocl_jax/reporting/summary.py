"""A run's results as text."""

from collections.abc import Mapping
from typing import Any

from ocl_jax import metrics
from ocl_jax._text import shortened
from ocl_jax.data.scenarios.class_splits import split_in_words
from ocl_jax.metrics import Accuracies
from ocl_jax.reporting.tables import aligned

Results = dict[str, Any]
"""The content of a `results.json`."""

# Each figure's heading in a table of many runs, and its name in one run's summary, if it is there.
METRIC_NAMES = {
    "acc": ("ACC", "Final accuracy (ACC)"),
    "robust_acc": ("Robust", "Final robust accuracy"),
    "aaa": ("AAA", "Anytime accuracy (AAA)"),
    "bwt": ("BWT", "Backward transfer"),
    "gem_bwt": ("GEM's BWT", "Backward transfer, GEM's"),
    "forgetting": ("Forgetting", "Forgetting"),
    "robust_forgetting": ("Robust forgetting", "Forgetting of robustness"),
    "fwt": ("FWT", "Forward transfer"),
    "fwt_before_adaptation": ("FWT before adaptation", "Forward transfer before adaptation"),
    "one_batch_acc": ("After one batch", "Accuracy after one batch"),
    "assignment_precision": ("Precision", "Proxy assignment precision"),
    "open_space_risk": ("Open-space risk", "Open-space risk"),
    "parameters": ("Parameters", ""),
    "step_ms": ("ms a step", ""),
}
_MATRIX_NAMES = {
    "primary": "Primary head",
    "auxiliary": "Auxiliary head",
    "cem": "CEM",
    "il2m": "Primary head + IL2M",
    "auxiliary_il2m": "Auxiliary head + IL2M",
    "class_means": "Nearest class mean",
    "discriminant": "Discriminant",
    "robust_cem": "Robust: CEM, adaptive attack",
    "robust_cem_transfer": "Robust: CEM, head attack only",
}


def closing_table(results: Results) -> str:
    """Each task's accuracy as the run went on, then the metrics that are defined."""
    before = results["new_task_accuracy"]["before_training"]
    stages = zip(before, just_learned(results), results["accuracy_matrix"][-1], strict=True)
    table = [["Task", "Before", "Learned", "Final", "Classes"]]
    for task, (values, names) in enumerate(zip(stages, results["task_classes"], strict=True), 1):
        table.append([str(task), *map(_cell, values), shortened(", ".join(names))])
    lines = [title(results), "", *aligned(table, left=(4,))]
    if matrices := results.get("matrices"):
        rows = {_matrix_name(name): matrices[name][-1] for name in sorted(matrices, key=_place)}
        lines += ["", *task_table("After the last task", rows)]
    known = ((name, results["metrics"].get(key)) for key, (_, name) in METRIC_NAMES.items())
    lines += ["", *aligned((name, _cell(value)) for name, value in known if value is not None)]
    if used := results.get("beyond_protocol"):
        lines += ["", f"Beyond the protocol, it uses {'; '.join(used)}."]
    if threat := results.get("threat_model"):
        lines += ["", threat_line(threat, bool(results["cem_attack"]))]
    return "\n".join(lines)


def task_table(corner: str, rows: Mapping[str, Accuracies]) -> list[str]:
    """The lines of a table with each row's mean, and then its value for each task."""
    tasks = [f"T{task + 1}" for task in range(len(next(iter(rows.values()))))]
    body = ([name, *map(_cell, (metrics.mean(row), *row))] for name, row in rows.items())
    return aligned([[corner, "Mean", *tasks], *body])


def threat_line(threat: Mapping[str, Any], with_cem: bool) -> str:
    """What belongs beside any robust accuracy."""
    line = f"Threat model: {threat['statement']}; {sum(threat['images']):,} images."
    adaptive = (
        "\nThe adaptive attack on CEM adds APGD within each task and on the vote, and a random "
        f"search, each with {threat['apgd_steps']} steps."
    )
    return line + adaptive if with_cem else line


def readout_name(name: str) -> str:
    """A readout's name for people."""
    return _MATRIX_NAMES.get(name, name)


def heading(metric: str) -> str:
    """The heading of a metric's column. `NAME_acc` is the accuracy of the matrix `NAME`."""
    return METRIC_NAMES.get(metric, [_matrix_name(metric.removesuffix("_acc"))])[0]


def _matrix_name(name: str) -> str:
    if name.startswith("robust_") and name not in _MATRIX_NAMES:
        return f"Robust: {readout_name(name.removeprefix('robust_'))}"
    return readout_name(name)


def _place(name: str) -> tuple[bool, int]:
    readout = name.removeprefix("robust_").removesuffix("_transfer")
    return name.startswith("robust_"), [*_MATRIX_NAMES, readout].index(readout)


def just_learned(results: Results) -> list[float | None]:
    """Each task's accuracy at its own end."""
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
    split = split_in_words(data["num_tasks"], data["classes_per_task"])
    line = (
        f"{method} on {data['name']}, {split}, {setting}, "
        f"{100 * data['label_fraction']:g}% labels, {source}seed {config['seed']}, "
        f"{data['evaluate_on']} images"
    )
    return "\n".join(filter(None, [line, results.get("caveat")]))


def _cell(value: float | None) -> str:
    return "-" if value is None else f"{value:z.1f}"
