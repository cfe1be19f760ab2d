"""The one exception that the command line shows without a traceback."""

import contextlib
import os
from collections.abc import Iterator

__all__ = ["UserError"]


class UserError(Exception):
    """A problem that the user can fix. The message is one line that names the cause."""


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
