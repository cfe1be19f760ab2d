"""The exception for problems that a user can fix, which commands show without a traceback."""

import contextlib
import os
import re
import traceback
from collections.abc import Container, Iterator

__all__ = ["UserError"]

_LINE_BREAK = re.compile("[\n\r\v\f\x1c-\x1e\x85\u2028\u2029]")


class UserError(Exception):
    """A problem that the user can fix. The message is one line that names the cause."""

    def __str__(self) -> str:
        # It may quote a damaged file, with line breaks and at any length.
        text = _LINE_BREAK.sub(lambda found: ascii(found[0])[1:-1], super().__str__())
        return text if len(text) <= 4000 else f"{text[:2500]} ... {text[-1000:]}"


class DamagedError(UserError):
    """A stored file was read in full, and is not what was written."""


class DivergedError(UserError):
    """Training made the loss or the weights infinite or NaN."""


class MissingDataError(UserError):
    """A data set cannot be had without its path. Each command has its own `option` for that."""

    def __init__(self, cause: str, advice: str = "", option: str = "--config.data.path") -> None:
        super().__init__(f"{cause} give the place of your own copy with {option}.{advice}")
        self.parts = cause, advice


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
def reporting_os_errors(place: str | os.PathLike[str]) -> Iterator[None]:
    """Turns a full disk, a lack of permission and the like into a `UserError`."""
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise UserError(
            f"cannot use {error.filename or place}: {error.strerror or error}"
        ) from error
