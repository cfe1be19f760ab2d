"""Writes a discovery for a person to look through: contact sheets, and a table to fill in."""

import os
from pathlib import Path

import numpy as np

from ocl_jax.errors import UserError
from ocl_jax.learner import labels, outputs, sheets, tables
from ocl_jax.learner.discover import Discovery, Group
from ocl_jax.learner.folder import Folder
from ocl_jax.learner.model import Model

TABLE_FILE = "to_label.csv"

_OTHER_FILES = r"members\.csv|group_\d+\.png"
_COLUMNS = ("group", "label", "images", "coherence", "novelty", "nearest_class", "sheet")


def check_place(out: Path) -> None:
    """Refuses a folder with other files, or with an earlier review that has been filled in."""
    outputs.replaceable(out, TABLE_FILE, _OTHER_FILES)
    if (out / TABLE_FILE).exists():
        rows = tables.read(out / TABLE_FILE, {"group": ("group",), "label": ("label",)})
        if any(row["label"] for _, row in rows):
            raise UserError(f"{out / TABLE_FILE} holds your labels; choose a new --out")


def save(discovery: Discovery, model: Model, folder: Folder, out: Path) -> None:
    """Fills `out`. Members are listed by absolute paths, so the review may be moved."""
    with (
        outputs.replacing(out, TABLE_FILE, _OTHER_FILES) as scratch,
        tables.writing(scratch / TABLE_FILE, _COLUMNS, for_spreadsheet=True) as write_group,
        tables.writing(
            scratch / labels.MEMBERS_FILE, ("group", "path", "similarity"), for_spreadsheet=True
        ) as write_member,
    ):
        for number, group in enumerate(discovery.groups, 1):
            sheet, size = f"group_{number:02d}.png", len(group.paths)
            figures = round(group.coherence, 2), round(group.novelty, 2)
            write_group([number, "", size, *figures, group.nearest_class, sheet])
            for path, similarity in zip(group.paths, group.similarities, strict=True):
                write_member([number, os.path.abspath(path), round(similarity, 2)])  # noqa: PTH100
            title = f"Group {number}: {size} images, coherence {figures[0]}, novelty {figures[1]}"
            sheets.save(scratch / sheet, title, _rows(group, model, folder))


def _rows(group: Group, model: Model, folder: Folder) -> dict[str, list[tuple[str, str]]]:
    cells = [(p, f"{s:.2f}") for p, s in zip(group.paths, group.similarities, strict=True)]
    typical = min(sheets.COLUMNS, (len(cells) + 1) // 2)
    rows = {"Typical": cells[:typical], "Borderline": cells[typical:][-sheets.COLUMNS :]}
    if group.nearest_class:
        own = np.flatnonzero(model.examples.labels == model.classes.index(group.nearest_class))
        keys = model.examples[own[: sheets.COLUMNS]].key_list()
        rows[f"The nearest known class: {group.nearest_class}"] = [
            (str(folder.image(key)), "") for key in keys
        ]
    return rows
