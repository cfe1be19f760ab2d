"""What a run would do, for `ocl-jax train --dry_run`. It trains nothing and writes no folder."""

from pathlib import Path

import humanize
import jax

from ocl_jax._arrays import array_bytes
from ocl_jax._text import counted, printable, shortened
from ocl_jax.configuration.blueprint import Blueprint
from ocl_jax.configuration.spec import RunSpec
from ocl_jax.methods.inference import blank_state
from ocl_jax.methods.readouts import readouts_of
from ocl_jax.reporting.tables import aligned
from ocl_jax.training import loop, results, workdir


def preview(spec: RunSpec, given: str | None) -> str:
    """A table of the tasks, then the work and the folder. It checks all that a run checks first."""
    blueprint, folder = workdir.prepare(spec, given)
    method, scenario, stages = blueprint.method, blueprint.scenario, blueprint.stages
    shape = scenario.labeled[0].image_shape
    state = blank_state(method, shape)
    steps = [loop.count_steps(method, state, data) for data in stages]
    parameters = sum(x.size for x in jax.tree.leaves(state.params))
    joint = ", on all tasks at once" if method.merges_tasks else ""
    pool = counted(results.unlabeled_images(scenario), "unlabeled image")
    readouts = [f"{n} (main)" if n == blueprint.main_readout else n for n in readouts_of(method)]
    inputs = f"images of {shape[1]}x{shape[0]}" if shape[1:] else counted(shape[0], "feature")
    lines = [
        f"{counted(sum(steps), 'step')}{joint}, with {inputs}.",
        f"It uses {pool}." if method.streams_unlabeled else "It uses no unlabeled images.",
        f"{parameters:,} parameters, in a state of {humanize.naturalsize(array_bytes(state))}.",
        f"Readouts: {', '.join(readouts)}. Attacks: {', '.join(spec.attack.names) or 'none'}.",
        f"Work folder: {folder} ({_progress(folder, blueprint)}).",
    ]
    return "\n".join([*_tasks(blueprint, steps), "", *map(printable, lines)])


def _tasks(blueprint: Blueprint, steps: list[int]) -> list[str]:
    scenario = blueprint.scenario
    rows: list[list[object]] = [["Task", "Labeled", "Held out", "Test", "Steps", "Classes"]]
    for index, data in enumerate(scenario.tasks):
        names = results.class_names_of(scenario, data)
        prefix = f"{scenario.task_names[index]}, " if scenario.task_names else ""
        held_out = len(scenario.validation[index]) if scenario.validation else 0
        counts = len(data.labeled), held_out, len(scenario.test[index])
        taken = "-" if blueprint.method.merges_tasks else f"{steps[index]:,}"
        classes = shortened(f"{prefix}{len(names)}: {', '.join(names)}")
        rows.append([index + 1, *(f"{count:,}" for count in counts), taken, classes])
    return aligned(rows, left=(5,))


def _progress(folder: Path, blueprint: Blueprint) -> str:
    workdir.require_own(folder, blueprint)
    if (folder / "results.json").exists():
        return "finished"
    return "begun" if (folder / "run.json").exists() else "new"
