"""Fits a model to its memory, and sets its thresholds from images that a fit has not seen."""

import datetime
import math
from collections.abc import Iterator, Sequence

import numpy as np

from ocl_jax.learner.classifier import clusters, fitting
from ocl_jax.learner.classifier.head import Answers, Head
from ocl_jax.learner.storage.examples import HELD_OUT_ONE_IN, Examples
from ocl_jax.learner.storage.folder import Folder
from ocl_jax.learner.storage.index import Entry
from ocl_jax.learner.storage.model import Model
from ocl_jax.learner.updating.report import ClassReport, UpdateReport, for_history, images_needed
from ocl_jax.models.pretrained import Pretrained

_ENOUGH_SCORES = 200


def refit(
    classes: tuple[str, ...],
    backbone: Pretrained,
    memory: Examples,
    calibration: Examples,
    rate: float,
    is_finetuned: bool,
) -> tuple[Model, UpdateReport]:
    """The model, and a report that so far has only its thresholds.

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
    is_known = np.isin(calibration.labels, memory.labels)
    calibration = calibration[is_known & ~calibration.among(memory[memory.labeled])]
    if on_test_images := len(calibration) >= max(images_needed(rate), 1):
        unseen = [head.answers(calibration.features)]
    elif memory.labeled.any():
        unseen = [trial.answers(memory.features[memory.held_out])]
        for fold in _folds(memory) if rate and not is_finetuned else ():
            if sum(len(answers.novelty) for answers in unseen) < max(_ENOUGH_SCORES, 1 / rate):
                unseen.append(_fit(memory[~fold], len(classes)).answers(memory.features[fold]))
    else:
        unseen = [Answers(np.zeros((0, 1)), np.zeros((0, 1)), np.zeros(0))]
    _, scores, novelty = map(np.concatenate, zip(*unseen, strict=True))
    score_below, _ = threshold(scores[:, 0], rate)
    familiar_below, true_rate = threshold(1 - novelty, rate)
    thresholds = score_below, 1 - familiar_below
    return Model(classes, backbone, head, trial, *thresholds, memory, calibration), UpdateReport(
        number=0,
        threshold=score_below,
        novelty_threshold=1 - familiar_below,
        false_alarm_rate=true_rate,
        asked_rate=rate,
        calibration_images=len(novelty),
        on_test_images=on_test_images,
    )


def threshold(scores: np.ndarray, false_alarm_rate: float) -> tuple[float, float | None]:
    """The score that at most this share of new images falls below, and their true share.

    A new image falls below the k-th lowest of n scores with a chance of k / (n + 1). So too few
    scores cannot give the rate, and then nothing falls below the result.

    >>> threshold(np.array([0.7, 0.5, 0.8]), 0.3), threshold(np.array([0.7, 0.5, 0.8]), 0.05)
    ((0.49995, 0.25), (0.0, None))
    """
    if not (rank := math.floor(false_alarm_rate * (len(scores) + 1) + 1e-9)):
        return 0.0, None
    # A little lower, so that rounding cannot decide about that image itself.
    return 0.9999 * float(np.sort(scores)[rank - 1]), rank / (len(scores) + 1)


def _fit(memory: Examples, classes: int) -> Head:
    labeled = memory[memory.labeled]
    return fitting.fit(labeled.features, labeled.labels, memory.features[~memory.labeled], classes)


def _folds(memory: Examples) -> Iterator[np.ndarray]:
    """Masks that share out the replay images, but for any that is alone in its class."""
    labels = np.where(memory.replay, memory.labels, -1)
    has_company = memory.replay & (np.bincount(labels + 1)[labels + 1] > 1)
    numbers = clusters.ranks(labels) % (HELD_OUT_ONE_IN - 1)
    yield from (has_company & (numbers == number) for number in np.unique(numbers[has_company]))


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
        right = np.array(one.classes, object)[one.trial.answers(features).labels[:, 0]] == names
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
