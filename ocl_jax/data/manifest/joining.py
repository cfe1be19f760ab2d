"""Joins what tables say of each image with what its folder says, into the rows of a manifest."""

import dataclasses
from collections.abc import Mapping, Sequence

from ocl_jax._text import counted
from ocl_jax.data import naming, parts
from ocl_jax.data.files import UTF8, File
from ocl_jax.data.manifest import folders
from ocl_jax.data.manifest.folders import Place
from ocl_jax.data.manifest.layout import NONE, Layout
from ocl_jax.data.manifest.manifest import Manifest, Row
from ocl_jax.data.manifest.tables import Table
from ocl_jax.errors import UserError


@dataclasses.dataclass(frozen=True)
class Told:
    """What some tables say together.

    Attributes:
        tables: The tables.
        labels: The label of each image that has one, in the tables' order.
        parts: The parts of each image that they name; "" where a table tells none.
        left_out: As in a `Manifest`.
    """

    tables: Sequence[Table] = ()
    labels: dict[File, str] = dataclasses.field(default_factory=dict)
    parts: dict[File, list[str]] = dataclasses.field(default_factory=dict)
    left_out: dict[str, list[str]] = dataclasses.field(default_factory=dict)

    @classmethod
    def by(cls, tables: Sequence[Table], layout: Layout, with_labels: bool = True) -> "Told":
        """Gathers the tables' parts and labels, and refuses an image with two labels."""
        told, labelers = cls(tables), dict[File, str]()
        for table in tables:
            footer = [f"line {number}" for number in table.columns.footer]
            told.left_out[f"last rows of {table.name} that name no image"] = footer
            for entry in table.entries:
                told.parts.setdefault(entry.file, []).append(entry.part)
        for option in ("image_column", "label_column", "part_column"):
            said = getattr(layout, option)
            if tables and said not in ("", NONE) and not any(t.columns.has(said) for t in tables):
                raise UserError(
                    f"{layout.prefix}{option} is {said}, but {tables[0].name} has no such column."
                )
        for table in told.labelers if with_labels else ():
            for file, label in table.labels(layout, told.left_out):
                other = labelers.setdefault(file, table.name)
                old = told.labels.setdefault(file, label)
                if old != label and len(set(naming.unify_spellings([old, label]).values())) > 1:
                    raise UserError(
                        f"{file.name} is labeled {old} and {label}; keep one row."
                        if other == table.name
                        else f"Both {other} and {table.name} label {file.name}, as {old} and "
                        f"{label}; choose with {layout.flag('table', other)}."
                    )
        return told

    @property
    def labelers(self) -> list[Table]:
        """The tables that have labels."""
        return [table for table in self.tables if table.columns.labels]

    def names(self) -> str:
        """Returns the tables' names, in a few words."""
        first, *others = dict.fromkeys(table.name for table in self.labelers or self.tables)
        return first + (f" and {counted(len(others), 'other table')}" if others else "")

    def aliases(self, places: Mapping[str, Place]) -> dict[str, str] | None:
        """Returns the class folder that each label repeats, by name or number; or else None."""
        pairs = {(x, places[f.folder].label) for f, x in self.labels.items() if f.folder in places}
        pairs = {(label, folder) for label, folder in pairs if folder}
        is_one_to_one = len(pairs) == len(dict(pairs)) == len({folder for _, folder in pairs})
        are_repeats = all(label == folder or label.isdecimal() for label, folder in pairs)
        return dict(pairs) if is_one_to_one and are_repeats else None

    def spelled_as(self, places: Mapping[str, Place], layout: Layout) -> "Told":
        """Returns the labels of the images that are there, under the names of the class folders."""
        if (aliases := self.aliases(places)) is None:
            names = list(dict.fromkeys(table.name for table in self.labelers))[:20]
            raise UserError(
                f"{names[0]} has other labels than the folders; say {layout.flag('table', *names)} "
                f"to take its labels, or {layout.flag('label_column', NONE)} to take the folders', "
                f"or {layout.flag('ignore', *names)}."
            )
        missing = {file for table in self.tables for file in table.missing}
        labels = {f: aliases.get(x, x) for f, x in self.labels.items() if f not in missing}
        return dataclasses.replace(self, labels=labels)


