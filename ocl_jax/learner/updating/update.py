"""One update of a model folder."""

import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ocl_jax._options import MOST_REPEATS
from ocl_jax._text import printable
from ocl_jax.data.manifest.layout import Layout
from ocl_jax.errors import UserError
from ocl_jax.learner import features
from ocl_jax.learner.features import FILES_AT_ONCE, Embedder
from ocl_jax.learner.listing import USUAL
from ocl_jax.learner.storage import examples
from ocl_jax.learner.storage.examples import UNLABELED, Examples
from ocl_jax.learner.storage.folder import Folder
from ocl_jax.learner.storage.index import Entry
from ocl_jax.learner.storage.ledger import Ledger
from ocl_jax.learner.storage.model import Model
from ocl_jax.learner.updating import intake, refit
from ocl_jax.learner.updating.report import UpdateReport, images_needed
from ocl_jax.models.pretrained.backbone import checked_backbone
from ocl_jax.models.pretrained.weights import read

DEFAULT_BACKBONE = "facebook/dinov2-small"
DEFAULT_FALSE_ALARM_RATE = 0.05

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Request:
    """The arguments of `Learner.update`."""

    labeled: Sequence[Path]
    unlabeled: Sequence[Path]
    backbone: str
    image_size: int
    finetune_epochs: int
    false_alarm_rate: float | None
    calibrate: Sequence[Path] = ()
    layout: Layout = USUAL

    def __post_init__(self) -> None:
        if not 0 <= (self.false_alarm_rate or 0) <= 0.5:
            raise UserError(f"false_alarm_rate must be from 0 to 0.5, not {self.false_alarm_rate}")
        if not 0 <= (epochs := self.finetune_epochs) <= MOST_REPEATS:
            raise UserError(f"finetune_epochs must be from 0 to {MOST_REPEATS:,}, not {epochs}")


def update(folder: Folder, request: Request) -> UpdateReport:
    """Nothing changes until the last step, and a killed update's features stay in the cache."""
    refits = request.finetune_epochs or request.calibrate or request.false_alarm_rate is not None
    if not (request.labeled or request.unlabeled or (refits and folder.history())):
        raise UserError("give labeled images, unlabeled ones or both")
    with folder.locked() as history:
        old = Model.latest(folder, history) if history else None
        name, embedder = _backbone(request, history, old)
        before = old.examples if old else Examples.of([], [], embedder.width)
        ledger, old_classes = Ledger(folder, history), old.classes if old else ()
        ledger.load_labels(old_classes, before)
        known = set(before[before.labeled].key_list())
        offer = intake.survey(
            request.labeled,
            request.unlabeled,
            folder,
            ledger,
            known,
            old_classes,
            request.layout,
            request.calibrate,
        )
        rate = request.false_alarm_rate
        if rate is None:
            rate = history[-1]["false_alarm_rate"] if history else DEFAULT_FALSE_ALARM_RATE
        is_settled = not (request.calibrate or ledger.made or offer.skipped)
        if old and is_settled and (same := _repeated(offer, request, rate, history, old)):
            return UpdateReport(same, repeat=True, applied=dict(ledger.applied))

        skipped = dict(offer.skipped)
        named = intake.embed_labeled(embedder, offer, skipped)
        pile = intake.embed(embedder, (path for _, path in offer.unlabeled), skipped)
        has_labels = offer.labeled or offer.skipped or (request.labeled and not old)
        if not named and (has_labels or (skipped and not pile)):
            raise UserError(
                f"none of the {'labeled ' if request.labeled else ''}images can be used"
            )
        classes = intake.extend_classes(old_classes, (name for _, name in named), ledger.classes)
        numbers = {name: number for number, name in enumerate(classes)}
        labels, number = [numbers[name] for _, name in named], len(history) + 1
        width = before.features.shape[1]  # `embedder.width` would trace the backbone.
        new = Examples.of([image for image, _ in named], labels, width, number)
        unlabeled = Examples.of(pile, [UNLABELED] * len(pile), width)
        taken_back = before.labeled & ~before.with_keys(ledger.labels)
        memory = examples.merge(before[~taken_back], Examples.join(new, unlabeled))
        paths = {image.key: image.path for image in (*pile, *(image for image, _ in named))}
        _store_images(folder, memory[memory.labeled], paths, embedder.backbone.image_size)

        held_before, tests = memory.features[memory.held_out], (old.calibration if old else new[:0])
        finetuning, is_finetuned = None, refit.is_finetuned(history)
        if epochs := request.finetune_epochs:
            from ocl_jax.learner.updating.finetune import finetuned  # Training is slow to load.

            at_stake = 0 if request.calibrate else len(tests)
            tuned, memory, finetuning = finetuned(
                folder, embedder.backbone, memory, paths, at_stake, epochs
            )
            if finetuning.gained:
                embedder, tests, is_finetuned = Embedder(tuned), tests[:0], True
        if request.calibrate:
            tests = _calibration(folder, request, embedder, classes, memory)
            if len(tests) < images_needed(rate):
                raise UserError(
                    f"it takes {images_needed(rate):,} test images of the model's classes to set "
                    f"a false-alarm rate of {100 * rate:g}%, not {len(tests):,}"
                )
        model, report = refit.refit(classes, embedder.backbone, memory, tests, rate, is_finetuned)
        report = dataclasses.replace(
            report,
            number=number,
            finetuning=finetuning,
            labeled=len(new),
            unlabeled=len(unlabeled),
            passed_over=offer.passed_over,
            skipped=skipped,
            corrected=tuple(ledger.made),
            applied=dict(ledger.applied),
            classes=tuple(refit.class_reports(old, held_before, model)),
        )
        brought = {"fingerprint": offer.fingerprint, "finetune_epochs": request.finetune_epochs}
        if finetuning and not finetuning.gained:
            brought["kept_frozen"] = True
        entry = refit.entry_of(model, folder, report, name) | brought
        folder.commit([*history, ledger.saved_into(entry, memory)])
        if not old:
            _log.info("Made a new model in %s.", printable(str(folder.path)))
        for label in np.setdiff1d(before.labels[before.labeled], memory.labels):
            _log.warning("%r has lost all its images; if by mistake, roll back", classes[label])
        return report


