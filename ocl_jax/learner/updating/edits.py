"""Changes to a model that need no file: renaming, merging, removing and erasing."""

import contextlib
import dataclasses
import logging
import re
from collections.abc import Iterator, Sequence

import numpy as np

from ocl_jax._options import suggestion
from ocl_jax._text import counted, printable
from ocl_jax.data.feature_cache import FeatureCache
from ocl_jax.data.naming import class_name, unify_spellings
from ocl_jax.errors import DamagedError, UserError
from ocl_jax.learner.inputs import labels
from ocl_jax.learner.inputs.features import key_of
from ocl_jax.learner.storage import examples
from ocl_jax.learner.storage.examples import UNLABELED, Examples
from ocl_jax.learner.storage.folder import Folder
from ocl_jax.learner.storage.index import Entry
from ocl_jax.learner.storage.model import Model
from ocl_jax.learner.updating import intake, refit
from ocl_jax.learner.updating.report import UpdateReport

_ID = re.compile(r"[0-9a-f]{8,32}")
_log = logging.getLogger(__name__)


def rename(folder: Folder, old: str, new: str) -> int:
    """Changes nothing but the name, and returns the update's number."""
    with _opened(folder) as (history, model):
        number, new = number_of(model, old), _checked_name(new)
        others = model.classes[:number] + model.classes[number + 1 :]
        if (same := unify_spellings([new], others)[new]) in others:
            raise UserError(f"there is a class {same!r} already; to join the two, merge them")
        if new == model.classes[number]:
            raise UserError(f"{new!r} is its name already")
        intake.extend_classes(others, [new])  # For its warning of look-alike names.
        classes = [*others[:number], new, *others[number:]]
        rows = zip(history[-1]["report"]["classes"], classes, strict=True)
        report = history[-1]["report"] | {"labeled": 0, "unlabeled": 0}
        report["classes"] = [row | {"name": name, "new": False} for row, name in rows]
        entry = {"classes": classes, "report": report, "time": refit.now(), "fingerprint": ""}
        entry |= {"finetune_epochs": 0, "change": f"renamed {model.classes[number]} to {new}"}
        folder.commit([*history, history[-1] | entry])
        return len(history) + 1


def merge(folder: Folder, classes: Sequence[str], into: str) -> UpdateReport:
    """Makes one class of several. `into` may be one of them, another class, or a new name."""
    with _opened(folder) as (history, model):
        into = _checked_name(into)
        into = unify_spellings([into], model.classes)[into]
        parts = {model.classes[number_of(model, name)] for name in classes}
        if len(parts | ({into} & set(model.classes))) < 2:
            raise UserError("merging takes at least two classes; to change a name, rename it")
        names = [into if name in parts else name for name in model.classes]
        change = f"merged {', '.join(sorted(parts - {into}))} into {into}"
        entry, report = _changed(folder, history, model, names, set(), change)
        folder.commit([*history, entry])
        return report


def remove(folder: Folder, classes: Sequence[str], images: Sequence[str]) -> UpdateReport:
    """Removes classes with their labeled images, and single images."""
    if not (classes or images):
        raise UserError("name the classes or the images to remove")
    with _opened(folder) as (history, model):
        gone = sorted({model.classes[number_of(model, name)] for name in classes})
        keys = _keys_of(folder, images, Examples.join(model.examples, model.calibration))
        names = ["" if name in gone else name for name in model.classes]
        change = "removed " + ", ".join([*gone, *[counted(len(keys), "image")] * bool(keys)])
        entry, report = _changed(folder, history, model, names, keys, change)
        folder.commit([*history, entry])
        return report


