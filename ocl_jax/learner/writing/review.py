"""Writes a discovery for a person to look through: a page, or sheets and a table to fill in."""

import logging
import os
from pathlib import Path

import numpy as np

from ocl_jax._text import printable
from ocl_jax.data.files import File
from ocl_jax.data.labels import table_files
from ocl_jax.errors import UserError
from ocl_jax.learner.discover import Discovery, Group
from ocl_jax.learner.inputs import features
from ocl_jax.learner.inputs.labels import MEMBERS_FILE, SAVED_FILE, TABLE_FILE
from ocl_jax.learner.storage.folder import Folder
from ocl_jax.learner.storage.model import Model
from ocl_jax.learner.writing import csv_files, destinations, review_page
from ocl_jax.reporting import contact_sheet

_OTHER_FILES = r"index\.html|members\.csv|group_\d+\.png"
_MEMBER_COLUMNS = ("group", "number", "similarity", "path", "relative_path")
_COLUMNS = ("group", "label", "images", "coherence", "novelty", "nearest_class", "sheet")
_SHOWN, _SIDE = 8, 128
_log = logging.getLogger(__name__)


def check_place(out: Path) -> None:
    """Refuses a folder with other files, or with an earlier review that has been filled in."""
    if (out / SAVED_FILE).exists():
        raise UserError(f"{out / SAVED_FILE} holds your labels; choose a new --out")
    destinations.replaceable(out, TABLE_FILE, _OTHER_FILES)
    if (out / TABLE_FILE).exists():
        groups = _cells(out / TABLE_FILE, "group", "label", "images")
        if any(row["label"] for row in groups):
            raise UserError(f"{out / TABLE_FILE} holds your labels; choose a new --out")
        members = [row["group"] for row in _cells(out / MEMBERS_FILE, "group")]
        if any(str(members.count(row["group"])) != row["images"] for row in groups):
            raise UserError(f"{out / MEMBERS_FILE} holds your changes; choose a new --out")


def _cells(path: Path, *columns: str) -> list[dict[str, str]]:
    rows = table_files.columns(table_files.grids(File.at(path)), **{c: (c,) for c in columns})
    if rows is None:
        raise UserError(f"{path} holds your changes; choose a new --out")
    return [row for _, row in rows]


def save(discovery: Discovery, model: Model, folder: Folder, out: Path) -> None:
    """Fills `out`. With both paths, the review may be moved alone or with its images."""
    with (
        destinations.replacing(out, TABLE_FILE, _OTHER_FILES) as scratch,
        csv_files.writing(scratch / TABLE_FILE, _COLUMNS, for_spreadsheet=True) as write_group,
        csv_files.writing(
            scratch / MEMBERS_FILE, _MEMBER_COLUMNS, for_spreadsheet=True
        ) as write_member,
    ):
        review_page.save(discovery, model, folder, scratch / review_page.PAGE_FILE)
        for number, group in enumerate(discovery.groups, 1):
            sheet, size = f"group_{number:02d}.png", len(group.paths)
            figures = round(group.coherence, 2), round(group.novelty, 2)
            write_group([number, "", size, *figures, group.nearest_class, sheet])
            for index, path in enumerate(group.paths):
                places = os.path.abspath(path), os.path.relpath(path, out)  # noqa: PTH100
                write_member(
                    [
                        number,
                        index + 1,
                        round(group.similarities[index], 2),
                        *map(csv_files.as_text_path, places),
                    ]
                )
            title = f"Group {number}: {size} images, coherence {figures[0]}, novelty {figures[1]}"
            contact_sheet.save(scratch / sheet, title, _rows(group, model, folder), _SIDE)


def _rows(group: Group, model: Model, folder: Folder) -> list[contact_sheet.Row]:
    cells = [(p, f"No. {i + 1}: {group.similarities[i]:.2f}") for i, p in enumerate(group.paths)]
    typical = min(_SHOWN, (len(cells) + 1) // 2)
    hidden = max(len(cells) - 2 * _SHOWN, 0)
    borderline = f"Borderline; {hidden:,} more are only in index.html" if hidden else "Borderline"
    rows = {"Typical": cells[:typical], borderline: cells[typical:][-_SHOWN:]}
    if group.nearest_class:
        own = np.flatnonzero(model.examples.labels == model.classes.index(group.nearest_class))
        known = rows[f"The nearest known class: {group.nearest_class}"] = []
        for key in model.examples[own[:_SHOWN]].key_list():
            if folder.has_image(key):
                known.append((str(folder.image(key)), ""))
            else:
                _log.warning(
                    "%s is damaged or missing, so the sheet lacks it; "
                    "give the original images of %s to an update again.",
                    *map(printable, (str(folder.image(key)), group.nearest_class)),
                )
    return [(heading, [*map(_cell, cells)]) for heading, cells in rows.items() if cells]


def _cell(captioned: tuple[str, str]) -> tuple[np.ndarray | None, str]:
    ((_, pixels),) = features.read(captioned[:1], _SIDE)
    return None if isinstance(pixels, str) else pixels, captioned[1]
