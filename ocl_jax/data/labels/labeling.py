"""Image files with their classes and parts: what a folder or a label table amounts to."""

import collections
import dataclasses
from collections.abc import Iterable, Iterator, Sequence

from ocl_jax.data import naming, parts
from ocl_jax.data.files import File
from ocl_jax.data.labels.table_files import TableError
from ocl_jax.data.origin import Origin
from ocl_jax.data.source import NO_LABEL, Encoded, Source
from ocl_jax.errors import UserError

# An image and the name of its class, which is "" if it has none.
Example = tuple[File, str]

# Image folders were read by this order before `eval` was a part, and runs rest on it.
_HELD_OUT = ("test", "validation", "evaluation", "dev", "holdout")


@dataclasses.dataclass(frozen=True)
class Labeling:
    """The images to train and to test on.

    Attributes:
        train: The training part.
        test: The best held-out part that has labels, or nothing.
        origin: How they were found.
    """

    train: list[Example]
    test: list[Example]
    origin: Origin

    @classmethod
    def of(
        cls, rows: list[tuple[str, File, str]], layout: str, warnings: Iterable[str] = ()
    ) -> "Labeling":
        """Chooses the parts, given each image's part, file and class name."""
        by_part = collections.defaultdict(list)
        for part, file, name in _with_parts_from_names(rows):
            by_part[part].append((file, name))
        train = parts.training_part(by_part)
        held_out = parts.held_out_parts(by_part, train, _HELD_OUT)
        test = next((part for part in held_out if any(name for _, name in by_part[part])), None)
        origin = parts.origin(layout, by_part, train, test).with_warnings(*warnings)
        return cls(by_part[train], [] if test is None else by_part[test], origin)

    def with_warnings(self, *warnings: str) -> "Labeling":
        """Returns a copy whose origin has more warnings."""
        return dataclasses.replace(self, origin=self.origin.with_warnings(*warnings))

    def source(self) -> Source:
        """Numbers the classes, and puts the images in the order of their names."""
        same = naming.unify_spellings(name for _, name in (*self.train, *self.test))
        train, test = (
            _once_each([(file, same[name]) for file, name in part])
            for part in (self.train, self.test)
        )
        if both := [file for file in test if file in train]:
            raise TableError(f"{both[0].name} is both a training and a test image; keep one row.")
        names = naming.sort_names(filter(None, train.values()))
        index = {"": NO_LABEL} | {name: number for number, name in enumerate(names)}
        if unknown := naming.sort_names(name for name in test.values() if name not in index):
            raise UserError(
                f"{len(unknown)} test classes have no training folder, such as {unknown[0]!r}."
            )

        def images(part: dict[File, str]) -> Iterator[Encoded]:
            return (file.as_image(index[name]) for file, name in part.items())

        return Source(names, images(train), images(test), self.origin)


def _with_parts_from_names(rows: list[tuple[str, File, str]]) -> list[tuple[str, File, str]]:
    """Divides images that no folder divides, if all are named as `train_7.jpg` or `test_7.jpg`."""
    if not all(not part and parts.role_of(file.base) for part, file, _ in rows):
        return rows
    divided = [(parts.role_of(file.base) or "", file, name) for _, file, name in rows]
    classes = {name for part, _, name in divided if part == parts.TRAIN}
    return divided if classes == {name for _, _, name in rows} else rows


def _once_each(examples: Sequence[Example]) -> dict[File, str]:
    found: dict[File, str] = {}
    for file, name in sorted(examples, key=lambda example: example[0].name):
        if found.setdefault(file, name) != name:
            raise TableError(f"{file.name} is labeled {found[file]} and {name}; keep one row.")
    return found