def places_for_tables(
    told: Told,
    images: Sequence[File],
    places: Mapping[str, Place],
    layout: Layout,
    is_explicit: bool,
) -> dict[str, Place]:
    """Returns what folders still mean where tables give the labels.

    That is their part, and their class if they are in a held-out part that no table labels. A table
    that the user has named takes no part from its images' folders, unless all are in one.
    """
    by_folder = folders.parts_of({file.folder for file in (*told.labels, *images)}, layout)
    listed = {by_folder[file.folder] for file in told.labels}
    as_it_stands = is_explicit and ("" in listed or not parts.is_divided(listed))
    are_classes = any(by_folder[file.folder] == label for file, label in told.labels.items())
    if as_it_stands or are_classes or layout.part_column == NONE:
        return dict.fromkeys(by_folder, Place("", ""))
    classes = set(told.labels.values())
    labels = {
        f: p.label
        for f, p in places.items()
        if p.label in classes and parts.role_of(p.part) in parts.HELD_OUT and p.part not in listed
    }
    return {folder: Place(part, labels.get(folder, "")) for folder, part in by_folder.items()}


def join(
    importer: str,
    told: Told,
    images: Sequence[File],
    places: Mapping[str, Place],
    *,
    pool: bool = False,
) -> Manifest:
    """Gives each image the label and the parts that tables tell, or else those of its folder.

    Args:
        importer: The layout, in words.
        told: What the tables say.
        images: The images that are there, whether or not a table names them.
        places: What each folder means.
        pool: Whether to train on the images that the tables do not label, too.
    """
    rows, left_out, there = [], dict(told.left_out), set(images)
    for file in dict.fromkeys([*(f for f in told.labels if f in there or not pool), *images]):
        part, label, _ = places.get(file.folder, Place("", ""))
        if not (label := told.labels.get(file, label)) and file.folder not in places:
            why = "images outside every part, or in a folder that means no label"
            left_out.setdefault(why, []).append(file.name)
            continue
        # A folder knows its part's name better than a table that only repeats its role.
        same = (parts.role_of(part), parts.MIXED) if parts.role_of(part) else ()
        own = [part if parts.role_of(p) in same else p for p in told.parts.get(file, ()) if p]
        rows += [Row(file, label, name) for name in dict.fromkeys(own or [part])]
    rows = _with_parts_from_names(rows)
    labeled = {row.part for row in rows if row.file in told.labels}
    trained = sorted(part for part in labeled if parts.role_of(part) in (parts.TRAIN, None))[-1:]
    trained = trained or sorted(part for part in labeled if parts.role_of(part) == parts.MIXED)
    kept = []
    for row in rows:
        is_spare = trained and parts.role_of(row.part) in (parts.TRAIN, None)
        if row.label or not (row.part in labeled or is_spare):
            kept.append(row)
        elif pool and is_spare:
            kept.append(row._replace(part=trained[0]))
        elif row.file not in told.parts:
            left_out.setdefault("images that no table labels", []).append(row.file.name)
    warnings = []
    for table in told.tables:
        if (encoding := table.columns.grid.encoding) not in UTF8:
            warnings.append(
                f"{table.name} was read as {encoding}, so if names look wrong, save it as "
                '"CSV UTF-8"'
            )
        if names := sorted(file.name for file in table.missing):
            warnings.append(f"images of {table.name} not found: {len(names)}, such as {names[0]}")
    return Manifest(importer, kept, left_out, warnings)


def _with_parts_from_names(rows: list[Row]) -> list[Row]:
    """Divides undivided images, if all are named as `train_7.jpg` or `test_7.jpg`."""
    telling = [row for row in rows if row.label] or rows
    roles = [parts.role_of(row.file.base) for row in telling]
    classes = {row.label for row, role in zip(telling, roles, strict=True) if role == parts.TRAIN}
    if not all(roles) or classes != {row.label for row in telling}:
        return rows
    return [row._replace(part=row.part or parts.role_of(row.file.base) or "") for row in rows]
