"""`results.json`, from which every table and picture is made. `docs/runs.md` has its format."""

import importlib.metadata
import platform
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

import ocl_jax
from ocl_jax import metrics
from ocl_jax._arrays import array_bytes
from ocl_jax._backend import usable_cores
from ocl_jax._source import source_id
from ocl_jax.configuration.blueprint import Blueprint
from ocl_jax.data import ImageSet, TaskData
from ocl_jax.data.scenarios.scenario import Scenario, evaluated, task_sizes
from ocl_jax.evaluation.clean import Evaluation
from ocl_jax.evaluation.robustness import samples
from ocl_jax.methods import OfflineMethod, State
from ocl_jax.methods.base import ANNEALING_DISCLOSURE
from ocl_jax.methods.readouts import readouts_of
from ocl_jax.metrics import Accuracies
from ocl_jax.reporting.stored_results import FORMAT_VERSION, Results
from ocl_jax.reporting.summary import matrix_titles
from ocl_jax.training import devices
from ocl_jax.training.record import Record

_SOURCE = source_id()[:12]  # Now, since the files may be edited while a run goes on.
_MOST_CONFUSED = 1000  # Classes. The confusion matrix of more would swell the file.


def make_results(
    blueprint: Blueprint, record: Record, state: State, last: Sequence[Evaluation]
) -> Results:
    """The results of a finished run, given each task's `last` evaluation."""
    scenario = blueprint.scenario
    count = len(scenario.tasks)

    def row(values: Accuracies) -> Accuracies:
        return [None if v is None else round(v, 4) for v in values] + [None] * (count - len(values))

    named = matrix_titles(readouts_of(blueprint.method))
    results: Results = {
        "format_version": FORMAT_VERSION,
        "config": blueprint.spec.stored(),
        "caveat": _caveat(blueprint),
        "beyond_protocol": _disclosures(blueprint, state),
        "data": {
            "fingerprints": blueprint.fingerprints,
            "pool": _pool_name(blueprint),
            "labeled_images": [len(data.labeled) for data in scenario.tasks],
            "unlabeled_images": unlabeled_images(scenario),
            "evaluated_images": [len(images) for images in evaluated(scenario)],
        },
        "task_classes": [class_names_of(scenario, data) for data in scenario.tasks],
        "task_names": list(map(str, scenario.task_names[:count])),
        "scenario": outline(scenario),
        "accuracy_matrix": [row(values) for values in record.matrix],
        "main_readout": blueprint.main_readout,
        "matrices": {name: [row(v) for v in rows] for name, rows in record.matrices.items()},
        "titles": {k: named[k] for k in (blueprint.main_readout, *record.matrices)},
        "threat_model": threat_model(blueprint) if blueprint.spec.attack.names else None,
        "cem_attack": {name: row(values) for name, values in record.cem_attack.items()},
        "new_task_accuracy": {
            name: row(getattr(record, name))
            for name in ("untrained", "before_adaptation", "before_training", "after_one_batch")
        },
        "task_figures": record.task_figures,
        **_by_class(scenario, last),
    }
    apart: Any = dict.fromkeys(("step", "params", "batch_stats", "opt_state", "memory"))
    extras = state.replace(**apart, average=state.average and state.average.trained)
    return results | {
        "metrics": _metrics(results, record.open_space_risk),
        "parameters": sum(x.size for x in jax.tree.leaves(state.params)),
        "steps": int(state.step),
        "seconds": {name: round(seconds, 1) for name, seconds in record.seconds.items()},
        "peak_bytes": peak_bytes(),
        "stored_bytes": {"memory": array_bytes(state.memory), "extras": array_bytes(extras)},
        **machine(),
    }


def outline(scenario: Scenario) -> dict[str, Any]:
    """What it takes to build a run's method and use it, without the run's data."""
    return {
        "class_names": list(scenario.class_names),
        "task_sizes": list(task_sizes(scenario)),
        "taught": [np.flatnonzero(data.task.current).tolist() for data in scenario.tasks],
        "image_shape": list(scenario.labeled[0].image_shape),
    }


def class_names_of(scenario: Scenario, data: TaskData) -> list[str]:
    """A task's classes. Where classes recur, those that it tests."""
    tested = np.unique(scenario.test[int(data.task.index)].labels)
    own = np.flatnonzero(data.task.current) if data.recurring is None else tested
    return [scenario.class_names[int(c)] for c in own]


def threat_model(blueprint: Blueprint) -> dict[str, Any]:
    """The run's attacks, and how many images of each task they are run on."""
    sizes = [len(images) for images in samples(blueprint.scenario, blueprint.spec.attack)]
    return blueprint.spec.attack.threat_model() | {"images": sizes}


def machine() -> dict[str, Any]:
    """The `device` and the `versions` of this process."""
    device = jax.devices()[0]
    counts = {"count": devices.count(), "hosts": jax.process_count(), "cpu_cores": usable_cores()}
    return {
        "device": {"platform": device.platform, "kind": device.device_kind, **counts},
        "versions": {
            "ocl_jax": ocl_jax.__version__,
            "source": _SOURCE,
            "python": platform.python_version(),
            **{name: importlib.metadata.version(name) for name in ("jax", "flax", "optax")},
        },
    }


