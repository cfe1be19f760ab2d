"""What an update did, as values and as text."""

import collections
import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

from ocl_jax._text import counted, printable
from ocl_jax.learner.classifier.blend import KINDS
from ocl_jax.learner.storage.ledger import Correction
from ocl_jax.reporting.tables import aligned

ENOUGH_HELD_OUT = 5

_NAMED = 8


@dataclasses.dataclass(frozen=True)
class ClassReport:
    """One class's size and accuracy after an update.

    Attributes:
        name: Its name.
        new: Whether this update brought it.
        replay: How many of its labeled images are not held out.
        held_out: How many it is measured on, by a fit without them.
        before: The previous model's accuracy on those, in percent, if it had the class.
        after: This model's.
    """

    name: str
    new: bool
    replay: int
    held_out: int
    before: float | None
    after: float | None


@dataclasses.dataclass(frozen=True)
class Finetuning:
    """What the held-out images showed of a fine-tuning. `str` says whether it was kept.

    Attributes:
        held_out: How many there are.
        frozen: How many of them the backbone as it was gets right, without the unlabeled images.
        tuned: The same for the fine-tuned backbone; None if there was nothing to gain.
    """

    held_out: int
    frozen: int
    tuned: int | None = None

    @property
    def gained(self) -> bool:
        """Whether the model took the fine-tuned backbone."""
        return (self.tuned or 0) > self.frozen

    def __str__(self) -> str:
        if not self.held_out:
            found = "was skipped: to judge it, a class needs five labels, of which one is held out"
        elif self.tuned is None:
            found = f"was skipped: all {self.held_out:,} held-out images are right without it"
        else:
            counts = f"{self.tuned:,} of {self.held_out:,} held-out images right"
            found = f"got {counts}, against {self.frozen:,} without it"
        kept = "takes the fine-tuned backbone" if self.gained else "keeps its frozen features"
        return f"Fine-tuning {found}. The model {kept}."


@dataclasses.dataclass(frozen=True)
class UpdateReport:
    """The outcome of an update. `str` gives what the command prints.

    Attributes:
        number: The update's, from 1; for a repeat, that of the update which it repeats.
        repeat: Nothing was new, so nothing changed and all but `applied` is empty.
        labeled: Distinct labeled images that were read.
        unlabeled: Distinct unlabeled ones.
        passed_over: Images beyond what a model remembers, which were not read.
        skipped: The reason for each file that could not be used.
        classes: Every class, in the model's order.
        false_alarm_rate: The largest share of known classes' images that is expected to be flagged
            as unknown; None if nothing is.
        novelty_threshold: The novelty above which an image is flagged.
        asked_rate: The false-alarm rate that was asked for.
        calibration_images: How many images that rate was set on.
        on_test_images: Whether those were the user's test images, and not labeled ones in turn.
        change: What was done, if it was an edit such as a merge.
        corrected: The labels that this update changed or took back.
        applied: The earlier corrections that it applied, each with its number of images.
        features: The kinds of the backbone's features that suit the labeled images best.
        finetuning: The outcome of a fine-tuning, if one was asked for.
    """

    number: int
    repeat: bool = False
    labeled: int = 0
    unlabeled: int = 0
    passed_over: int = 0
    skipped: Mapping[str, str] = dataclasses.field(default_factory=dict)
    classes: Sequence[ClassReport] = ()
    false_alarm_rate: float | None = None
    novelty_threshold: float = 1.0
    asked_rate: float = 0.0
    calibration_images: int = 0
    on_test_images: bool = False
    change: str = ""
    corrected: Sequence[Correction] = ()
    applied: Mapping[Correction, int] = dataclasses.field(default_factory=dict)
    features: Sequence[str] = KINDS[:1]
    finetuning: Finetuning | None = None

    def __str__(self) -> str:
        if self.repeat:
            unchanged = f"Nothing here is new since update {self.number}; the model is unchanged."
            return "\n".join([unchanged, *self._corrections()])
        brought = f"{self.labeled:,} labeled and {self.unlabeled:,} unlabeled images"
        lines = [f"Update {self.number}: {printable(self.change) or brought}."]
        if self.skipped:
            lines.append(f"Files that were skipped: {len(self.skipped):,}.")
        if self.passed_over:
            lines.append(f"Images beyond what a model remembers, not read: {self.passed_over:,}.")
        lines += self._corrections()
        if self.change and not self.classes:
            return "\n".join(lines)
        if not self.classes:
            return "\n".join([*lines, "There is no class yet; `ocl-jax discover` suggests some."])
        return "\n".join([*lines, "", *self._table(), "", *self._remarks()])

    def _corrections(self) -> list[str]:
        lines = []
        for heading, counts in {
            "Labels that it corrected:": dict.fromkeys(self.corrected, 1),
            "Earlier corrections that it applied:": self.applied,
        }.items():
            lines += [heading, *(f"  {line}" for line in described(counts))] if counts else []
        if self.applied:
            lines.append(
                "To take one back, run `ocl-jax revoke MODEL` with its --update, --class or "
                "--image, and give the images again."
            )
        return lines

    def _table(self) -> list[str]:
        rows = [["Class", "Replay", "Held out", "Before", "After"]]
        for c in (c for c in self.classes if c.replay):
            before = "new" if c.new else _percent([c.before])
            rows.append([c.name, str(c.replay), str(c.held_out), before, _percent([c.after])])
        old = [c for c in self.classes if c.replay and not c.new]
        if old and any(c.new for c in self.classes):
            rows.append(_total("Mean of the earlier classes", old))
        rows.append(_total("Mean", self.classes))
        return aligned(rows)

    def _flagging(self) -> str:
        count, kind = self.calibration_images, "test" if self.on_test_images else "labeled"
        if self.false_alarm_rate is not None:
            return (
                f"An image whose novelty is above {self.novelty_threshold:.3g} is flagged as "
                f"unknown. Expected false alarms: at most {self.false_alarm_rate:.1%} over all "
                f"classes, from {count:,} {kind} images."
            )
        if not self.asked_rate:
            return "No image will be flagged as unknown."
        needed = images_needed(self.asked_rate)
        return (
            f"No image will be flagged as unknown: it takes {needed:,} {kind} images to set a "
            f"false-alarm rate of {100 * self.asked_rate:g}%, and {count:,} can serve. Give more, "
            "or a higher --false_alarm_rate."
        )

    def _remarks(self) -> list[str]:
        lines = [str(self.finetuning)] if self.finetuning else []
        if self.features != KINDS[:1]:
            lines.append(f"The model goes by the features of {' and '.join(self.features)}.")
        lines.append(self._flagging())
        if any(c.held_out for c in self.classes) and not self.on_test_images:
            lines.append(
                "For another camera or setting, see `ocl-jax evaluate` and `update --calibrate`."
            )
        if small := [
            printable(c.name) for c in self.classes if c.replay and c.held_out < ENOUGH_HELD_OUT
        ]:
            more = f" and {len(small) - _NAMED} more" if len(small) > _NAMED else ""
            lines.append(
                f"Warning: too small to measure, with fewer than {ENOUGH_HELD_OUT} held-out "
                f"images: {', '.join(small[:_NAMED])}{more}. One label in five is held out, "
                f"so that takes {5 * ENOUGH_HELD_OUT} labels a class."
            )
        return lines


