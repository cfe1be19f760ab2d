"""Numbered Orbax checkpoints, of which only one that is proven damaged is ever given up.

A checkpoint holds `state`, the state's arrays under their paths in the tree; `run`, the text of a
JSON object with `format_version`, `record` and a `digest` of both; and `files.json`, with each
file's SHA-256. Orbax can load a flipped bit silently, and its errors do not tell damage from a
disk that fails for a moment. The pretrained weights around an adapter are left out of `state`.

A bucket cannot rename a folder. So checkpoint `N` is written in place, and does not count while
the file `N.unfinished` lies beside it.
"""

import contextlib
import dataclasses
import errno
import hashlib
import json
import logging
import os
import shutil
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import numpy as np

from ocl_jax import _formats
from ocl_jax.data.source import DISK_FULL
from ocl_jax.errors import DamagedError, UserError, describe
from ocl_jax.methods import State
from ocl_jax.models.pretrained import Pretrained
from ocl_jax.training import checkpoint_migration, orbax_trees
from ocl_jax.training.record import Record

FORMAT_VERSION = 1
_KEPT = 2
_OVERHEAD_BYTES = 2**20
_LISTING = "files.json"
_UNFINISHED = ".unfinished"
# Faults of the machine. Orbax's storage library has only their text in its errors.
_PASSING = (errno.EIO, errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ESTALE, errno.ETIMEDOUT)
_log = logging.getLogger(__name__)


class Checkpoints:
    """The checkpoints in one folder, which no other process may be writing.

    Args:
        folder: Where they are.
        owner: A name that new checkpoints carry, by which `owners` recognises their run.
        backbone: The run's. If it has an adapter, its own weights are neither written nor read.
    """

    def __init__(self, folder: Path, owner: str = "", backbone: nn.Module | None = None) -> None:
        self._folder, self._owner, self._pretrained = folder, owner, {}
        if isinstance(backbone, Pretrained) and backbone.adapter:
            self._pretrained = _named(backbone.pretrained_variables())

    def save(self, state: State, record: Record) -> None:
        """Adds a checkpoint, and only then deletes all but the one before it."""
        arrays = {name: np.asarray(x) for name, x in _named(state).items() if x.size}
        for name, array in self._pretrained_in(state).items():
            if np.array_equal(arrays[name], array):
                del arrays[name]
        earlier = self._newest_first()
        self._folder.mkdir(exist_ok=True)
        checkpoint_migration.remove_leftovers(self._folder)
        path = self._folder / str(int(earlier[0].name) + 1 if earlier else 0)
        self._remove_unfinished()
        # A write that fails inside Orbax can print tracebacks from its threads, so look first.
        needed = sum(array.nbytes for array in arrays.values()) + _OVERHEAD_BYTES
        if shutil.disk_usage(self._folder).free < needed:
            raise self._cannot_write(f"{os.strerror(errno.ENOSPC)} for its {needed / 1e6:.1f} MB")
        try:
            path.with_suffix(_UNFINISHED).touch()
            _write(path, arrays, dataclasses.asdict(record), self._owner)
            path.with_suffix(_UNFINISHED).unlink()
        except Exception as error:  # Orbax and its storage library raise bare exceptions.
            with contextlib.suppress(OSError):  # The next save tries again.
                self._remove_unfinished()
            raise self._cannot_write(_cause(error, *DISK_FULL) or describe(error)) from error
        for old in earlier[_KEPT - 1 :]:
            shutil.rmtree(old, ignore_errors=True)  # The next save tries again.

    def restore(self, template: State) -> tuple[State, Record] | None:
        """For the writer: the newest sound checkpoint, if any. Damaged ones are renamed.

        Args:
            template: A state, or the shapes of one.
        """
        for path in self._newest_first():
            try:
                return _restore(path, template, self._pretrained_in(template))
            except DamagedError:
                aside = path.with_suffix(".damaged")
                shutil.rmtree(aside, ignore_errors=True)
                shutil.move(path, aside)  # It copies where it cannot rename.
                _log.warning("checkpoint %s is damaged; going back to the point before it", aside)
        return None

    def newest(self, template: State) -> tuple[State, Record] | None:
        """For a reader, which changes nothing: the newest checkpoint, or a `DamagedError`."""
        known = self._pretrained_in(template)
        return next((_restore(path, template, known) for path in self._newest_first()), None)

    def owners(self) -> set[str]:
        """The `owner` of each checkpoint that names one."""
        listings = filter(None, map(_listing, self._newest_first()))
        return {listing["owner"] for listing in listings}

    def _pretrained_in(self, state: State) -> dict[str, np.ndarray]:
        """The pretrained arrays under their names in a state, also within a teacher or average."""
        names = _named(state)
        return {
            name: x for end, x in self._pretrained.items() for name in names if name.endswith(end)
        }

    def _cannot_write(self, cause: str) -> UserError:
        return UserError(
            f"cannot write a checkpoint in {self._folder}: {cause}; "
            "once that is mended, the same command continues the run"
        )

    def _newest_first(self) -> list[Path]:
        # Not `glob`, which takes a folder that it cannot list for an empty one.
        paths = set(self._folder.iterdir() if self._folder.exists() else ())
        numbered = [
            p for p in paths if p.name.isdecimal() and p.with_suffix(_UNFINISHED) not in paths
        ]
        return sorted(numbered, key=lambda path: -int(path.name))

    def _remove_unfinished(self) -> None:
        for marker in self._folder.glob(f"[0-9]*{_UNFINISHED}"):
            if (path := marker.with_suffix("")).exists():
                shutil.rmtree(path)
            marker.unlink()  # Only now, or what is left of the folder would count.


