"""A whole run: every task learned, evaluated and saved, from wherever the last process stopped."""

import contextlib
import dataclasses
import logging
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from ocl_jax import _formats, metrics
from ocl_jax._keys import Purpose, key_for
from ocl_jax._text import counted
from ocl_jax.configuration.blueprint import Blueprint
from ocl_jax.configuration.spec import RunSpec
from ocl_jax.data.scenarios.scenario import never_learned
from ocl_jax.data.tasks import Batch, TaskData
from ocl_jax.errors import UserError, reporting_os_errors
from ocl_jax.evaluation import robustness
from ocl_jax.evaluation.clean import Evaluation, evaluate
from ocl_jax.methods import State
from ocl_jax.methods.readouts import readouts_of
from ocl_jax.reporting import contact_sheet, run_plots
from ocl_jax.reporting.summary import Results
from ocl_jax.training import devices, frozen_features, loop, results, signals
from ocl_jax.training.checkpoints import Checkpoints
from ocl_jax.training.monitor import Callback, Monitor
from ocl_jax.training.record import Record
from ocl_jax.training.stopwatch import Stopwatch
from ocl_jax.training.workdir import claim, noting_divergence, prepare, read_results

# With fewer updates, the running norm statistics still show their initial values.
_FEW_UPDATES = 30
_log = logging.getLogger(__name__)


def run(
    config: Mapping[str, Any] | RunSpec,
    workdir: str | os.PathLike[str] | None = None,
    *,
    progress: bool = True,
    callback: Callable[[int, dict[str, float]], object] | None = None,
) -> dict[str, Any]:
    """Runs a config to its end, or continues it, and returns the content of `results.json`.

    It uses every device. After `jax.distributed.initialize`, call it in every process; only the
    first uses the folder.

    Args:
        config: What a config file's `get_config` returns, or nested dictionaries of its fields.
            Fields that are left out take their defaults.
        workdir: The run's folder. By default one under `runs/`, named after the config.
        progress: Show a progress bar.
        callback: Called as `callback(step, scalars)` with all that goes to TensorBoard: each step's
            losses, each task's accuracies, and at the end the metrics. A run that continues
            repeats the steps since its last checkpoint, and one that has finished calls nothing.

    Raises:
        UserError: The config, the data or the folder is at fault, or training diverged.
        KeyboardInterrupt: SIGTERM or Ctrl-C stopped the run. Calling again continues it.
    """
    blueprint, folder = prepare(RunSpec.of(config), workdir)
    with reporting_os_errors(folder), devices.in_use():
        if devices.from_first_host(blueprint.name) != blueprint.name:
            raise UserError("this process has another config or other data than process 0")
        if jax.process_index():
            return _follow(blueprint)
        return _lead(blueprint, folder, progress, callback)


def _lead(blueprint: Blueprint, folder: Path, progress: bool, callback: Callback | None) -> Results:
    with claim(folder, blueprint):
        path = folder / "results.json"
        if devices.from_first_host(path.exists()):
            _log.info("The run in %s has already finished.", folder)
        else:
            _log.info("Work folder: %s", folder)
            with noting_divergence(folder):
                outcome = _Run(blueprint, folder, progress).finish(callback)
            run_plots.save_accuracy(outcome, folder / "accuracy.png")
            if outcome["confusion_matrix"]:
                run_plots.save_confusion(outcome, folder / "confusion.png")
            _formats.write_json(path, outcome)
        return devices.from_first_host(read_results(folder))


def _follow(blueprint: Blueprint) -> Results:
    """The other hosts' side of `_lead`."""
    if not devices.from_first_host(False):
        _Run(blueprint, None, progress=False).finish()
    return devices.from_first_host({})


def _save_sheet(sheet: Batch, names: Sequence[str], folder: Path, task: int) -> None:
    rows = [
        (names[labels[0]], [(x, str(n or "Anchor")) for n, x in enumerate(images[mask])])
        for images, labels, mask in zip(*map(np.asarray, jax.tree.leaves(sheet)), strict=True)
    ]
    title = f"After task {task}: anchors, and what each fetched, best first"
    contact_sheet.save(folder / "queries" / f"task_{task}.png", title, rows, side=64)


