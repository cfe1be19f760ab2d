"""Changes to a model that need no file: renaming, merging, removing, erasing and revoking."""

import contextlib
import dataclasses
import hashlib
import logging
import re
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from ocl_jax._options import suggestion
from ocl_jax._text import counted, printable
from ocl_jax.data.feature_cache import FeatureCache
from ocl_jax.data.naming import class_name, tidy, unify_spellings
from ocl_jax.errors import DamagedError, UserError
from ocl_jax.learner import labels
from ocl_jax.learner.features import key_of
from ocl_jax.learner.storage import examples
from ocl_jax.learner.storage.examples import UNLABELED, Examples
from ocl_jax.learner.storage.folder import Folder
from ocl_jax.learner.storage.index import Entry
from ocl_jax.learner.storage.ledger import Ledger, id_when_erased
from ocl_jax.learner.storage.model import Model
from ocl_jax.learner.updating import intake, refit
from ocl_jax.learner.updating.report import UpdateReport

_ID = re.compile(r"[0-9a-f]{8,32}")
_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Edit:
    """A model whose folder is locked for one change.

    Attributes:
        folder: The model's folder.
        history: Its updates so far.
        model: The model that the last of them left.
        ledger: Its corrections, to which the change adds.
        fingerprint: A digest of the command.
    """

    folder: Folder
    history: list[Entry]
    model: Model
    ledger: Ledger
    fingerprint: str


def perform(
    folder: Folder, change: Callable[..., UpdateReport], *arguments: object
) -> UpdateReport:
    """Makes one of this module's changes. Repeating the last one, as after a kill, is no error."""
    folder.updates()  # Locking would make a new model.
    fingerprint = hashlib.sha256(ascii((change.__name__, arguments)).encode()).hexdigest()
    with folder.locked() as history:
        model, ledger = Model.latest(folder, history), Ledger(folder, history)
        ledger.load_labels(model.classes, model.examples)
        try:
            return change(Edit(folder, history, model, ledger, fingerprint), *arguments)
        except _NotFoundError:
            if history[-1]["fingerprint"] != fingerprint:
                raise
            return UpdateReport(len(history), repeat=True)


class _NotFoundError(UserError):
    """The model lacks the class, the image or the correction that a command names."""


def rename(edit: Edit, old: str, new: str) -> UpdateReport:
    """Changes nothing but a class's name."""
    classes, number, new = edit.model.classes, number_of(edit.model, old), _checked_name(new)
    others = classes[:number] + classes[number + 1 :]
    if (same := unify_spellings([new], others)[new]) in others:
        raise UserError(f"there is a class {same!r} already; to join the two, merge them")
    if new == classes[number]:
        raise UserError(f"{new!r} is its name already")
    intake.extend_classes(others, [new])  # For its warning of look-alike names.
    edit.ledger.rename({classes[number]: new})
    names = [*others[:number], new, *others[number:]]
    return _commit_without_refit(edit, names, f"renamed {classes[number]} to {new}")


def merge(edit: Edit, classes: Sequence[str], into: str) -> UpdateReport:
    """Makes one class of several. `into` may be one of them, another class, or a new name."""
    model, into = edit.model, _checked_name(into)
    into = unify_spellings([into], model.classes)[into]
    parts = sorted({model.classes[number_of(model, name)] for name in classes} - {into})
    if len(parts) + (into in model.classes) < 2:
        raise UserError("merging takes at least two classes; to change a name, rename it")
    change = f"merged {', '.join(parts)} into {into}"
    entry, report = _refitted(edit, dict.fromkeys(parts, into), set(), change)
    edit.folder.commit([*edit.history, entry])
    return report


def remove(edit: Edit, classes: Sequence[str], images: Sequence[str]) -> UpdateReport:
    """Removes classes with their labeled images, and single images."""
    if not (classes or images):
        raise UserError("name the classes or the images to remove")
    model = edit.model
    gone = sorted({model.classes[number_of(model, name)] for name in classes})
    sources = dict.fromkeys(edit.ledger.labels, "") | _sources(model)
    keys = _keys_of(edit.folder, images, sources)
    for key in sorted(keys):
        edit.ledger.remove(key, sources[key])
    change = "removed " + ", ".join([*gone, *[counted(len(keys), "image")] * bool(keys)])
    entry, report = _refitted(edit, dict.fromkeys(gone, ""), keys, change)
    edit.folder.commit([*edit.history, entry])
    return report


