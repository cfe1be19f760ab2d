"""The options with which a user says how folders and tables are to be read."""

import csv
import dataclasses
import fnmatch
import functools
import shlex
from typing import ClassVar

from ocl_jax.data import naming

NONE = "none"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Layout:
    """How to read image files. An ordinary layout needs no option, and a refusal names its own.

    Attributes:
        table: The tables or lists in the data's folder to read, with commas between them and `*`
            for any text. No other is then looked at.
        image_column: The column of a table that has the images, by its name or its number from 1.
        label_column: The column that has the labels, or `none` to take them from the folders.
        part_column: The column that has the parts, or `none` if a table's rows are all one part.
        train_part: The parts to train on, with commas between them: folders, tables or values.
        test_part: The name of the part to test on.
        ignore: Files and folders to leave out, with commas between them and `*` for any text.
        allow_classes: Names that are classes though they look like something else, such as `NA`,
            `test` or `masks`; or `*` for all but the folders of parts.
        no_label: Further labels and folders whose images have no label, such as `-1`.
    """

    prefix: ClassVar[str] = "--config.data."

    table: str = ""
    image_column: str = ""
    label_column: str = ""
    part_column: str = ""
    train_part: str = ""
    test_part: str = ""
    ignore: str = ""
    allow_classes: str = ""
    no_label: str = ""

    @property
    def train_parts(self) -> list[str]:
        """The names in `train_part`."""
        return _entries(self.train_part)

    def flag(self, option: str, *values: str) -> str:
        """Returns an option as it is typed in a shell, with its present and these further values.

        >>> Layout(ignore="masks").flag("ignore", "old split.csv")
        "--config.data.ignore='masks,old split.csv'"
        """
        cells = ('"' + v.replace('"', '""') + '"' if {",", '"'} & set(v) else v for v in values)
        present = (
            [getattr(self, option)] if option in ("ignore", "allow_classes", "no_label") else []
        )
        return f"{self.prefix}{option}={shlex.quote(','.join(filter(None, [*present, *cells])))}"

    def ignores(self, name: str) -> bool:
        """Returns whether `ignore` names the file at this path, or a folder above it."""
        return _matches(name, self.ignore)

    def names_table(self, name: str) -> bool:
        """Returns whether `table` names the file at this path."""
        return _matches(name, self.table)

    def allows(self, name: str) -> bool:
        """Returns whether the user has said that a name is a class, by that name or by `*`."""
        return self.names_class(name) or self.names_class("*")

    def names_class(self, name: str) -> bool:
        """Returns whether `allow_classes` has this very name."""
        return name in _entries(self.allow_classes)

    def means_no_label(self, name: str) -> bool:
        """Returns whether a cell or a folder's name says that its images have no label."""
        if name in _entries(self.no_label):
            return True
        return not name or (naming.plainly(name) in naming.NO_LABEL_WORDS and not self.allows(name))


OPTIONS = tuple(field.name for field in dataclasses.fields(Layout))


def options_of(layout: Layout) -> dict[str, str]:
    """Returns the options that are set, also of a subclass that has other fields."""
    return {name: value for name in OPTIONS if (value := getattr(layout, name))}


@functools.lru_cache
def _entries(text: str) -> list[str]:
    return [naming.tidy(c) for row in csv.reader(text.splitlines()) for c in row if c.strip()]


def _matches(path: str, patterns: str) -> bool:
    path = f"/{naming.tidy(path)}/" if patterns else ""
    names = (pattern.removeprefix("./").strip("/") for pattern in _entries(patterns))
    return any(f"/{n}/" in path or fnmatch.fnmatchcase(path, f"*/{n}/*") for n in names)
