"""`model.json`, which lists a model's updates, and its backup.

The backup is written first, so it is never older than `model.json`. After a kill it may be one
change ahead, and that change's files are all there, since deletion waits for both.
"""

import dataclasses
from pathlib import Path
from typing import Any

from ocl_jax import _formats
from ocl_jax.errors import DamagedError, UserError
from ocl_jax.learner.storage import migration

FORMAT_VERSION = 3
NAME, BACKUP = "model.json", "model.backup.json"

# What is read of an entry, nested as it is stored. A file without a checksum may lack any of it.
_ENTRY: dict[str, Any] = {
    **dict.fromkeys(("time", "backbone_name", "fingerprint"), str),
    **dict.fromkeys(("false_alarm_rate", "finetune_epochs"), int | float),
    "backbone": dict,
    "report": {"labeled": int, "unlabeled": int, "classes": [{"name": str, "new": bool}]},
    "classes": [str],
}

Entry = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Index:
    """The content of `model.json`.

    Attributes:
        history: An entry for each update, oldest first.
        unfinished: `update` or `rollback`, from that command's commit until it has tidied up. By
            this, the same command knows after a kill that the change is already made.
    """

    history: list[Entry]
    unfinished: str = ""


def read(folder: Path) -> Index:
    """A folder's index, which is empty where a model may yet be made.

    Raises:
        DamagedError: `model.json` is damaged or lost. The message says how to get it back.
        UserError: The folder is no model's.
    """
    if (folder / NAME).exists():
        try:
            return _parse(folder / NAME)
        except DamagedError as error:
            raise DamagedError(f"{error}; {_remedy(folder)}") from error
    if folder.exists() and not folder.is_dir():
        raise UserError(f"{folder} is a file, not a model folder")
    if any(not path.name.startswith(".") for path in folder.glob("*")):
        problem = f"{folder} is not a model folder: it has files but no {NAME}"
        raise (
            DamagedError(f"{problem}; {_remedy(folder)}") if backup(folder) else UserError(problem)
        )
    return Index([])


def backup(folder: Path) -> Index | None:
    """The backup, if there is a sound one."""
    try:
        return _parse(folder / BACKUP)
    except (FileNotFoundError, DamagedError):
        return None


def write(folder: Path, index: Index) -> None:
    """Replaces both files. An empty index has no backup, which a kill could leave by itself."""
    content: dict[str, Any] = {"format_version": FORMAT_VERSION, "updates": index.history}
    if index.unfinished:
        content["unfinished"] = index.unfinished
    for name in (BACKUP, NAME) if index.history else (NAME,):
        _formats.write_json(folder / name, content)


def _parse(path: Path) -> Index:
    content = _formats.read_json(path, FORMAT_VERSION)
    updates: Any = content.get("updates")
    if not _has_form(updates, [_ENTRY]):
        raise DamagedError(f"{path} is damaged: its list of updates is incomplete")
    if content["format_version"] < FORMAT_VERSION:
        updates = migration.with_corrections(updates)
    return Index(updates, content.get("unfinished", ""))


def _has_form(value: Any, form: Any) -> bool:
    if isinstance(form, list):
        return isinstance(value, list) and all(_has_form(item, form[0]) for item in value)
    if isinstance(form, dict):
        return isinstance(value, dict) and all(_has_form(value.get(k), v) for k, v in form.items())
    return isinstance(value, form)


def _remedy(folder: Path) -> str:
    if not (spare := backup(folder)):
        return "restore it from a copy of the folder"
    number = len(spare.history)
    before = f", or --rollback for update {number - 1}" if number > 1 else ""
    return f"copy {BACKUP} to {NAME} for update {number}{before}"
