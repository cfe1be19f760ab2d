"""Labeled images: a folder for each class, a CSV of images, or the CSV of a review's groups."""

import logging
import os
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from ocl_jax._text import shown
from ocl_jax.data.images import is_image_name
from ocl_jax.data.readers.naming import part_of
from ocl_jax.errors import UserError
from ocl_jax.learner import listing, tables

TABLE_FILE, MEMBERS_FILE = "to_label.csv", "members.csv"

_PATH = ("path", "filepath", "imagepath", "file", "filename", "image", "imagename")
_LABEL = ("label", "class", "classname", "category")
_GROUP = ("group",)
_IGNORE = "ignore"
_LONGEST_NAME = 255
# A spreadsheet saves a truth value in its own language.
_TRUE = "TRUE 1 YES VRAI WAHR VERDADERO VERDADEIRO VERO WAAR SANT SAND SANN TOSI PRAWDA ИСТИНА"
_FALSE = "FALSE 0 NO FAUX FALSCH FALSO ONWAAR FALSKT FALSK USANN EPÄTOSI FAŁSZ ЛОЖЬ"
_log = logging.getLogger(__name__)


def read(source: Path, model: Path) -> list[tuple[str, str]]:
    """The path and the class name of each image."""
    if (source / MEMBERS_FILE).is_file() and (source / TABLE_FILE).is_file():
        source = source / TABLE_FILE
    if source.is_dir():
        return _from_folders(source, model)
    if source.name == MEMBERS_FILE and source.with_name(TABLE_FILE).is_file():
        raise UserError(f"the groups' names are in {source.with_name(TABLE_FILE)}; give that file")
    if is_image_name(source.name) or not source.is_file():
        raise UserError(f"{source} is neither a CSV file nor a folder with a folder for each class")
    plain = {"path": _PATH, "label": _LABEL}
    predictions = plain | {"score": ("score",), "unknown": ("unknown",)}
    rows = tables.read(source, predictions, plain, {"group": _GROUP, "label": _LABEL})
    if flagged := {line for line, row in rows if _is_flagged(row, line, source)}:
        _log.warning(
            "Rows flagged unknown, left out: %d, such as line %d. To use one, clear its flag.",
            *(len(flagged), min(flagged)),
        )
        rows = [(line, row) for line, row in rows if line not in flagged]
    labeled = list((_from_groups if rows and "group" in rows[0][1] else _from_rows)(source, rows))
    if not labeled:
        raise UserError(f"{source} labels no image; fill in its label column")
    return labeled


def _is_flagged(row: dict[str, str], line: int, source: Path) -> bool:
    flag = row.get("unknown", "")
    if flag.upper() not in ("", *_TRUE.split(), *_FALSE.split()):
        raise UserError(
            f"line {line} of {source} has {flag!r} in the column unknown; write true or false"
        )
    return flag.upper() in _TRUE.split()


def _from_folders(folder: Path, model: Path) -> list[tuple[str, str]]:
    found = [(name.split("/"), path) for name, path in listing.below(folder, model)]
    if loose := [path for parts, path in found if len(parts) == 1]:
        raise UserError(
            f"{folder} needs a folder for each class, but has images outside any: {len(loose)}, "
            f"such as {shown(loose[0])}"
        )
    names = {parts[0] for parts, _ in found}
    # "train" alone may well be a class.
    if len(names) > 1 and all(map(part_of, names)) and all(len(parts) > 2 for parts, _ in found):
        raise UserError(
            f"{folder} holds the parts {' and '.join(sorted(names))}, not classes; name the one "
            "to learn from"
        )
    for child in sorted(folder.iterdir()):
        if child.is_dir() and child.name not in names and child.name[0] not in "._@":
            _log.warning("No images in %s, so it is no class", shown(str(child)))
    if bad := sorted(filter(_is_undecodable, names)):
        raise UserError(
            f"the name of the folder {shown(str(folder / bad[0]))} is not in UTF-8; rename it"
        )
    return [(path, _class_name(parts[0], f"a folder in {folder}")) for parts, path in found]


def _from_rows(source: Path, rows: list[tables.Row]) -> Iterator[tuple[str, str]]:
    blank = [line for line, row in rows if not row["label"]]
    if 0 < len(blank) < len(rows):
        _log.warning("Rows without a label, left out: %d, such as line %d", len(blank), blank[0])
    for line, row in rows:
        if row["label"]:
            where = f"line {line} of {source}"
            yield _locate(row["path"], source.parent, where), _class_name(row["label"], where)


def _from_groups(source: Path, rows: list[tables.Row]) -> Iterator[tuple[str, str]]:
    listed = source.with_name(MEMBERS_FILE)
    if not listed.is_file():
        raise UserError(f"{source} names groups, but their {MEMBERS_FILE} is not beside it")
    members: dict[str, list[tables.Row]] = {}
    columns = {"group": _GROUP, "path": _PATH}
    for line, row in tables.read(listed, columns | {"relative": ("relativepath",)}, columns):
        if row.get("relative") and not os.path.lexists(row["path"]):  # The project has moved.
            row["path"] = row["relative"]
        members.setdefault(row["group"], []).append((line, row))
    for line, row in rows:
        if row["label"].casefold() not in ("", _IGNORE):
            name = _class_name(row["label"], f"line {line} of {source}")
            if row["group"] not in members:
                raise UserError(
                    f"line {line} of {source} names the group {row['group']!r}, which has no "
                    f"images in {MEMBERS_FILE}"
                )
            for place, member in members[row["group"]]:
                yield _locate(member["path"], source.parent, f"line {place} of {listed}"), name


def _locate(cell: str, folder: Path, where: str) -> str:
    """The file that a cell means: beside the CSV or else in the working folder."""
    if not cell:
        raise UserError(f"{where} has no path")
    slashed = cell.replace("\\", "/")
    for base in (folder, Path()):
        for path in (base / cell, _as_stored(base, slashed)):
            if os.path.lexists(path):
                return str(path)
    _require_utf8(cell, where)
    return str(folder / slashed)  # It will be named with the other files that cannot be read.


def _as_stored(base: Path, path: str) -> Path:
    """With each part's accents composed or not, as the disk has them."""
    for part in Path(path).parts:
        spellings = (base / unicodedata.normalize(form, part) for form in ("NFC", "NFD"))
        base = next(filter(os.path.lexists, spellings), base / part)
    return base


def _class_name(text: str, where: str) -> str:
    _require_utf8(text, where)
    # macOS stores accents decomposed, so one class could otherwise have two spellings.
    name = unicodedata.normalize("NFC", text).strip()
    if "\n" in name or "\r" in name:
        raise UserError(f"the class name from {where} has a line break; is a quote left open?")
    if not 0 < len(name) <= _LONGEST_NAME:
        raise UserError(f"the class name from {where} must have 1 to {_LONGEST_NAME} characters")
    return name


def _require_utf8(text: str, where: str) -> None:
    if _is_undecodable(text):
        raise UserError(f'{where} is not in UTF-8; save the table as "CSV UTF-8"')


def _is_undecodable(text: str) -> bool:
    return any("\udc80" <= character <= "\udcff" for character in text)
