"""The one line in which every load says what it found."""

import dataclasses
import logging
from collections.abc import Sequence

from ocl_jax._text import counted, printable

_CLASSES_NAMED = 6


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
        """Logs the line, as a warning if it holds one.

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
        """Logs the line with any counts."""
        unused = [f"not used: {', '.join(self.unused)}"] if self.unused else []
        line = f"{place}: {'; '.join([self.layout, *counts, *unused])}."
        if self.warnings:
            line += f" Warning: {'; '.join(warning.rstrip('.') for warning in self.warnings)}."
        level = logging.WARNING if self.warnings else logging.INFO
        logging.getLogger(__name__).log(level, "%s", printable(line))


def _part(count: int, noun: str, name: str) -> str:
    return f"{counted(count, noun)} from {name}" if name else counted(count, noun)
