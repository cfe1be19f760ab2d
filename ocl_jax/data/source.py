"""What a reader returns, the line that says what it found, and how it blames a file."""

import contextlib
import dataclasses
import errno
import logging
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from ocl_jax._text import counted, printable
from ocl_jax.errors import UserError, describe

NO_LABEL = -1
DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_CLASSES_NAMED = 6


class OtherDataError(UserError):
    """The files hold another data set than the one that was named."""


@dataclasses.dataclass(frozen=True)
class Origin:
    """How a reader understood its files.

    Attributes:
        layout: The layout's name, such as "class folders".
        train: What the files call the training part, if they name it.
        test: What they call the test part, likewise.
        unused: The other parts.
        warnings: What the user should check, such as an encoding or files that were left out.
    """

    layout: str
    train: str = ""
    test: str = ""
    unused: Sequence[str] = ()
    warnings: Sequence[str] = ()

    def with_warnings(self, *warnings: str) -> "Origin":
        """Returns a copy with more warnings."""
        return dataclasses.replace(self, warnings=(*self.warnings, *warnings))

    def announce(self, place: str, class_names: Sequence[str], train: int, test: int) -> None:
        """Logs one line on what a reader found, as a warning if there are any warnings.

        Args:
            place: The path or the name that the user gave.
            class_names: The classes that were found.
            train: The number of training images.
            test: The number of test images.
        """
        classes = counted(len(class_names), "class", "classes")
        if class_names:
            more = ["..."] if len(class_names) > _CLASSES_NAMED else []
            classes += f" ({', '.join([*class_names[:_CLASSES_NAMED], *more])})"
        tested = [_part(test, "test image", self.test)] if test else []
        self.log(place, classes, _part(train, "training image", self.train), *tested)

    def log(self, place: str, *counts: str) -> None:
        """Logs one line with the layout, the parts and any counts."""
        unused = [f"not used: {', '.join(self.unused)}"] if self.unused else []
        line = f"{place}: {'; '.join([self.layout, *counts, *unused])}."
        if self.warnings:
            line += f" Warning: {'; '.join(warning.rstrip('.') for warning in self.warnings)}."
        level = logging.WARNING if self.warnings else logging.INFO
        logging.getLogger(__name__).log(level, "%s", printable(line))


def _part(count: int, noun: str, name: str) -> str:
    return f"{counted(count, noun)} from {name}" if name else counted(count, noun)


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

    def renumbered(
        self, names: tuple[str, ...], numbers: Sequence[int | None], *warnings: str
    ) -> "Source":
        """Returns other classes, given each label's new number, or None to drop its images."""
        # The last element is what `NO_LABEL`, as an index, selects.
        is_kept = np.array([*(number is not None for number in numbers), True])
        new = np.array([*(number or 0 for number in numbers), NO_LABEL])

        def part(records: Iterable[Record]) -> Iterator[Record]:
            for record in records:
                if isinstance(record, Pixels):
                    rows = is_kept[record.labels]
                    images = record.images if rows.all() else record.images[rows]
                    yield Pixels(record.name, images, new[record.labels[rows]])
                elif is_kept[record.label]:
                    yield dataclasses.replace(record, label=int(new[record.label]))

        return Source(
            names, part(self.train), part(self.test), self.origin.with_warnings(*warnings)
        )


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
