"""Writes the page on which a person reviews a discovery: one HTML file with its images inside."""

import base64
import importlib.resources
import io
import json
import logging
import math
import re
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from PIL import Image

from ocl_jax._text import counted, printable
from ocl_jax.data.naming import FAILED_FORMULA, NO_LABEL_WORDS
from ocl_jax.errors import UserError
from ocl_jax.learner import features, reviews
from ocl_jax.learner.discover import Discovery
from ocl_jax.learner.reviews import PAGE_FILE
from ocl_jax.learner.storage.folder import Folder
from ocl_jax.learner.storage.ledger import Ledger
from ocl_jax.learner.storage.model import Model
from ocl_jax.learner.writing import destinations

# The copies of the images share this many pixels, each within these bounds on its longer side.
_PIXELS, _SIDES = 10**8, (128, 512)
_QUALITY = 70
_KNOWN_SHOWN = 6
_MOST_IN_A_TRAY = 1000
_REVIEW = re.compile(rb'<meta name="review" content="([0-9a-f]{32})">')
_log = logging.getLogger(__name__)


def check_place(out: Path) -> None:
    """Refuses a folder with anything but an earlier page whose work the new page can take over."""
    if table := next(out.glob(reviews.TABLE_FILES), None):
        raise UserError(f"{table} holds your labels; choose a new --out")
    if destinations.replaceable(out, PAGE_FILE, "") and not _review_in(out):
        raise UserError(f"{out} holds other files, such as {PAGE_FILE}; choose a new --out")


def save(discovery: Discovery, model: Model, folder: Folder, out: Path) -> None:
    """Writes the page into `out`."""
    check_place(out)
    page, style, *scripts = (
        (importlib.resources.files(__package__) / "page" / name).read_text("utf-8")
        for name in ("review.html", "review.css", "work.js", "review.js")
    )
    page = page.replace("/* STYLE */", style).replace("/* SCRIPT */", "".join(scripts))
    # The browser keeps the work under this name, which stays with the folder.
    page = page.replace("/* REVIEW */", _review_in(out) or uuid.uuid4().hex)
    # Without `<`, no name can end the element that holds it.
    content = json.dumps(_content(discovery, model, folder)).replace("<", r"\u003c")
    with destinations.replacing(out, PAGE_FILE, "") as scratch:
        (scratch / PAGE_FILE).write_text(page.replace("/* DATA */", content), "utf-8")


def _review_in(out: Path) -> str:
    """Returns the name of the review whose page is in this folder, if there is one."""
    if not reviews.is_review(out):
        return ""
    with (out / PAGE_FILE).open("rb") as page:
        found = _REVIEW.search(page.read(1000))
    return found[1].decode() if found else ""


def _content(discovery: Discovery, model: Model, folder: Folder) -> dict[str, Any]:
    paths: list[str] = []

    def added(files: Sequence[str]) -> list[int]:
        paths.extend(files)
        return list(range(len(paths) - len(files), len(paths)))

    groups: list[dict[str, Any]] = [
        {"title": f"Group {number}", "members": added(group.paths), "near": group.nearest_class}
        for number, group in enumerate(discovery.groups, 1)
    ]
    singles, suspects = discovery.worth_labeling, discovery.suspects[:_MOST_IN_A_TRAY]
    flagged = [path for path in discovery.flagged[:_MOST_IN_A_TRAY] if path not in singles]
    trays = {"Worth a label": added(singles), "Flagged as unknown": added(flagged)}
    trays["Labels that may be wrong"] = stored = added([one.image.path for one in suspects])
    groups += [{"title": t, "members": rows, "tray": True} for t, rows in trays.items() if rows]

    known = {
        name: [str(folder.image(key)) for key in _first_keys(model, folder, number)]
        for number, name in enumerate(model.classes)
        if model.class_sizes[number]
    }
    count = len(paths) + sum(map(len, known.values()))
    side = min(max(math.isqrt(_PIXELS // max(count, 1)), _SIDES[0]), _SIDES[1])
    copies = list(_copies(paths, side))
    images = [
        {"id": key.hex(), "path": reviews.as_cell(path), "caption": printable(Path(path).name)}
        for path, (key, _) in zip(paths, copies, strict=True)
    ]
    for row, one in zip(stored, suspects, strict=True):
        caption = f"{one.image.label}, or {one.suggestion}?"
        images[row] |= {"id": one.image.id, "label": one.image.label, "caption": caption}
    history = folder.updates()
    return {
        "edition": uuid.uuid4().hex,
        "update": len(history),
        "columns": reviews.COLUMNS,
        "noLabel": NO_LABEL_WORDS,
        "notAName": f"^(?:{FAILED_FORMULA.pattern})$",
        "renamed": [[old, one.new] for old, one in Ledger(folder, history).classes.items()],
        "known": [[name, [c for _, c in _copies(files, side)]] for name, files in known.items()],
        "groups": groups,
        "images": images,
        "copies": [copy for _, copy in copies],
    }


def _first_keys(model: Model, folder: Folder, label: int) -> list[bytes]:
    """Returns the keys of a few stored images of a class, without those that are damaged."""
    keys = model.examples[model.examples.labels == label][:_KNOWN_SHOWN].key_list()
    sound = list(filter(folder.has_image, keys))
    if len(sound) < len(keys):
        lost, name = counted(len(keys) - len(sound), "stored image"), model.classes[label]
        _log.warning("Damaged or missing, so not on the page: %s of %s.", lost, printable(name))
    return sound


def _copies(paths: Sequence[str], side: int) -> Iterator[tuple[bytes, str]]:
    """Yields each file's key and a JPEG copy in base 64. Both are empty if it cannot be read."""
    for start in range(0, len(paths), 4):  # Few at a time, since they may come at their full size.
        for key, pixels in features.read(paths[start : start + 4], side, stretch=False):
            content = io.BytesIO()
            if not isinstance(pixels, str):
                image = Image.fromarray(pixels)
                image.thumbnail((side, side))
                image.save(content, "JPEG", quality=_QUALITY)
            yield key, base64.b64encode(content.getvalue()).decode()
