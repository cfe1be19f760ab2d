"""The manifest: a row of image, label and part for each image, and what was left out and why."""

import collections
import dataclasses
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from ocl_jax.data import naming, parts
from ocl_jax.data.files import File
from ocl_jax.data.manifest.layout import Layout
from ocl_jax.data.source import NO_LABEL, Encoded, Origin, Source
from ocl_jax.errors import UserError

# Among image files, `val` is tested on before `eval`.
_HELD_OUT = ("test", "validation", "evaluation", "dev", "holdout")


class Row(NamedTuple):
    """An image, the name of its class, and the name of its part. Either name may be empty."""

    file: File
    label: str
    part: str


@dataclasses.dataclass(frozen=True)
class Manifest:
    """What an importer found.

    Attributes:
        importer: The layout that it read, in words.
        rows: The images. One that several lists name has a row for each.
        left_out: For each reason, the files or the lines of a table that it applies to.
        warnings: What else the user should check.
    """

    importer: str
    rows: list[Row]
    left_out: Mapping[str, Sequence[str]] = dataclasses.field(default_factory=dict)
    warnings: Sequence[str] = ()

    def held_out(self, layout: Layout) -> dict[File, str]:
        """Returns the part of each image that is in a held-out one, unless all images are."""
        names = {row.part for row in self.rows if parts.role_of(row.part) in parts.HELD_OUT}
        names = (names | {layout.test_part}) - {*layout.train_parts, ""}
        found = {row.file: row.part for row in self.rows if row.part in names}
        return found if len(found) < len({row.file for row in self.rows}) else {}

    def divided(self, layout: Layout) -> "Division":
        """Chooses the part to train on, and the best held-out part with labels to test on."""
        by_part = collections.defaultdict(list)
        for row in self.rows:
            by_part[row.part].append(row)
        if layout.train_part:
            named = dict.fromkeys(_named(name, by_part) for name in layout.train_parts)
            rows = {row.file: row for name in named for row in by_part.pop(name)}
            by_part[train := ",".join(named)] = list(rows.values())
        else:
            train = _training_part(by_part, layout)
        test = _named(layout.test_part, by_part) if layout.test_part else None
        if test is None:
            labeled = [part for part, rows in by_part.items() if any(row.label for row in rows)]
            remedy = f"choose with {layout.flag('test_part', 'NAME')}"
            test = next(parts.held_out_parts(labeled, train, _HELD_OUT, remedy), None)
        tested = [] if test is None else by_part[test]
        trained = {row.file for row in by_part[train]}
        if both := [row.file.name for row in tested if row.file in trained]:
            raise UserError(
                f"{both[0]} is both a training and a test image; keep one row, or choose among "
                f"several tables with {layout.flag('table', 'NAME', 'NAME')}."
            )
        notes = (
            f"{why}, left out: {len(names):,}, such as {names[0]}"
            for why, names in self.left_out.items()
            if names
        )
        origin = parts.origin(self.importer, by_part, train, test)
        return Division(by_part[train], tested, origin.with_warnings(*notes, *self.warnings))


@dataclasses.dataclass(frozen=True)
class Division:
    """A manifest's training rows, its test rows, and how they were found."""

    train: list[Row]
    test: list[Row]
    origin: Origin

    def source(self) -> Source:
        """Numbers the classes, and puts the images in the order of their names."""
        same = naming.unify_spellings(row.label for row in (*self.train, *self.test))
        names = naming.sort_names(same[row.label] for row in self.train if row.label)
        index = {"": NO_LABEL} | {name: number for number, name in enumerate(names)}
        meant = naming.among_classes(set(same.values()), names)
        if unknown := naming.sort_names(name for name in meant.values() if name not in index):
            raise UserError(
                f"{len(unknown)} test classes have no training folder, such as {unknown[0]!r}."
            )

        def images(rows: Iterable[Row]) -> Iterator[Encoded]:
            for row in sorted(rows, key=lambda row: row.file.name):
                yield row.file.as_image(index[meant[same[row.label]]])

        return Source(names, images(self.train), images(self.test), self.origin)


def _training_part(names: Collection[str], layout: Layout) -> str:
    """Returns the part whose name says to train on it, other than the user's test part."""
    tested = _named(layout.test_part, names) if layout.test_part and len(names) > 1 else None
    remedy = (
        f"choose with {layout.flag('train_part', 'NAME')} and {layout.flag('test_part', 'NAME')}"
    )
    return parts.training_part([name for name in names if name != tested], remedy)


def _named(wanted: str, names: Collection[str]) -> str:
    for name in (wanted, parts.ROLE_OF_WORD.get(wanted.casefold())):
        if name is not None and name in names:
            return name
    found = ", ".join(sorted(filter(None, names))[:10]) or "none"
    raise UserError(f"There is no part called {wanted}; the parts are: {found}.")