class _Run:
    """The state and the record of a run, and the order in which they advance."""

    def __init__(self, blueprint: Blueprint, folder: Path | None, progress: bool) -> None:
        self._blueprint, self._folder = blueprint, folder
        self._scenario, self._progress = blueprint.scenario, progress
        self._method = frozen_features.with_features(blueprint.method, self._scenario, progress)
        self._seed = blueprint.spec.seed
        self._stages = blueprint.stages
        backbone = self._method.backbone
        self._checkpoints = folder and Checkpoints(folder / "checkpoints", blueprint.name, backbone)
        self._state, self._record = self._restore_or_start()
        self._latest: list[Evaluation] = []
        self._saved_at, self._stopwatch = time.monotonic(), Stopwatch(self._record.seconds)

    def finish(self, callback: Callback | None = None) -> Results:
        """Learns the tasks that are left."""
        steps = [loop.count_steps(self._method, self._state, data) for data in self._stages]
        total, trained_tasks = sum(steps), np.count_nonzero(steps)
        if total * self._method.updates_per_batch < _FEW_UPDATES * trained_tasks:
            _log.warning(
                "Warning: a task has only about %s, which may leave accuracy at chance; "
                "consider raising --config.method.epochs.",
                counted(int(total / trained_tasks), "step"),
            )
        monitor = Monitor(self._folder, int(self._state.step), total, self._progress, callback)
        with contextlib.closing(monitor), self._stopwatch.running(), signals.deferred() as received:
            for _ in self._advance(monitor):
                # Read once: a signal that comes later must wait for the next checkpoint.
                stop = devices.highest(received[0] if received else 0)
                waited = time.monotonic() - self._saved_at
                due = waited >= self._blueprint.spec.checkpoint_seconds
                finished = len(self._record.matrix) == len(self._stages)
                if self._checkpoints and (stop or due or finished):
                    self._checkpoints.save(self._state, self._record)
                    self._saved_at = time.monotonic()
                    self._stopwatch.charge("checkpoints")
                if stop:
                    raise signals.Stopped(stop)
            # A process that only finds the last checkpoint has evaluated nothing yet.
            last = self._latest or self._evaluate_all(len(self._scenario.tasks), self._stages[-1])
            outcome = results.make_results(self._blueprint, self._record, self._state, last)
            final = {f"metrics/{name}": value for name, value in outcome["metrics"].items()}
            monitor.log(int(self._state.step), final)
        return outcome

    def _restore_or_start(self) -> tuple[State, Record]:
        shape = self._scenario.tasks[0].labeled.image_shape
        init, key = jax.jit(self._method.init, static_argnums=1), key_for(self._seed, Purpose.INIT)
        restored = self._checkpoints and self._checkpoints.restore(init.eval_shape(key, shape))
        if restored:
            _log.info("Continuing from step %d.", restored[0].step)
        state, record = restored or (init(key, shape), Record())
        return devices.arrays_from_first_host(state), Record(
            **devices.from_first_host(dataclasses.asdict(record))
        )

    def _advance(self, monitor: Monitor) -> Iterator[None]:
        """Yields wherever the run can be saved."""
        record = self._record
        if not record.untrained:
            record.untrained = [self._accuracy(i) for i in range(len(self._scenario.tasks))]
        for index in range(len(record.matrix), len(self._stages)):
            data = self._stages[index]
            if record.task_steps is None:
                self._begin_task(index, data, monitor)
                yield
            start = record.task_steps or 0
            for chunk in loop.train(self._method, self._state, data, self._seed, start):
                self._state, record.task_steps = chunk.state, chunk.steps_done
                label = f"task {index + 1}/{len(self._stages)}"
                monitor.steps(int(self._state.step), chunk.scalars, label)
                self._stopwatch.charge("training")
                if chunk.steps_done == 1:
                    record.after_one_batch.append(self._new_task_accuracy(index))
                yield
            self._end_task(index, data, monitor)
            yield

    def _begin_task(self, index: int, data: TaskData, monitor: Monitor) -> None:
        record, before = self._record, self._state
        is_untrained = index == 0 and not self._method.merges_tasks
        accuracy = record.untrained[0] if is_untrained else self._new_task_accuracy(index)
        record.before_adaptation.append(accuracy)
        self._state, figures = loop.begin_task(self._method, before, data, self._seed)
        self._stopwatch.charge("task_boundaries")
        if self._state is not before:
            accuracy = self._new_task_accuracy(index)
        record.before_training.append(accuracy)
        record.task_figures.append({k: v if v is None else float(v) for k, v in figures.items()})
        record.task_steps = 0
        values = {**record.task_figures[-1], "accuracy_before_training": accuracy}
        monitor.log(int(self._state.step), {f"new_task/{k}": v for k, v in values.items()})

    def _end_task(self, index: int, data: TaskData, monitor: Monitor) -> None:
        self._state = loop.end_task(self._method, self._state, data, self._seed)
        if self._folder and (sheet := self._method.contact_sheet(self._state, data)) is not None:
            _save_sheet(sheet, self._scenario.class_names, self._folder, index + 1)
        self._stopwatch.charge("task_boundaries")
        last = index == len(self._stages) - 1
        count = len(self._scenario.tasks) if last else index + 1
        self._latest = learned = self._evaluate_all(count, data)
        for name in (name for one in learned for name in one.undefined):
            source = "predict" if name == self._method.main_readout else f"the readout {name}"
            raise UserError(f"{source} gives NaN after task {index + 1}")
        row = [evaluation.accuracy for evaluation in learned]
        if last:
            self._record.open_space_risk = self._open_space_risk(learned, data)
        record = self._record
        record.matrix.append(row)
        record.task_steps = None
        readouts = list(dict.fromkeys(name for one in learned for name in one.readouts))
        for name in readouts if len(readouts) > 1 else ():
            record.add_row(name, [one.readouts.get(name) for one in learned])
        if self._blueprint.spec.attack.names and readouts:
            main = self._blueprint.main_readout
            usual = robustness.attacked_readouts(self._method, main)
            self._attack(index, count, usual if last else [main])
        values = {f"accuracy/task_{i + 1}": accuracy for i, accuracy in enumerate(row)}
        for name, rows in {"mean": record.matrix, **record.matrices}.items():
            values[f"accuracy/{name}"] = metrics.final_accuracy(rows[-1:])
        monitor.log(int(self._state.step), values)

    def _attack(self, index: int, learned: int, readouts: list[str]) -> None:
        key, options = key_for(self._seed, Purpose.ATTACK, index), self._blueprint.spec.attack
        figures = robustness.robust_accuracy(
            key, self._method, self._state, self._scenario, learned, readouts, options
        )
        for name in readouts:
            self._record.add_row(f"robust_{name}", figures[name]["worst"])
            if readouts_of(self._method)[name].adaptive_attack:
                self._record.add_row(f"robust_{name}_transfer", figures[name][options.names[0]])
                self._record.add_attack(name, figures[name])
        self._stopwatch.charge("attacks")

    def _open_space_risk(self, learned: list[Evaluation], data: TaskData) -> float | None:
        images, main = never_learned(self._scenario), self._blueprint.main_readout
        novel = evaluate(self._method, self._state, images, data.task, data.task, main)
        self._stopwatch.charge("evaluation")
        confidence = np.concatenate([evaluation.confidence for evaluation in (novel, *learned)])
        is_novel = np.arange(len(confidence)) < len(novel.confidence)
        threshold = self._blueprint.spec.confidence_threshold
        return metrics.open_space_risk(confidence, is_novel, threshold)

    def _new_task_accuracy(self, index: int) -> float | None:
        return None if self._method.merges_tasks else self._accuracy(index)

    def _accuracy(self, index: int) -> float | None:
        """A task's accuracy before it has been learned; None if the readout cannot tell yet."""
        evaluation = self._evaluate(index, self._scenario.tasks[index])
        return evaluation.accuracy if evaluation.knows_classes else None

    def _evaluate_all(self, count: int, latest: TaskData) -> list[Evaluation]:
        return [self._evaluate(index, latest) for index in range(count)]

    def _evaluate(self, index: int, latest: TaskData) -> Evaluation:
        images, own = self._scenario.test[index], self._scenario.tasks[index].task
        evaluation = evaluate(
            self._method, self._state, images, own, latest.task, self._blueprint.main_readout
        )
        self._stopwatch.charge("evaluation")
        return evaluation
