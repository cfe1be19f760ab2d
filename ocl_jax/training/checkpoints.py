"""Numbered Orbax checkpoints, each verified by a digest when it is read.

A checkpoint holds `state`, the state's arrays under their paths in the tree, and `run`, the text of
a JSON object with `format_version`, `record` and `digest`.
Orbax itself can load a flipped bit silently.
"""

import contextlib
import dataclasses
import errno
import hashlib
import json
import logging
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import numpy as np
from orbax.checkpoint import v1 as ocp

from ocl_jax.data.readers.source import DISK_FULL
from ocl_jax.errors import UserError, describe
from ocl_jax.methods import State
from ocl_jax.training.formats import require_readable
from ocl_jax.training.record import Record

FORMAT_VERSION = 1
_KEPT = 2
_OVERHEAD_BYTES = 2**20
_PATH_CHECK = "orbax.checkpoint.experimental.v1._src.saving.execution._check_directory_consistency"
_log = logging.getLogger(__name__)


class Checkpoints:
    """The checkpoints in one folder, which no other process may be using."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder.absolute()  # Orbax needs it.

    def save(self, state: State, record: Record) -> None:
        """Adds a checkpoint, and only then deletes all but the one before it."""
        arrays = {name: np.asarray(x) for name, x in _named(state).items() if x.size}
        fields = dataclasses.asdict(record)
        run = {
            "format_version": FORMAT_VERSION,
            "record": fields,
            "digest": _digest(arrays, fields),
        }
        earlier = self._newest_first()
        self._folder.mkdir(exist_ok=True)
        self._remove_unfinished()
        path = self._folder / str(int(earlier[0].name) + 1 if earlier else 0)
        # A write that fails inside Orbax can print tracebacks from its threads, so look first.
        needed = sum(array.nbytes for array in arrays.values()) + _OVERHEAD_BYTES
        if shutil.disk_usage(self._folder).free < needed:
            raise self._cannot_write(f"{os.strerror(errno.ENOSPC)} for its {needed / 1e6:.1f} MB")
        try:
            with _alone(), _quietly():
                ocp.save_checkpointables(path, {"state": arrays, "run": {"json": json.dumps(run)}})
        except Exception as error:  # Orbax and its storage library raise bare exceptions.
            self._remove_unfinished()
            causes = [os.strerror(code) for code in DISK_FULL]
            cause = next((c for c in causes if c in str(error)), describe(error))
            raise self._cannot_write(cause) from error
        for old in earlier[_KEPT - 1 :]:
            shutil.rmtree(old)

    def restore(self, template: State) -> tuple[State, Record] | None:
        """Reads the newest sound checkpoint, if any. Damaged ones are renamed, not deleted.

        Args:
            template: A state, or the shapes of one.
        """
        for path in self._newest_first():
            try:
                arrays, record = _read(path)
            except (UserError, MemoryError, PermissionError):
                raise
            except Exception:
                aside = path.with_suffix(".damaged")
                shutil.rmtree(aside, ignore_errors=True)
                path.rename(aside)
                _log.warning("checkpoint %s is damaged; going back to the point before it", aside)
                continue
            return _unflatten(arrays, template, path), Record(**record)
        return None

    def _cannot_write(self, cause: str) -> UserError:
        return UserError(
            f"cannot write a checkpoint in {self._folder}: {cause}; "
            "once there is room, the same command continues the run"
        )

    def _newest_first(self) -> list[Path]:
        paths = [path for path in self._folder.glob("*") if path.name.isdecimal()]
        return sorted(paths, key=lambda path: -int(path.name))

    def _remove_unfinished(self) -> None:
        for path in self._folder.glob("*.orbax-checkpoint-tmp*"):
            shutil.rmtree(path, ignore_errors=True)


@contextlib.contextmanager
def _alone() -> Iterator[None]:
    """Keeps Orbax from waiting for the other hosts, which never touch the folder."""
    if jax.process_count() == 1:
        yield
        return
    context = ocp.Context()
    context.multiprocessing.primary_host = jax.process_index()
    context.multiprocessing.active_processes = {jax.process_index()}
    # Orbax 0.12 compares its path with every host's, active or not, and has no option against it.
    with context, mock.patch(_PATH_CHECK, create=True):
        yield


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Orbax warns at every save that it has no arrays to merge for `run`, which is only text."""

    def matters(record: logging.LogRecord) -> bool:
        return "Skipping merge of OCDBT" not in str(record.msg)

    logging.getLogger("absl").addFilter(matters)
    try:
        yield
    finally:
        logging.getLogger("absl").removeFilter(matters)


def _named(state: State) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(state)
    return {jax.tree_util.keystr(path, simple=True, separator=":"): x for path, x in leaves}


def _read(path: Path) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    with _alone():
        stored = ocp.load_checkpointables(path)
    arrays = {name: np.asarray(x) for name, x in stored["state"].items()}
    run = json.loads(stored["run"]["json"])
    require_readable(path, run["format_version"], FORMAT_VERSION)
    if _digest(arrays, run["record"]) != run["digest"]:
        raise ValueError("the digest does not match")
    return arrays, run["record"]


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