def erase(folder: Folder, images: Sequence[str]) -> UpdateReport:
    """Removes images, and gives up the earlier updates, since their heads were fitted to them."""
    if not images:
        raise UserError("name the images to erase")
    with _opened(folder) as (history, model):
        models = [model]
        for earlier in (entry for entry in history[:-1] if "files" in entry):
            with contextlib.suppress(DamagedError):
                models.append(Model.load(folder, earlier))
        remembered = Examples.join(*(part for m in models for part in (m.examples, m.calibration)))
        keys = _keys_of(folder, images, remembered)
        change = f"erased {counted(len(keys), 'image')}"
        entry, report = _changed(folder, history, model, model.classes, keys, change)
        cached = [*keys, *(key_of(str(folder.image(key))) for key in keys)]
        for digest in {one.backbone.digest for one in models}:
            with contextlib.closing(FeatureCache(digest, model.backbone.image_size)) as cache:
                cache.erase(cached)
        folder.commit([*history, entry], erasing=True)
        if refit.is_finetuned(history):
            _log.warning("Warning: the fine-tuned backbone may have learned from them, and stays.")
        return report


def number_of(model: Model, name: str) -> int:
    """The number of the class that the user means."""
    meant = unify_spellings([class_name(name)], model.classes)[class_name(name)]
    if meant not in model.classes:
        hint = suggestion(name, model.classes) or "; `ocl-jax classes` lists them"
        raise UserError(f"the model has no class {name!r}{printable(hint)}")
    return model.classes.index(meant)


@contextlib.contextmanager
def _opened(folder: Folder) -> Iterator[tuple[list[Entry], Model]]:
    folder.updates()  # Locking would make a new model.
    with folder.locked() as history:
        yield history, Model.latest(folder, history)


def _checked_name(text: str) -> str:
    if not (name := class_name(text)):
        raise UserError(f"{text!r} cannot be a class's name")
    labels.check_class_name(name, "the command")
    return name


def _keys_of(folder: Folder, images: Sequence[str], remembered: Examples) -> set[bytes]:
    """The keys of images that are named by a file, an id or a source."""
    keys, found = remembered.key_list(), set()
    originals = folder.copies(keys, images)
    for image in images:
        digest = key_of(image)
        matches = {originals.get(digest, digest)} & set(keys)
        if not digest:
            matches = {
                key
                for key, source in zip(keys, remembered.sources, strict=True)
                if source == image != ""
            }
            matches |= {key for key in keys if _ID.fullmatch(image) and key.hex().startswith(image)}
        if len(matches) != 1:
            problem = f"{len(matches)} images" if matches else "no image"
            raise UserError(
                f"the model has {problem} {image!r}; give a file's path, or a source or at least "
                "8 letters of an id as `ocl-jax images` lists them"
            )
        found |= matches
    return found


def _changed(
    folder: Folder,
    history: list[Entry],
    model: Model,
    names: Sequence[str],
    keys: set[bytes],
    change: str,
) -> tuple[Entry, UpdateReport]:
    """Refits without the images of these keys. Each class gets its one of `names`, or goes."""

    def kept(rows: Examples) -> Examples:
        is_gone = np.array([*(not name for name in names), False])[rows.labels]
        return rows[~is_gone & ~rows.with_keys(keys)]

    def renumbered(rows: Examples) -> Examples:
        numbers = [classes.index(name) if name in classes else UNLABELED for name in (*names, "")]
        return dataclasses.replace(rows, labels=np.array(numbers, np.int32)[rows.labels])

    memory = kept(model.examples)
    classes = tuple(dict.fromkeys(names[n] for n in np.unique(memory.labels[memory.labeled])))
    memory, tests = (
        examples.merge(renumbered(memory), memory[:0]),
        renumbered(kept(model.calibration)),
    )
    rate, is_finetuned = history[-1]["false_alarm_rate"], refit.is_finetuned(history)
    new, report = refit.refit(
        classes, model.backbone, memory, tests[tests.labeled], rate, is_finetuned
    )
    old = dataclasses.replace(model, classes=tuple(names))
    rows = tuple(refit.class_reports(old, memory.features[memory.held_out], new))
    report = dataclasses.replace(report, number=len(history) + 1, classes=rows, change=change)
    entry = refit.entry_of(new, folder, report, history[-1]["backbone_name"])
    return entry | {"change": change}, report
