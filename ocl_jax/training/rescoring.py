"""Scores a finished run again, from its work folder. `docs/robustness.md` has the stored format."""

import dataclasses
import functools
import hashlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax

from ocl_jax import _formats, metrics
from ocl_jax._keys import Purpose, key_for
from ocl_jax._options import suggestion
from ocl_jax.configuration import config as configs
from ocl_jax.configuration.blueprint import Blueprint, build_blueprint
from ocl_jax.errors import DamagedError, UserError
from ocl_jax.evaluation import robustness
from ocl_jax.evaluation.threat import ATTACKS, AttackOptions
from ocl_jax.methods import State
from ocl_jax.methods.readouts import all_readouts
from ocl_jax.reporting import summary
from ocl_jax.training import devices, results, workdir
from ocl_jax.training.checkpoints import Checkpoints

FORMAT_VERSION = 1

_STAGES = {
    "transfer": "after the attacks on the heads",
    "block": "then within each task",
    "vote": "then on the vote",
    "search": "then without gradients",
    "worst": "adaptive, the worst case",
    "lost_to_vote": "share lost to a wrong vote",
    "lost_to_block": "share lost within the task",
}


def rescore(
    folder: Path,
    attack: Mapping[str, Any],
    *,
    readouts: Sequence[str] = (),
    seed: int = 0,
    data_path: str = "",
    progress: bool = True,
) -> dict[str, Any]:
    """Scores the last checkpoint of a finished run, clean and under attack.

    Args:
        folder: The run's work folder.
        attack: Fields of `AttackOptions`. The others are the run's own, with PGD if it had none.
        readouts: What to score; by default the main readout, the heads and CEM.
        seed: For the attacks' random starts.
        data_path: Where the run's data is now, if it has moved.
        progress: Show progress bars, in a terminal.
    """
    blueprint, state = open_run(folder, attack, data_path)
    benchmark, options = blueprint.benchmark, blueprint.attack
    title = summary.title(workdir.read_results(folder))
    names = _choose_readouts(blueprint, state, readouts)
    key, learned = key_for(seed, Purpose.ATTACK), len(benchmark.tasks)
    with devices.in_use():
        figures = robustness.robust_accuracy(
            key, blueprint.method, devices.put(state), benchmark, learned, names, options, progress
        )
    return {
        "format_version": FORMAT_VERSION,
        "run": title,
        "seed": seed,
        "threat_model": results.threat_model(blueprint) if options.names else None,
        "images": [len(images) for images in robustness.samples(benchmark, options)],
        "accuracy": {
            name: {figure: metrics.mean(row) for figure, row in rows.items()}
            for name, rows in figures.items()
        },
        "task_accuracy": figures,
        **results.machine(),
    }


def open_run(
    folder: Path, attack: Mapping[str, Any], data_path: str = ""
) -> tuple[Blueprint, State]:
    """A finished run's blueprint, without its pool, and its last state. See `rescore`."""
    stored = _identity_of_finished(folder)
    config = configs.complete(stored["config"])
    if config["attack"]["attacks"] == "none":
        config["attack"]["attacks"] = "pgd"
    if attack.keys() & {"epsilon", "steps"}:
        config["attack"]["step_size"] = 0.0  # The run's own was chosen for other values.
    options = AttackOptions(**{**config["attack"], **attack})
    if data_path and config["preset"] == "digits":
        raise UserError("this run used the bundled digits, so it takes no --config.data.path")
    config["data"]["path"] = data_path or _last_known_path(stored)
    blueprint = dataclasses.replace(build_blueprint(config, to_train=False), attack=options)
    if blueprint.fingerprints["data"] != stored["fingerprints"].get("data"):
        raise UserError(f"these are not the images and labels that {folder} was trained on")
    # Scoring does not load the unlabeled pool.
    used = {part: digest for part, digest in stored["fingerprints"].items() if part != "external"}
    if changes := workdir.changed_inputs(used, blueprint.fingerprints):
        raise UserError(
            f"{' and '.join(changes)} since the run in {folder} was trained; "
            "undo the change, or train again in another --workdir"
        )
    return blueprint, _last_state(folder, blueprint)


