"""A run's results as text."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ocl_jax import metrics
from ocl_jax._text import counted, printable, shortened
from ocl_jax.data.scenarios.class_splits import split_in_words
from ocl_jax.methods import READOUTS, Readout
from ocl_jax.metrics import Accuracies
from ocl_jax.reporting.stored_results import Results
from ocl_jax.reporting.tables import aligned

# Each figure's heading in a table of many runs, and its name in one run's summary, if it is there.
METRIC_NAMES = {
    "acc": ("ACC", "Final accuracy (ACC)"),
    "pooled_acc": ("ACC of all images", "Final accuracy of all test images"),
    "robust_acc": ("Robust ACC", "Final robust accuracy"),
    "aaa": ("AAA", "Anytime accuracy (AAA)"),
    "pooled_aaa": ("AAA of all images", "Anytime accuracy of all test images"),
    "bwt": ("BWT", "Backward transfer"),
    "gem_bwt": ("GEM's BWT", "Backward transfer, GEM's"),
    "forgetting": ("Forgetting", "Forgetting"),
    "robust_forgetting": ("Robust forgetting", "Forgetting of robustness"),
    "fwt": ("FWT", "Forward transfer"),
    "fwt_before_adaptation": ("FWT before adaptation", "Forward transfer before adaptation"),
    "one_batch_acc": ("After one batch", "Accuracy after one batch"),
    "assignment_precision": ("Proxy precision", "Proxy assignment precision"),
    "open_space_risk": ("Open-space risk", "Open-space risk"),
    "parameters": ("Parameters", ""),
    "step_ms": ("Step time (ms)", ""),
}


def closing_table(results: Results) -> str:
    """Each task's accuracy as the run went on, then the metrics that are defined."""
    before = results["new_task_accuracy"]["before_training"]
    stages = zip(before, just_learned(results), results["accuracy_matrix"][-1], strict=True)
    names = results["task_names"] or map(", ".join, results["task_classes"])
    table = [["Task", "Before", "Learned", "Final", "" if results["task_names"] else "Classes"]]
    for task, (values, name) in enumerate(zip(stages, names, strict=True), 1):
        table.append([str(task), *map(_cell, values), shortened(name)])
    lines = [title(results), "", *aligned(table, left=(4,))]
    if matrices := results["matrices"]:
        named = titles(results)
        ordered = sorted(
            matrices, key=lambda name: (name.startswith("robust_"), [*named].index(name))
        )
        rows = [(named[name], matrices[name][-1]) for name in ordered]
        lines += ["", *task_table("After the last task", rows)]
    values = results["metrics"] | (
        {} if has_unequal_tasks(results) else {"pooled_acc": None, "pooled_aaa": None}
    )
    known = ((name, values.get(key)) for key, (_, name) in METRIC_NAMES.items())
    lines += ["", *aligned((name, _cell(value)) for name, value in known if value is not None)]
    if used := results["beyond_protocol"]:
        lines += ["", f"Beyond the protocol, it uses {'; '.join(used)}."]
    if threat := results["threat_model"]:
        adapted = [r for name, r in READOUTS.items() if f"robust_{name}_transfer" in matrices]
        lines += ["", threat_line(threat, adapted)]
    return "\n".join(lines)


def task_table(corner: str, rows: Sequence[tuple[str, Accuracies]]) -> list[str]:
    """The lines of a table with each row's name and mean, and then its value for each task."""
    tasks = [f"T{task + 1}" for task in range(len(rows[0][1]))]
    body = ([name, *map(_cell, (metrics.mean(row), *row))] for name, row in rows)
    return aligned([[corner, "Mean", *tasks], *body])


def threat_line(threat: Mapping[str, Any], attacked: Iterable[Readout]) -> str:
    """Returns the threat model in words, to stand beside these readouts' robust accuracies."""
    adaptive = (
        f"The adaptive attack on {printable(r.title)} adds {r.adaptive_attack.summary}, "
        f"each with {threat['apgd_steps']} steps."
        for r in attacked
        if r.adaptive_attack
    )
    line = f"Threat model: {threat['statement']}; {sum(threat['images']):,} images."
    return "\n".join([line, *adaptive])