def _named(state: Any) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(state)
    return {jax.tree_util.keystr(path, simple=True, separator=":"): x for path, x in leaves}


def _write(path: Path, arrays: dict[str, np.ndarray], record: dict[str, Any], owner: str) -> None:
    run = {"format_version": FORMAT_VERSION, "record": record, "digest": _digest(arrays, record)}
    orbax_trees.write(path / "state", arrays)
    orbax_trees.write(path / "run", {"json": json.dumps(run)})
    files = {file.relative_to(path).as_posix(): _file_digest(file) for file in _files_in(path)}
    listing = {"format_version": FORMAT_VERSION, "owner": owner, "files": files}
    _formats.write_json(path / _LISTING, listing)


def _restore(path: Path, template: State, known: dict[str, np.ndarray]) -> tuple[State, Record]:
    try:
        arrays, record = _read(path)
    except UserError:
        raise
    except Exception as error:
        raise UserError(
            f"cannot read the checkpoint {path}: {_cause(error, *_PASSING) or describe(error)}; "
            "it is left as it is, so try again"
        ) from error
    return _unflatten(known | arrays, template, path), Record(**record)


def _read(path: Path) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """Raises `DamagedError` only if the files could be read, and are not what was written."""
    if not (listing := _listing(path)):
        return _read_unlisted(path)
    if any(_file_digest(path / name) != digest for name, digest in listing["files"].items()):
        raise DamagedError(f"{path} is damaged: a file does not match its checksum")
    return _load(path)


def _read_unlisted(path: Path) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """With no checksums, damage is a failure that recurs while every file can be read."""
    for _ in range(2):
        try:
            return _load(path)
        except (UserError, MemoryError):
            raise
        except Exception as error:
            failure = error
        for file in _files_in(path):
            _file_digest(file)
    of_the_system = isinstance(failure, OSError) and not isinstance(failure, FileNotFoundError)
    if of_the_system or _cause(failure, *_PASSING):
        raise failure
    raise DamagedError(f"{path} is damaged: {describe(failure)}") from failure


def _load(path: Path) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    run = json.loads(orbax_trees.read(path / "run")["json"])
    _formats.require_readable(path, run["format_version"], FORMAT_VERSION)
    arrays = {name: np.asarray(x) for name, x in orbax_trees.read(path / "state").items()}
    if _digest(arrays, run["record"]) != run["digest"]:
        raise DamagedError(f"{path} is damaged: it does not match its digest")
    return arrays, run["record"]


def _listing(path: Path) -> dict[str, Any] | None:
    """A checkpoint's `files.json`. Losing it does not make the other files damaged."""
    try:
        listing = _formats.read_json(path / _LISTING, FORMAT_VERSION)
    except (FileNotFoundError, DamagedError):
        return None
    return listing if "checksum" in listing else None


def _files_in(path: Path) -> list[Path]:
    return sorted(entry for entry in path.rglob("*") if entry.is_file())


def _file_digest(path: Path) -> str | None:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except FileNotFoundError:
        return None


def _cause(error: Exception, *codes: int) -> str:
    """The text of the first of these system errors that an exception mentions, or nothing."""
    return next((text for text in map(os.strerror, codes) if text in str(error)), "")


def _unflatten(arrays: dict[str, np.ndarray], template: State, path: Path) -> State:
    leaves = []
    for name, wanted in _named(template).items():
        array = arrays.get(name) if wanted.size else np.zeros(wanted.shape, wanted.dtype)
        if array is None or (array.shape, array.dtype) != (wanted.shape, wanted.dtype):
            raise UserError(f"{path} belongs to another model: {name} does not fit this one")
        leaves.append(array)
    return jax.device_put(jax.tree.unflatten(jax.tree.structure(template), leaves))


def _digest(arrays: dict[str, np.ndarray], record: dict[str, Any]) -> str:
    digest = hashlib.sha256(json.dumps(record, sort_keys=True).encode())
    for name, array in sorted(arrays.items()):
        digest.update(f"{name} {array.dtype} {array.shape}".encode())
        digest.update(array.tobytes())
    return digest.hexdigest()