def described(counts: Mapping[Correction, int]) -> list[str]:
    """Returns a line for each kind of correction, given each correction's number of images.

    >>> described({Correction(("heron",), "egret", 2): 10})
    ['update 2: the class heron is now egret (10 images)']
    """
    kinds = collections.defaultdict(list)
    for one in sorted(counts, key=lambda c: (c.update, c.old, c.source)):
        old = f"the {'label' if one.image else 'class'} {' or '.join(one.old)}"
        if one.old:
            what = f"{old} is now {one.new}" if one.new else f"{old} is removed"
        else:
            what = f"labeled {one.new} after all" if one.new else "removed or erased"
        kinds[f"update {one.update}: {what}"].append(one)
    lines = []
    for kind, members in kinds.items():
        example = members[0].source or members[0].image[:8]
        such_as = f", {'such as ' * (len(members) > 1)}{example}" if example else ""
        total = counted(sum(counts[one] for one in members), "image")
        lines.append(printable(f"{kind} ({total}{such_as})"))
    return lines


def images_needed(false_alarm_rate: float) -> int:
    """The fewest on which a threshold can be set for this rate."""
    return math.ceil(1 / false_alarm_rate - 1e-9) - 1 if false_alarm_rate else 0


def for_history(report: UpdateReport) -> dict[str, Any]:
    """What the model's history keeps of a report. It names no file."""
    counts = {name: getattr(report, name) for name in ("labeled", "unlabeled", "passed_over")}
    return counts | {
        "skipped": len(report.skipped),
        "false_alarm_rate": report.false_alarm_rate,
        "classes": [dataclasses.asdict(one) for one in report.classes],
    }


def _total(name: str, classes: Sequence[ClassReport]) -> list[str]:
    before = _percent([] if any(c.new for c in classes) else [c.before for c in classes])
    counts = sum(c.replay for c in classes), sum(c.held_out for c in classes)
    return [name, *map(str, counts), before, _percent([c.after for c in classes])]


def _percent(values: Sequence[float | None]) -> str:
    known = [value for value in values if value is not None]
    return f"{sum(known) / len(known):.1f}%" if known else "-"
