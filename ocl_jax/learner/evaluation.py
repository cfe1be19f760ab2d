"""Scores a model on its owner's labeled test images."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from ocl_jax._text import counted, shortened
from ocl_jax.data.manifest.layout import Layout
from ocl_jax.data.naming import lookalike_warnings
from ocl_jax.errors import UserError
from ocl_jax.learner.storage.folder import Folder
from ocl_jax.learner.storage.model import Model
from ocl_jax.learner.updating import intake
from ocl_jax.reporting.tables import aligned

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """A model's figures on test images. `str` gives what the command prints.

    Accuracy counts an image's label whether or not it is flagged as unknown.

    Attributes:
        classes: The model's classes.
        confusion: `[C, C]`: how many images of each class were given each class.
        accuracy: In percent, over all test images of the model's classes.
        top: The k of `top_accuracy`.
        top_accuracy: The percentage whose class is among the k likeliest.
        false_alarm_rate: The share of the known classes' images that is flagged as unknown.
        stated_rate: The most that the last update expected; None if the model flags nothing.
        unknown_images: How many test images are of other classes.
        detection_rate: The share of the unknown images that is flagged; None without any.
        auroc: The chance that an unknown image has a higher novelty than a known one.
        skipped: The reason for each file that could not be used.
    """

    classes: Sequence[str]
    confusion: Sequence[Sequence[int]]
    accuracy: float
    top: int
    top_accuracy: float
    false_alarm_rate: float
    stated_rate: float | None
    unknown_images: int
    detection_rate: float | None
    auroc: float | None
    skipped: Mapping[str, str]

    @property
    def class_accuracy(self) -> dict[str, float]:
        """The accuracy in percent of each class that has test images, by its name."""
        rows = enumerate(zip(self.classes, self.confusion, strict=True))
        return {name: 100 * row[i] / sum(row) for i, (name, row) in rows if any(row)}

    def table(self) -> list[tuple[str, int, float, str]]:
        """Each tested class, its images, its accuracy, and the class it is most often taken for."""
        counts = np.array(self.confusion)
        mistakes, sizes = counts - np.diag(counts.diagonal()), counts.sum(1).tolist()
        taken = [self.classes[row.argmax()] if row.any() else "" for row in mistakes]
        shares = self.class_accuracy
        return [(n, sizes[i], shares[n], taken[i]) for i, n in enumerate(self.classes) if sizes[i]]

    def __str__(self) -> str:
        rows = [(name, size, f"{share:.1f}%", other) for name, size, share, other in self.table()]
        total = ("All", int(np.sum(self.confusion)), f"{self.accuracy:.1f}%", "")
        lines = [
            *aligned([("Class", "Images", "Accuracy", "Mistaken for"), *rows, total], (0, 3)),
            "",
        ]
        lines.append(f"Top-{self.top} accuracy: {self.top_accuracy:.1f}%.")
        if self.stated_rate is None:
            lines.append("The model flags no image as unknown.")
        else:
            rates = f"{self.false_alarm_rate:.1%}, where at most {self.stated_rate:.1%}"
            advice = "; `update --calibrate` lowers them" * (
                self.false_alarm_rate > self.stated_rate
            )
            lines.append(f"False alarms: {rates} were expected{advice}.")
        if self.unknown_images:
            others = counted(self.unknown_images, "image")
            figures = f"{self.detection_rate:.1%} flagged, with an AUROC of {self.auroc:.3f}"
            lines.append(f"Of classes that the model does not know, {others}: {figures}.")
        if self.skipped:
            lines.append(f"Files that were skipped: {len(self.skipped):,}.")
        return "\n".join(lines)


def evaluate(
    model: Model,
    folder: Folder,
    sources: Sequence[Path],
    top: int,
    stated_rate: float | None,
    layout: Layout,
) -> Evaluation:
    """Scores a model on labeled images, leaving out any that it has learned from."""
    skipped: dict[str, str] = {}
    learned = set(model.examples.key_list())
    tests = intake.embed_tests(
        model.embedder, sources, folder, model.classes, learned, skipped, layout
    )
    if seen := model.calibration.with_keys({image.key for image, _ in tests}).sum():
        _log.warning("The threshold was set on %d of these, so its rate will look right.", seen)
    used = np.flatnonzero(model.class_sizes)
    numbers, top = {model.classes[n]: n for n in used}, min(top, len(used))
    truth = np.array([numbers.get(name, -1) for _, name in tests])
    if not (is_known := truth >= 0).any():
        raise UserError("none of the test images is of a class that the model knows")
    answers = model.answers(np.array([image.features for image, _ in tests]), top)
    flagged, right = answers.unknown, (answers.labels == truth[:, None])[is_known]
    confusion = np.zeros((len(model.classes),) * 2, int)
    np.add.at(confusion, (truth[is_known], answers.labels[is_known, 0]), 1)
    if others := int(np.sum(~is_known)):
        names = sorted({name for _, name in tests} - numbers.keys())
        _log.warning("These classes count as unknown: %s.", shortened(", ".join(names), 200))
        for warning in lookalike_warnings(names, list(numbers)):
            _log.warning("Warning: %s; if by mistake, these figures are wrong.", warning)
    import sklearn.metrics  # Slow to load, and every verb imports this module.

    return Evaluation(
        classes=list(numbers),
        confusion=confusion[used][:, used].tolist(),
        accuracy=100 * float(right[:, 0].mean()),
        top=top,
        top_accuracy=100 * float(right.any(1).mean()),
        false_alarm_rate=float(flagged[is_known].mean()),
        stated_rate=stated_rate,
        unknown_images=others,
        detection_rate=float(flagged[~is_known].mean()) if others else None,
        auroc=float(sklearn.metrics.roc_auc_score(~is_known, answers.novelty)) if others else None,
        skipped=skipped,
    )