def save(folder: Path, scores: Mapping[str, Any]) -> Path:
    """Writes the scores under `evaluations/`, in a file that is named after their settings."""
    settings = [scores["seed"], scores["threat_model"], scores["images"], list(scores["accuracy"])]
    digest = hashlib.sha256(json.dumps(settings).encode()).hexdigest()[:8]
    path = folder / "evaluations" / f"{digest}.json"
    path.parent.mkdir(exist_ok=True)
    _formats.write_json(path, dict(scores))
    return path


def table(scores: Mapping[str, Any]) -> str:
    """The scores for the eye, with the threat model."""
    threat = scores["threat_model"]
    rows: dict[str, Any] = {}
    for readout, figures in scores["task_accuracy"].items():
        name = summary.readout_name(readout)
        suffix = " on the primary head" if readout == "cem" else ""
        labels = {"clean": "clean"} | {key: label + suffix for key, label in ATTACKS.items()}
        if threat:
            labels |= _STAGES if readout == "cem" else {"worst": "the worst case"}
        rows |= {f"{name}, {label}": figures[k] for k, label in labels.items() if k in figures}
    closing = f"{sum(scores['images']):,} images."
    if threat:
        closing = summary.threat_line(threat, "cem" in scores["accuracy"])
    return "\n".join([scores["run"], "", *summary.task_table("Accuracy", rows), "", closing])


def _identity_of_finished(folder: Path) -> dict[str, Any]:
    if not (folder / "run.json").is_file():
        inside = sorted(folder.glob("*/run.json")) if folder.is_dir() else []
        hint = f"; did you mean {inside[0].parent}?" if inside else ""
        reason = "it has no run.json" if folder.exists() else "it does not exist"
        raise UserError(f"{folder} is not a run's work folder: {reason}{hint}")
    if not (folder / "results.json").is_file():
        raise UserError(f"the run in {folder} has not finished; its training command continues it")
    try:
        return workdir.identity(folder)
    except DamagedError as error:
        raise DamagedError(f"{error}; the run's training command writes it again") from error


def _last_known_path(stored: Mapping[str, Any]) -> str:
    path = str(stored["paths"].get("path", ""))
    if path and not Path(path).exists():
        raise UserError(f"the run's data is no longer at {path}; give --config.data.path=DIR")
    return path


def _last_state(folder: Path, blueprint: Blueprint) -> State:
    method, tasks = blueprint.method, blueprint.benchmark.tasks
    shape = tasks[0].labeled.image_shape
    template = jax.eval_shape(lambda: method.init(key_for(0, Purpose.INIT), shape))
    remedy = DamagedError(
        f"the last checkpoint in {folder} is missing or damaged; move results.json away and "
        "run the training command again"
    )
    try:
        restored = Checkpoints(folder / "checkpoints").newest(template)
    except DamagedError as error:
        raise remedy from error
    if not restored or len(restored[1].matrix) < (1 if method.merges_tasks else len(tasks)):
        raise remedy
    return restored[0]


def _choose_readouts(blueprint: Blueprint, state: State, wanted: Sequence[str]) -> list[str]:
    data, method = blueprint.benchmark.tasks[-1], blueprint.method
    pixels = data.labeled.take([0]).pixels
    known = list(jax.eval_shape(functools.partial(all_readouts, method), state, pixels, data.task))
    for name in wanted:
        if name not in known:
            hint = suggestion(name, known) or f"; it has {', '.join(known)}"
            raise UserError(f"this run has no readout {name!r}{hint}")
    return list(dict.fromkeys(wanted)) or robustness.attacked_readouts(method, known)
