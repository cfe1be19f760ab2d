"""What a reader returns, and how it reports a file that it cannot read."""

import contextlib
import dataclasses
import errno
from collections.abc import Iterable, Iterator

import numpy as np

from ocl_jax.data.origin import Origin
from ocl_jax.errors import UserError, describe

NO_LABEL = -1
DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
OFFICIAL_FILES = Origin("the official files")


@dataclasses.dataclass(frozen=True)
class Encoded:
    """One image, still in its file format.

    Attributes:
        name: What an error message calls it.
        content: The file's bytes, or the error met in fetching them, so that one unreadable file
            does not hide the next.
        label: Its class, or `NO_LABEL`.
    """

    name: str
    content: bytes | Exception
    label: int


@dataclasses.dataclass(frozen=True)
class Pixels:
    """Images that need no decoding.

    Attributes:
        name: What an error message calls them.
        images: uint8 `[N, H, W, 3]`.
        labels: Integers `[N]`.
    """

    name: str
    images: np.ndarray
    labels: np.ndarray


Record = Encoded | Pixels


@dataclasses.dataclass(frozen=True)
class Source:
    """A data set that has been recognised but not decoded. Each part can be iterated once."""

    class_names: tuple[str, ...]
    train: Iterable[Record]
    test: Iterable[Record] = ()
    origin: Origin = OFFICIAL_FILES


@contextlib.contextmanager
def reading(name: str) -> Iterator[None]:
    """Blames the file `name` for whatever goes wrong inside, except a full disk.

    Parsers raise nearly every kind of exception on damaged input, so no narrower catch works.
    """
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno in DISK_FULL:
            raise
        raise UserError(f"{name} is damaged or unreadable: {describe(error)}.") from error
