"""Files that appear whole or not at all, and folders that one process holds at a time."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import filelock

from ocl_jax.errors import UserError


@contextlib.contextmanager
def written_whole(path: Path, mode: str = "wb", **options: Any) -> Iterator[IO[Any]]:
    """Like `path.open`, but the file is complete and on the disk by the time it has its name."""
    # One name for all writers, so that the next one reclaims what a killed one left.
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open(mode, **options) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextlib.contextmanager
def held(folder: Path, refusal: str) -> Iterator[None]:
    """Makes a folder and holds its lock, which the system releases however the process ends."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(folder / ".lock", timeout=0)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise UserError(refusal) from None
    try:
        yield
    finally:
        lock.release()


def is_held(folder: Path) -> bool:
    """Whether some process holds a folder's lock."""
    try:
        with held(folder, ""):
            return False
    except UserError:
        return True
