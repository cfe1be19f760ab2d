"""Finds results on disk, and groups those that differ only in their seed."""

import dataclasses
import logging
import math
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ocl_jax._text import counted, printable
from ocl_jax.errors import UserError
from ocl_jax.experiments import flat_configs, names
from ocl_jax.experiments.study import Setup
from ocl_jax.reporting import stored_results
from ocl_jax.reporting.stored_results import Results
from ocl_jax.training.workdir import DIVERGED, identity

_RESULT_NAME = re.compile(rf"(results|seed\d+)\.json|{DIVERGED}")
_NOT_SEARCHED = ("checkpoints", "tensorboard", "evaluations", "queries")
_LARGEST_BYTES = 64 * 2**20
_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Run:
    """A finished run.

    Attributes:
        path: Its file.
        results: The file's content.
        figures: Its metrics, `parameters`, `step_ms`, and each task's final accuracy: `task_N`,
            `robust_task_N`, and `NAME_task_N` for each further matrix.
        matrices: Each accuracy matrix with NaN for what was not measured; the main one under "".
        one_batch: Each task's accuracy after its first step.
        budget: `minutes`, and if known `core_minutes`, the parts of those that are
            `compile_minutes` and `compile_core_minutes`, `peak_gb` and `stored_mb`.
        hardware: Where it ran, in words.
        beyond_protocol: What its method disclosed; None in a result without that list.
    """

    path: Path
    results: Results
    figures: dict[str, float]
    matrices: dict[str, np.ndarray]
    one_batch: np.ndarray
    budget: dict[str, float]
    hardware: str
    beyond_protocol: tuple[str, ...] | None

    def figure(self, metric: str, readout: str = "") -> float | None:
        """Returns one of the run's metrics. For other readouts than the main, only accuracies."""
        if not readout:
            return self.figures.get(metric)
        if metric.startswith("robust_"):
            return self.figures.get(metric.replace("robust", f"robust_{readout}", 1))
        return self.figures.get(f"{readout.removesuffix('_transfer')}_{metric}")


@dataclasses.dataclass(frozen=True)
class Group:
    """The runs of one config on the same data and code, by seed, and the seeds that diverged."""

    fields: flat_configs.FlatConfig
    fingerprints: tuple[tuple[str, str], ...]
    runs: dict[int, Run]
    diverged: set[int]

    @property
    def code(self) -> str:
        """The digest of the user's own code in the runs; empty if there is none."""
        return str(dict(self.fingerprints).get("code", ""))


def collect(places: Iterable[Path], seeds: Sequence[int] = ()) -> tuple[list[Group], int]:
    """Reads the results in some places, of these seeds or all, and counts the unreadable files."""
    groups: dict[Any, Group] = {}
    unread = 0
    for path in dict.fromkeys(path for place in places for path in _result_files(place)):
        try:
            group = _read(path)
        except UserError as error:
            _log.warning("Left out: %s", printable(str(error)))
            unread += 1
            continue
        if seeds and {*group.runs, *group.diverged}.isdisjoint(seeds):
            continue
        key = frozenset(group.fields.items()), group.fingerprints
        merged = groups.setdefault(key, group)
        for seed, run in group.runs.items():
            first = merged.runs.setdefault(seed, run)
            if first.results["metrics"] != run.results["metrics"]:
                _log.warning("Left out: %s has the config and the seed of %s", path, first.path)
        merged.diverged.update(group.diverged)
        merged.diverged.difference_update(merged.runs)
    return list(groups.values()), unread


def matching(groups: Sequence[Group], setup: Setup) -> list[Group]:
    """Returns the groups of a config with its present code: one, unless its data has changed."""
    found = [group for group in groups if setup.fields.items() <= group.fields.items()]
    current = [group for group in found if group.code == setup.code]
    if found and not current:
        _log.warning("Left out: the runs of %s from before its code changed", printable(setup.spec))
    return current