def _backbone(request: Request, history: list[Entry], old: Model | None) -> tuple[str, Embedder]:
    if not old:
        name = request.backbone or DEFAULT_BACKBONE
        backbone = checked_backbone(name, read(name), frozen=True, image_size=request.image_size)
        return name, Embedder(backbone.with_patches())
    name, size = history[-1]["backbone_name"], old.backbone.image_size
    if request.backbone not in ("", name) or request.image_size not in (0, size):
        raise UserError(
            f"this model has the backbone {name} at {size} pixels; for another, make a new model"
        )
    return name, old.embedder


def _repeated(
    offer: intake.Offer, request: Request, rate: float, history: list[Entry], old: Model
) -> int:
    """Returns the number of an update that brought the same, if nothing has undone it; else 0."""
    if rate != history[-1]["false_alarm_rate"]:
        return 0
    is_delivery = bool(request.labeled or request.unlabeled)
    if is_delivery and not (offer.labeled or offer.unlabeled or request.finetune_epochs):
        return len(history)  # Corrections left it all out, or none of its predictions is checked.
    wanted = offer.fingerprint, request.finetune_epochs
    earliest = 0 if is_delivery else len(history) - 1
    for index in reversed(range(earliest, len(history))):
        if (history[index]["fingerprint"], history[index]["finetune_epochs"]) == wanted:
            return index + 1
        if "change" in history[index] or (offer.unlabeled and refit.is_finetuned([history[index]])):
            break  # That one may have removed its images, or forgot every pile before it.
    return len(history) if is_delivery and not request.finetune_epochs and _has(old, offer) else 0


def _has(model: Model, offer: intake.Offer) -> bool:
    """Returns whether the model already remembers each image of an offer, with its label."""
    labels = dict(zip(model.examples.key_list(), model.examples.labels, strict=True))
    numbers = {name: number for number, name in enumerate(model.classes)}
    return all(key in labels for key, _ in offer.unlabeled) and all(
        name in numbers and labels.get(key) == numbers[name] for key, _, name in offer.labeled
    )


def _store_images(folder: Folder, labeled: Examples, paths: dict[bytes, str], size: int) -> None:
    """Stores the labeled images among `paths` of which the folder has no sound copy."""
    wanted = [key for key in labeled.key_list() if key in paths and not folder.has_image(key)]
    for start in range(0, len(wanted), FILES_AT_ONCE):
        keys = wanted[start : start + FILES_AT_ONCE]
        for key, (found, pixels) in zip(
            keys, features.read([paths[k] for k in keys], size), strict=True
        ):
            if isinstance(pixels, str) or found != key:
                raise UserError(f"{paths[key]} changed during the update; run it again")
            folder.write_image(key, pixels)


def _calibration(
    folder: Folder, request: Request, embedder: Embedder, classes: Sequence[str], memory: Examples
) -> Examples:
    """The request's test images of the model's classes."""
    learned = set(memory[memory.labeled].key_list())
    tests = intake.embed_tests(
        embedder, request.calibrate, folder, classes, learned, {}, request.layout
    )
    known = [(image, classes.index(name)) for image, name in tests if name in classes]
    if not known:
        raise UserError("none of the test images is of a class that the model knows")
    found = Examples.of([image for image, _ in known], [n for _, n in known], embedder.width)
    return found[: examples.MOST_UNLABELED]