def peak_bytes() -> dict[str, int | None]:
    """The most memory that this process has held on the `host`, and on its first `device`."""
    # Linux's `getrusage` would report the parent's peak, if that is higher.
    status = Path("/proc/self/status")
    found = re.search(r"VmHWM:\s*(\d+) kB", status.read_text()) if status.exists() else None
    device = jax.local_devices()[0].memory_stats() or {}
    host = 1024 * int(found[1]) if found else None
    return {"host": host, "device": device.get("peak_bytes_in_use")}


def _caveat(blueprint: Blueprint) -> str | None:
    """What a reader must know before holding a run's figures against a paper's."""
    spec, pool = blueprint.spec, _pool_name(blueprint)
    untested = [i + 1 for i, images in enumerate(evaluated(blueprint.scenario)) if not len(images)]
    is_real = spec.preset != "digits"
    caveats = {
        "A demonstration, not comparable with the paper.": not is_real,
        "Not the paper's network.": is_real and spec.names["model"] == "fast",
        "A short schedule, with Muon.": spec.preset == "fast",
        "The other CIFAR stands in for the paper's pool of 80 million images.": (
            isinstance(blueprint.method, OfflineMethod)
            and {spec.data.name, pool} == {"cifar10", "cifar100"}
        ),
        **{f"Task {n} has no test images, and is left out of the means.": True for n in untested},
    }
    return " ".join(text for text, applies in caveats.items() if applies) or None


def _by_class(scenario: Scenario, last: Sequence[Evaluation]) -> Results:
    seen = np.flatnonzero(scenario.tasks[-1].task.seen)
    labels = np.concatenate([images.labels for images in evaluated(scenario)])
    predicted = np.concatenate([one.predicted for one in last])
    rows, columns = np.searchsorted(seen, labels), np.searchsorted(seen, predicted)
    totals, right = (np.bincount(x, minlength=len(seen)) for x in (rows, rows[rows == columns]))
    matrix = None
    if len(seen) <= _MOST_CONFUSED:
        cells = np.bincount(rows * len(seen) + columns, minlength=len(seen) ** 2)
        matrix = cells.reshape(len(seen), -1).tolist()
    shares = zip(right.tolist(), totals.tolist(), strict=True)
    return {
        "class_names": [scenario.class_names[int(c)] for c in seen],
        "class_accuracy": [round(100 * hits / n, 4) if n else None for hits, n in shares],
        "confusion_matrix": matrix,
    }


def unlabeled_images(scenario: Scenario) -> int:
    """How many the tasks that are learned have in all."""
    if isinstance(scenario.unlabeled, ImageSet):
        return len(scenario.unlabeled)
    return sum(len(data.pool) for data in scenario.tasks)


def _disclosures(blueprint: Blueprint, state: State) -> list[str]:
    used = blueprint.method.disclosures()
    if ANNEALING_DISCLOSURE in used and not _changes_its_rate(blueprint, state):
        used = [one for one in used if one != ANNEALING_DISCLOSURE]
    return [*used, "a pretrained backbone"] if "backbone" in blueprint.fingerprints else used


def _changes_its_rate(blueprint: Blueprint, state: State) -> bool:
    """A method may have no phases, or phases that pay no heed to `annealing`."""
    return any(
        np.ptp(phase.learning_rates(np.linspace(0, phase.epochs, 100, endpoint=False))) > 0
        for data in blueprint.stages
        for phase in blueprint.method.phases(state, data)
    )


def _pool_name(blueprint: Blueprint) -> str | None:
    data, method = blueprint.spec.data, blueprint.method
    if not ((method.uses_unlabeled or method.add_on) and unlabeled_images(blueprint.scenario)):
        return None
    own = [data.name] if data.unlabeled == "mixed" or not data.external_name else []
    return " and ".join(filter(None, [*own, data.external_name]))


def _pooled_over_the_stages(matrix: Sequence[Accuracies], sizes: Sequence[int]) -> float | None:
    """The field's average incremental accuracy, in which every test image counts alike."""
    if len(matrix) < len(sizes):  # Joint training has one stage.
        return None
    return metrics.mean([metrics.pooled_accuracy([row], sizes) for row in matrix])


def _metrics(results: Results, open_space_risk: float | None) -> dict[str, float | None]:
    matrix, new = results["accuracy_matrix"], results["new_task_accuracy"]
    values = {
        "acc": metrics.final_accuracy(matrix),
        "pooled_acc": metrics.pooled_accuracy(matrix, results["data"]["evaluated_images"]),
        "aaa": metrics.anytime_accuracy(matrix),
        "pooled_aaa": _pooled_over_the_stages(matrix, results["data"]["evaluated_images"]),
        "bwt": metrics.backward_transfer(matrix),
        "gem_bwt": metrics.gem_backward_transfer(matrix),
        "forgetting": metrics.forgetting(matrix),
        "fwt": metrics.forward_transfer(new["before_training"], new["untrained"]),
        "fwt_before_adaptation": metrics.forward_transfer(
            new["before_adaptation"], new["untrained"]
        ),
        "one_batch_acc": metrics.mean(new["after_one_batch"][1:]),
        "assignment_precision": metrics.mean(
            [figures.get("assignment_precision") for figures in results["task_figures"]]
        ),
        "open_space_risk": open_space_risk,
    }
    for name, rows in results["matrices"].items():
        values[f"{name}_acc"] = metrics.final_accuracy(rows)
    robust = results["matrices"].get(f"robust_{results['main_readout']}", [[None]])
    values["robust_acc"] = metrics.final_accuracy(robust)
    values["robust_forgetting"] = metrics.forgetting(robust)
    return {name: None if value is None else round(value, 4) for name, value in values.items()}
