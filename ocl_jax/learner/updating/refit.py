"""Fits a model to its memory, and calibrates its unknown flag on images that a fit has not seen."""

import contextlib
import datetime
from collections.abc import Iterator, Sequence

import numpy as np
import threadpoolctl

from ocl_jax.learner.classifier import fitting
from ocl_jax.learner.classifier.blend import Blend
from ocl_jax.learner.classifier.calibration import calibrated, looks
from ocl_jax.learner.classifier.flag import THRESHOLD, Flag
from ocl_jax.learner.classifier.head import Head
from ocl_jax.learner.storage.examples import Examples
from ocl_jax.learner.storage.folder import Folder
from ocl_jax.learner.storage.index import Entry
from ocl_jax.learner.storage.model import Model
from ocl_jax.learner.updating.report import ClassReport, UpdateReport, for_history, images_needed
from ocl_jax.models.pretrained import Pretrained


@contextlib.contextmanager
def _on_one_thread() -> Iterator[None]:
    """The matrices are small, so more threads would mostly spin while they wait for each other."""
    import scipy.linalg  # noqa: F401  A limit reaches only a loaded BLAS, and SciPy has its own.

    with threadpoolctl.threadpool_limits(1, "blas"):
        yield


@_on_one_thread()
def refit(
    classes: tuple[str, ...],
    backbone: Pretrained,
    memory: Examples,
    calibration: Examples,
    rate: float,
    is_finetuned: bool,
) -> tuple[Model, UpdateReport]:
    """The model, and a report that so far tells only of its features and its flag.

    Args:
        classes: As in `Model`.
        backbone: As in `Model`.
        memory: The model's `examples`.
        calibration: As in `Model`.
        rate: The share of known classes' images that may be flagged.
        is_finetuned: The backbone has seen the replay images, so they cannot stand for new ones.
    """
    blend = _blend(memory, backbone)
    head = trial = _fit(blend, memory, len(classes))
    if memory.held_out.any():
        trial = _fit(blend, memory[~memory.held_out], len(classes))
    labeled, is_known = memory[memory.labeled], np.isin(calibration.labels, memory.labels)
    calibration = calibration[is_known & ~calibration.among(labeled)]
    features, labels = blend(labeled.features), labeled.labels
    flag = Flag.fit(features, labels)
    if on_test_images := len(calibration) >= max(images_needed(rate), 1):
        trials = [(flag, blend(calibration.features))]
    else:
        folds = [labeled.held_out] if is_finetuned else looks(features, labels)
        trials = [(Flag.fit(features[~f], labels[~f]), features[f]) for f in folds if f.any()]
    pile = blend(memory.features[~memory.labeled])
    flag, true_rate, count = calibrated(flag, trials, pile, rate)
    threshold = 1.0 if true_rate is None else THRESHOLD
    model = Model(classes, backbone, blend, head, trial, flag, threshold, memory, calibration)
    return model, UpdateReport(
        number=0,
        features=blend.kinds,
        novelty_threshold=threshold,
        false_alarm_rate=true_rate,
        asked_rate=rate,
        calibration_images=count,
        on_test_images=on_test_images,
    )


def held_out_hits(labeled: Examples, backbone: Pretrained) -> int:
    """How many held-out images a head gets right that is fitted to the other labeled ones."""
    blend, held = _blend(labeled, backbone), labeled[labeled.held_out]
    head = _fit(blend, labeled[~labeled.held_out], labeled.labels.max() + 1)
    return int(np.sum(head.classify(blend(held.features))[0][:, 0] == held.labels))


def _blend(memory: Examples, backbone: Pretrained) -> Blend:
    """Chosen without the held-out images, so that they still measure the model fairly."""
    replay = memory[memory.replay]
    return Blend.fit(replay.features, replay.labels, backbone.feature_kinds)


def _fit(blend: Blend, memory: Examples, classes: int) -> Head:
    features, is_labeled = blend(memory.features), memory.labeled
    labels = memory.labels[is_labeled]
    return fitting.fit(features[is_labeled], labels, features[~is_labeled], classes)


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
        labels = one.trial.classify(one.blend(features))[0][:, 0]
        right = np.array(one.classes, object)[labels] == names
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
    """Whether any of these updates has changed the backbone."""
    return any(entry["finetune_epochs"] and "kept_frozen" not in entry for entry in history)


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
