"""The one exception that is shown without a traceback, and how others are turned into it."""

import contextlib
import os
import traceback
from collections.abc import Container, Iterator

__all__ = ["UserError"]


class UserError(Exception):
    """A problem that the user can fix. The message is one line that names the cause."""


class DamagedError(UserError):
    """A stored file was read in full, and is not what was written."""


def describe(error: BaseException) -> str:
    """Returns the gist of another library's exception, on one line."""
    text = error.strerror if isinstance(error, OSError) and error.strerror else str(error)
    lines = text.strip().splitlines()
    return lines[0][:200].rstrip(".") if lines else type(error).__name__


def last_place(error: BaseException, files: Container[str]) -> str:
    """The innermost place in these files that an exception passed through, or nothing."""
    frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename in files]
    return f"{frames[-1].filename}, line {frames[-1].lineno}" if frames else ""


@contextlib.contextmanager
def blaming(place: str | os.PathLike[str]) -> Iterator[None]:
    """Turns a full disk, a lack of permission and the like into a `UserError`."""
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise UserError(
            f"cannot use {error.filename or place}: {error.strerror or error}"
        ) from error
