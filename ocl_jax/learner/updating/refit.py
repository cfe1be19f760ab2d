"""Fits a model to its memory, and calibrates its unknown flag on images that a fit has not seen."""

import datetime
from collections.abc import Sequence

import numpy as np
import threadpoolctl

from ocl_jax.learner.classifier import fitting
from ocl_jax.learner.classifier.calibration import calibrated, looks
from ocl_jax.learner.classifier.flag import THRESHOLD, Flag
from ocl_jax.learner.classifier.head import Head
from ocl_jax.learner.storage.examples import Examples
from ocl_jax.learner.storage.folder import Folder
from ocl_jax.learner.storage.index import Entry
from ocl_jax.learner.storage.model import Model
from ocl_jax.learner.updating.report import ClassReport, UpdateReport, for_history, images_needed
from ocl_jax.models.pretrained import Pretrained


# The matrices are small, so more threads would mostly spin while they wait for each other.
@threadpoolctl.threadpool_limits.wrap(1, "blas")
def refit(
    classes: tuple[str, ...],
    backbone: Pretrained,
    memory: Examples,
    calibration: Examples,
    rate: float,
    is_finetuned: bool,
) -> tuple[Model, UpdateReport]:
    """The model, and a report that so far tells only of its flag.

    Args:
        classes: As in `Model`.
        backbone: As in `Model`.
        memory: The model's `examples`.
        calibration: As in `Model`.
        rate: The share of known classes' images that may be flagged.
        is_finetuned: The backbone has seen the replay images, so they cannot stand for new ones.
    """
    head = _fit(memory, len(classes))
    trial = _fit(memory[~memory.held_out], len(classes)) if memory.held_out.any() else head
    labeled, is_known = memory[memory.labeled], np.isin(calibration.labels, memory.labels)
    calibration = calibration[is_known & ~calibration.among(labeled)]
    features, labels = labeled.features, labeled.labels
    flag = Flag.fit(features, labels)
    if on_test_images := len(calibration) >= max(images_needed(rate), 1):
        trials = [(flag, calibration.features)]
    else:
        folds = [labeled.held_out] if is_finetuned else looks(features, labels)
        trials = [(Flag.fit(features[~f], labels[~f]), features[f]) for f in folds if f.any()]
    flag, true_rate, count = calibrated(flag, trials, memory.features[~memory.labeled], rate)
    threshold = 1.0 if true_rate is None else THRESHOLD
    model = Model(classes, backbone, head, trial, flag, threshold, memory, calibration)
    return model, UpdateReport(
        number=0,
        novelty_threshold=threshold,
        false_alarm_rate=true_rate,
        asked_rate=rate,
        calibration_images=count,
        on_test_images=on_test_images,
    )


def _fit(memory: Examples, classes: int) -> Head:
    labeled = memory[memory.labeled]
    return fitting.fit(labeled.features, labeled.labels, memory.features[~memory.labeled], classes)


def class_reports(old: Model | None, held_before: np.ndarray, model: Model) -> list[ClassReport]:
    """Scores both models' trial heads on the images that are held out now.

    Args:
        old: The model before, if any.
        held_before: Its features of those images.
        model: The model after.
    """
    held = model.examples[model.examples.held_out]

    def accuracies(one: Model | None, features: np.ndarray) -> dict[str, float]:
        if not (one and len(held) and one.class_sizes.any()):
            return {}
        names = np.array(model.classes, object)[held.labels]
        right = np.array(one.classes, object)[one.trial.classify(features)[0][:, 0]] == names
        shared = set(names) & set(one.classes)
        return {name: round(100 * float(right[names == name].mean()), 2) for name in shared}

    before, after = accuracies(old, held_before), accuracies(model, held.features)
    held_sizes, earlier = (
        np.bincount(held.labels, minlength=len(model.classes)),
        old.classes if old else (),
    )
    return [
        ClassReport(
            name, name not in earlier, int(n - h), int(h), before.get(name), after.get(name)
        )
        for name, n, h in zip(model.classes, model.class_sizes, held_sizes, strict=True)
    ]


def is_finetuned(history: Sequence[Entry]) -> bool:
    """Whether any update has trained the backbone."""
    return any(entry["finetune_epochs"] for entry in history)


def entry_of(model: Model, folder: Folder, report: UpdateReport, backbone_name: str) -> Entry:
    """Saves the model's arrays, and returns the entry of a change that brought no image."""
    return model.save(folder) | {
        "time": now(),
        "backbone_name": backbone_name,
        "fingerprint": "",
        "finetune_epochs": 0,
        "false_alarm_rate": report.asked_rate,
        "report": for_history(report),
    }


def now() -> str:
    """The time, as the history has it."""
    return datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
