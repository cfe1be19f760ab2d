"""Scores a finished run again, from its work folder. `docs/robustness.md` has the stored format."""

import dataclasses
import hashlib
import json
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from ocl_jax import _formats, metrics
from ocl_jax._keys import Purpose, key_for
from ocl_jax.configuration.blueprint import Blueprint, require_readout
from ocl_jax.configuration.feature_data import NO_ATTACK
from ocl_jax.errors import UserError
from ocl_jax.evaluation import robustness
from ocl_jax.evaluation.threat import ATTACKS, AttackOptions
from ocl_jax.methods import Readout
from ocl_jax.methods.readouts import readouts_of
from ocl_jax.reporting import summary
from ocl_jax.training import devices, reopening, results, workdir

FORMAT_VERSION = 1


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
        readouts: What to score; by default those that a run attacks.
        seed: For the attacks' random starts.
        data_path: Where the run's data is now, if it has moved.
        progress: Show progress bars, in a terminal.
    """
    blueprint, state = reopening.with_data(folder, data_path)
    spec = dataclasses.replace(blueprint.spec, attack=_attack_options(blueprint, attack))
    blueprint = dataclasses.replace(blueprint, spec=spec)
    scenario, options = blueprint.scenario, blueprint.spec.attack
    title = summary.title(workdir.read_results(folder))
    names = _choose_readouts(blueprint, readouts)
    rules = readouts_of(blueprint.method)
    threat = results.threat_model(blueprint) if options.names else None
    key, learned = key_for(seed, Purpose.ATTACK), len(scenario.tasks)
    with devices.in_use():
        figures = robustness.robust_accuracy(
            key, blueprint.method, devices.put(state), scenario, learned, names, options, progress
        )
    return {
        "format_version": FORMAT_VERSION,
        "run": title,
        "seed": seed,
        "threat_model": threat,
        "threat_in_words": threat and summary.threat_line(threat, (rules[n] for n in names)),
        "images": [len(images) for images in robustness.samples(scenario, options)],
        "accuracy": {
            name: {figure: metrics.mean(row) for figure, row in rows.items()}
            for name, rows in figures.items()
        },
        "task_accuracy": figures,
        "titles": {name: _titles(name, rules, rows) for name, rows in figures.items()},
        **results.machine(),
    }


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
    rows = [
        (title, scores["task_accuracy"][readout][figure])
        for readout, titles in scores["titles"].items()
        for figure, title in titles.items()
    ]
    closing = scores["threat_in_words"] or f"{sum(scores['images']):,} images."
    return "\n".join([scores["run"], "", *summary.task_table("Accuracy", rows), "", closing])


def _attack_options(blueprint: Blueprint, changes: Mapping[str, Any]) -> AttackOptions:
    fields = dataclasses.asdict(blueprint.spec.attack)
    if len(blueprint.scenario.labeled[0].image_shape) == 1:
        if changes.get("attacks", "none") != "none":
            raise UserError(NO_ATTACK)
    elif fields["attacks"] == "none":
        fields["attacks"] = "pgd"
    if changes.keys() & {"epsilon", "steps"}:
        fields["step_size"] = 0.0  # The run's own was chosen for other values.
    return AttackOptions(**{**fields, **changes})


def _titles(name: str, rules: Mapping[str, Readout], figures: Collection[str]) -> dict[str, str]:
    """The name of each of a readout's figures that the table shows, in its order."""
    readout, adaptive = rules[name], rules[name].adaptive_attack
    source = f" on the {rules[readout.surrogate].title.lower()}" if readout.surrogate else ""
    labels = {"clean": "clean"} | {k: v + source for k, v in ATTACKS.items() if k in figures}
    if len(labels) > 1 and not adaptive:
        labels["worst"] = "the worst case"
    elif len(labels) > 1 and adaptive:
        labels["transfer"] = "after the attacks on the heads"
        later = [figure for figure in figures if figure not in (*labels, "worst")]
        labels |= {figure: adaptive.titles.get(figure, figure) for figure in later}
        labels["worst"] = "adaptive, the worst case"
    return {figure: f"{readout.title or name}, {label}" for figure, label in labels.items()}


def _choose_readouts(blueprint: Blueprint, wanted: Sequence[str]) -> list[str]:
    for name in wanted:
        require_readout(name, readouts_of(blueprint.method))
    usual = robustness.attacked_readouts(blueprint.method, blueprint.main_readout)
    return list(dict.fromkeys(wanted)) or usual