def _result_files(place: Path) -> Iterator[Path]:
    if not place.exists():
        raise UserError(f"there is no file or folder {place}")
    if not place.is_dir():
        yield place
    for folder, inner, files in os.walk(place, onerror=_cannot_list if place.is_dir() else None):
        inner[:] = sorted(n for n in inner if not n.startswith(".") and n not in _NOT_SEARCHED)
        yield from (Path(folder, name) for name in sorted(files) if _RESULT_NAME.fullmatch(name))


def _cannot_list(error: OSError) -> None:
    _log.warning("Left out: %s: %s", error.filename, error.strerror)


def _read(path: Path) -> Group:
    try:
        if not path.is_file() or path.stat().st_size > _LARGEST_BYTES:
            raise UserError(f"{path} is not a file of at most {_LARGEST_BYTES >> 20} MB")
        if path.name == DIVERGED:
            stored, run = identity(path.parent), None
            config, marks = stored["config"], stored["fingerprints"]
        else:
            run = _run(path, stored_results.read(path))
            config, marks = run.results["config"], run.results["data"]["fingerprints"]
        own, fingerprints = flat_configs.of_result(config), tuple(sorted(marks.items()))
        hash((frozenset(own.items()), fingerprints, names.heading(own)))
        if not isinstance(config["method"]["name"], str) or not isinstance(
            own["data.num_tasks"], int
        ):
            raise TypeError
        seed = int(config["seed"])
        return Group(own, fingerprints, {seed: run} if run else {}, set() if run else {seed})
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}") from error
    except KeyError as error:
        raise UserError(f"{path} is damaged: it lacks {error}") from error
    except (TypeError, ValueError, AttributeError, IndexError, ArithmeticError) as error:
        raise UserError(f"{path} is damaged: a value has the wrong type") from error


def _run(path: Path, results: Results) -> Run:
    named = {"": results["accuracy_matrix"], **results["matrices"]}
    matrices = {name: np.array(rows, float) for name, rows in named.items()}
    main = f"robust_{results['main_readout']}"
    by_task = matrices | ({"robust": matrices[main]} if main in matrices else {})
    seconds, device = results["seconds"], results["device"]
    training = seconds.get("training", 0) - seconds.get("compilation_in_training", 0)
    figures = {
        **results["metrics"],
        "parameters": results["parameters"],
        "step_ms": 1000 * training / max(results["steps"], 1),
        **{
            f"{name}_task_{i + 1}".lstrip("_"): value
            for name, matrix in by_task.items()
            for i, value in enumerate(matrix[-1])
        },
    }
    if not (isinstance(figures["acc"], int | float) and 0 <= figures["acc"] <= 100):
        raise UserError(f"{path} is damaged: its acc is not a percentage")
    if any(m.shape[1:] != (len(results["task_classes"]),) for m in matrices.values()):
        raise UserError(f"{path} is damaged: a matrix does not fit its tasks")
    peak, stored = results["peak_bytes"], results["stored_bytes"]
    on_cpu = device["platform"] == "cpu"
    budget = {
        "minutes": seconds["total"] / 60,
        "compile_minutes": seconds.get("compilation", math.nan) / 60,
        "core_minutes": seconds.get("cpu", math.nan) / 60 if on_cpu else None,
        "compile_core_minutes": seconds.get("compilation_cpu", math.nan) / 60 if on_cpu else None,
        "peak_gb": (peak.get("device") or peak.get("host") or math.nan) / 1e9,
        "stored_mb": sum(stored.values()) / 1e6 if stored else None,
    }
    count, kind = (device["cpu_cores"], "CPU core") if on_cpu else (device["count"], device["kind"])
    hardware = f"{counted(count, kind, '' if on_cpu else kind)}, JAX {results['versions']['jax']}"
    one_batch = np.array(results["new_task_accuracy"]["after_one_batch"], float)
    used = (
        tuple(map(str, results["beyond_protocol"]))
        if results["beyond_protocol"] is not None
        else None
    )
    return Run(
        path, results, _finite(figures), matrices, one_batch, _finite(budget), hardware, used
    )


def _finite(values: dict[str, Any]) -> dict[str, float]:
    return {k: float(v) for k, v in values.items() if v is not None and math.isfinite(v)}