def matrix_titles(readouts: Mapping[str, Readout]) -> dict[str, str]:
    """What tables call each matrix that these readouts can have, by its key in the results."""
    named = {}
    for name, readout in readouts.items():
        named[name] = title = readout.title or name
        transfer = f"Robust: {title}" + (", head attack only" if readout.surrogate else "")
        named[f"robust_{name}"] = transfer
        if readout.adaptive_attack:
            named[f"robust_{name}"] = f"Robust: {title}, adaptive attack"
            named[f"robust_{name}_transfer"] = transfer
    return named


def titles(*runs: Results) -> dict[str, str]:
    """The `matrix_titles` of our readouts, and those that some runs stored of others."""
    named = matrix_titles(READOUTS)
    for results in runs:
        stored = results["titles"]
        for name in (results["main_readout"], *results["matrices"]):
            named.setdefault(name, str(stored.get(name, name.replace("robust_", "Robust: ", 1))))
    return named


def heading(metric: str, runs: Sequence[Results]) -> str:
    """The heading of a metric's column. `NAME_acc` is the accuracy of the matrix `NAME`."""
    matrix, is_of_task, task = metric.rpartition("task_")
    if is_of_task and task.isdecimal():
        return f"{heading(matrix + 'acc', runs)}, T{task}" if matrix else f"T{task}"
    return METRIC_NAMES.get(metric, [titles(*runs).get(metric.removesuffix("_acc"), metric)])[0]


def scenario_in_words(config: Mapping[str, Any]) -> list[str]:
    """The setting of a flat config, and what sets its scenario apart, other than its counts."""
    setting = "Class-IL" if config["setting"] == "class_il" else "Task-IL"
    own, blur = config.get("scenario.name", "usual"), config.get("data.blur")
    return [
        "Domain-IL" if config.get("data.domains") else setting,
        *([] if own == "usual" else [f"the scenario {own}"]),
        *([f"{100 * blur:g}% blurred"] if blur else []),
    ]


def has_unequal_tasks(results: Results) -> bool:
    """Whether the mean over the tasks would weigh some classes more than others."""
    return len(set(map(len, results["task_classes"]))) > 1


def just_learned(results: Results) -> list[float | None]:
    """Returns each task's accuracy just after it was learned."""
    matrix = results["accuracy_matrix"]
    tasks = len(matrix[0])
    return [matrix[i][i] if len(matrix) == tasks else None for i in range(tasks)]


def title(results: Results) -> str:
    """What was run, on which data, and any caveat on a line of its own."""
    config = results["config"]
    data, own = config["data"], config.get("scenario", {}).get("name", "usual")
    flat = {"setting": config["setting"], "scenario.name": own} | {
        f"data.{k}": data[k] for k in data
    }
    pool = results["data"].get("pool")
    source = "" if pool in (None, data["name"]) else f"unlabeled images from {pool}, "
    readout = results["main_readout"]
    method = config["method"]["name"]
    method += "" if readout in ("primary", method) else f" ({titles(results)[readout]})"
    for group in ("adapter", "add_on"):
        if (part := config.get(group, {}).get("name", "none")) != "none":
            method += f" with {part}"
    split = (
        split_in_words(data) if own == "usual" else counted(len(results["task_classes"]), "task")
    )
    line = (
        f"{method} on {data['name']}, {split}, {', '.join(scenario_in_words(flat))}, "
        f"{100 * data['label_fraction']:g}% labels, {source}seed {config['seed']}, "
        f"{data['evaluate_on']} images"
    )
    return "\n".join(filter(None, [printable(line), results["caveat"]]))


def _cell(value: float | None) -> str:
    return "-" if value is None else f"{value:z.1f}"
