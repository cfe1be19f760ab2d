"""Files that appear whole or not at all, and folders that one process holds at a time."""

import contextlib
import os
import re
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import filelock

from ocl_jax.errors import UserError

_WRITERS_LOCK = re.compile(r"\.[0-9a-f]{32}\.writing")
_CROWDED = 1000
# Folders of more entries than that are searched once a process, or filling one would be quadratic.
_crowded_folders: set[Path] = set()


def path_of(place: str | os.PathLike[str]) -> Path:
    """Expands `~`. `Path.expanduser` would raise at a name such as ~old, and expand ./~ too."""
    return Path(os.path.expanduser(place))  # noqa: PTH111


@contextlib.contextmanager
def written_whole(path: Path, mode: str = "wb", **options: Any) -> Iterator[IO[Any]]:
    """Like `path.open`, but the file is complete and on the disk by the time it has its name.

    Each writer fills a temporary file of its own, and the last one to finish wins. It holds a lock
    beside that file, by which later writers in the folder know whether it was killed.
    """
    lock = path.with_name(f".{uuid.uuid4().hex}.writing")
    partial = lock.with_suffix(".partial")
    try:
        _reclaim(path.parent)
        with _owning(lock, wait=True):
            with partial.open(mode, **options) as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
    except OSError as error:
        if error.filename in (str(lock), str(partial)):
            error.filename = str(path)  # The name that the user knows.
        raise


def _reclaim(folder: Path) -> None:
    """Deletes what killed writers left in a folder."""
    if folder.absolute() in _crowded_folders:
        return
    names = [entry.name for entry in os.scandir(folder)]
    if len(names) > _CROWDED:
        _crowded_folders.add(folder.absolute())
    for name in filter(_WRITERS_LOCK.fullmatch, names):
        # Its writer may be alive, or another user.
        with contextlib.suppress(OSError), _owning(folder / name, wait=False):
            pass


@contextlib.contextmanager
def _owning(lock: Path, wait: bool) -> Iterator[None]:
    """Holds a writer's lock, and then deletes it with its temporary file."""
    with filelock.FileLock(lock, blocking=wait):
        try:
            yield
        finally:
            lock.with_suffix(".partial").unlink(missing_ok=True)
            with contextlib.suppress(OSError):  # Windows deletes it on release.
                lock.unlink()


@contextlib.contextmanager
def locked(folder: Path, refusal: str) -> Iterator[None]:
    """Makes a folder and holds its lock, which the system releases however the process ends."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        turn = filelock.FileLock(folder / ".lock").acquire(timeout=0)
    except filelock.Timeout:
        raise UserError(refusal) from None
    with turn:
        yield


def is_locked(folder: Path) -> bool:
    """Whether some process holds a folder's lock."""
    try:
        with locked(folder, ""):
            return False
    except UserError:
        return True