def erase(edit: Edit, images: Sequence[str]) -> UpdateReport:
    """Removes images, and gives up the earlier updates, since their heads were fitted to them."""
    if not images:
        raise UserError("name the images to erase")
    folder, models = edit.folder, [edit.model]
    for earlier in (entry for entry in edit.history[:-1] if "files" in entry):
        with contextlib.suppress(DamagedError):
            models.append(Model.load(folder, earlier))
    sources = dict.fromkeys(edit.ledger.labels, "") | edit.ledger.sources()
    for model in models:
        sources |= {key: name or sources.get(key, "") for key, name in _sources(model).items()}
    keys = _keys_of(folder, images, sources)
    for key in sorted(keys):
        edit.ledger.erase(key)
    entry, report = _refitted(edit, {}, keys, f"erased {counted(len(keys), 'image')}")
    cached = [*keys, *(key_of(str(folder.image(key))) for key in keys)]
    for digest in {one.backbone.digest for one in models}:
        with contextlib.closing(FeatureCache(digest, edit.model.backbone.image_size)) as cache:
            cache.erase(cached)
    folder.commit([*edit.history, entry], erasing=True)
    if refit.is_finetuned(edit.history):
        _log.warning("Warning: the fine-tuned backbone may have learned from them, and stays.")
    return report


def revoke(
    edit: Edit, classes: Sequence[str], images: Sequence[str], updates: Sequence[int]
) -> UpdateReport:
    """Drops the corrections of these old class names and images, and those that updates made."""
    if not (classes or images or updates):
        raise UserError("name the classes, the images or the updates whose corrections to revoke")
    ledger = edit.ledger
    erased = {image: ledger.images.get(id_when_erased(key_of(image))) for image in images}
    keys = _keys_of(
        edit.folder, [i for i in images if not erased[i]], ledger.sources(), "corrections"
    )
    found = {*filter(None, erased.values()), *(ledger.images[key.hex()] for key in keys)}
    wanted = {
        f"the class {n!r}": [c for c in ledger if not c.image and tidy(n) in c.old] for n in classes
    }
    wanted |= {f"update {n}": [c for c in ledger if c.update == n] for n in updates}
    for subject, corrections in wanted.items():
        if not corrections:
            raise _NotFoundError(f"there is no correction of {subject}; see `ocl-jax corrections`")
        found.update(corrections)
    for correction in found:
        ledger.revoke(correction)
    change = f"revoked {counted(len(found), 'correction')}"
    return _commit_without_refit(edit, edit.model.classes, change)


def number_of(model: Model, name: str) -> int:
    """Returns the number of the class that the user means."""
    meant = unify_spellings([tidy(name)], model.classes)[tidy(name)]
    if meant not in model.classes:
        hint = suggestion(name, model.classes) or "; `ocl-jax classes` lists them"
        raise _NotFoundError(f"the model has no class {name!r}{printable(hint)}")
    return model.classes.index(meant)


def _checked_name(text: str) -> str:
    if not (name := class_name(text)):
        raise UserError(f"{text!r} cannot be a class's name")
    labels.check_class_name(name, "the command")
    return name


def _sources(model: Model) -> dict[bytes, str]:
    remembered = Examples.join(model.calibration, model.examples)
    return dict(zip(remembered.key_list(), remembered.sources, strict=True))


def _keys_of(
    folder: Folder, images: Sequence[str], sources: Mapping[bytes, str], verb: str = "images"
) -> set[bytes]:
    """Returns the keys of images that are named by a file, an id or a source.

    Args:
        folder: The model's folder.
        images: The names.
        sources: The source of each image that may be meant, by its key.
        verb: The command that lists those images.
    """
    found, originals = set(), folder.copies(sources, images)
    for image in images:
        if digest := key_of(image):
            matches = {originals.get(digest, digest)} & sources.keys()
        else:
            matches = {key for key, source in sources.items() if source == image != ""}
            matches |= {k for k in sources if _ID.fullmatch(image) and k.hex().startswith(image)}
        if len(matches) != 1:
            problem = f"{len(matches)} images" if matches else "no image"
            raise _NotFoundError(
                f"the model has {problem} {image!r} among its {verb}; give a file's path, or a "
                f"source or at least 8 letters of an id as `ocl-jax {verb}` lists them"
            )
        found |= matches
    return found


def _commit_without_refit(edit: Edit, classes: Sequence[str], change: str) -> UpdateReport:
    last = edit.history[-1]
    rows = zip(last["report"]["classes"], classes, strict=True)
    report = last["report"] | {"labeled": 0, "unlabeled": 0}
    report["classes"] = [row | {"name": name, "new": False} for row, name in rows]
    entry = last | {"classes": list(classes), "report": report, "time": refit.now()}
    entry |= {"fingerprint": edit.fingerprint, "finetune_epochs": 0, "change": change}
    edit.folder.commit([*edit.history, edit.ledger.saved_into(entry, edit.model.examples)])
    return UpdateReport(len(edit.history) + 1, change=change)


def _refitted(
    edit: Edit, renamed: Mapping[str, str], keys: set[bytes], change: str
) -> tuple[Entry, UpdateReport]:
    """Refits without the images of these keys. A class goes if it is renamed to nothing."""
    folder, history, model = edit.folder, edit.history, edit.model
    names = [renamed.get(name, name) for name in model.classes]
    edit.ledger.rename(renamed)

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
    entry |= {"change": change, "fingerprint": edit.fingerprint}
    return edit.ledger.saved_into(entry, memory), report
