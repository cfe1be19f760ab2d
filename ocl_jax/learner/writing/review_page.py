"""The page on which a person reviews a discovery: one HTML file with its images inside."""

import base64
import hashlib
import importlib.resources
import io
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from PIL import Image

from ocl_jax.learner.discover import Discovery
from ocl_jax.learner.inputs import features
from ocl_jax.learner.inputs.labels import SAVED_FILE
from ocl_jax.learner.storage.folder import Folder
from ocl_jax.learner.storage.model import Model

PAGE_FILE = "index.html"

_SIDE, _QUALITY = 128, 70
_KNOWN_SHOWN = 6
_MOST_IN_A_TRAY = 1000


def save(discovery: Discovery, model: Model, folder: Folder, path: Path) -> None:
    """Writes the page."""
    images: list[dict[str, str]] = []

    def added(paths: Sequence[str], captions: Sequence[str] = ()) -> list[int]:
        for one, caption in zip(paths, captions or [Path(p).name for p in paths], strict=True):
            images.append({"path": os.path.abspath(one), "caption": caption})  # noqa: PTH100
        return list(range(len(images) - len(paths), len(images)))

    groups: list[dict[str, Any]] = [
        {"title": f"Group {number}", "members": added(group.paths), "near": group.nearest_class}
        for number, group in enumerate(discovery.groups, 1)
    ]
    singles, suspects = discovery.worth_labeling, discovery.suspects[:_MOST_IN_A_TRAY]
    trays = {
        "Worth a label": added(singles),
        "Flagged as unknown": added(
            [p for p in discovery.flagged[:_MOST_IN_A_TRAY] if p not in singles]
        ),
        "Labels that may be wrong": added(
            [s.image.path for s in suspects],
            [f"{s.image.label}, or {s.suggestion}?" for s in suspects],
        ),
    }
    groups += [{"title": t, "members": rows, "tray": True} for t, rows in trays.items() if rows]
    known = [
        [name, _thumbnails([str(folder.image(key)) for key in _first_keys(model, number)])]
        for number, name in enumerate(model.classes)
        if model.class_sizes[number]
    ]
    content: dict[str, Any] = {"images": images, "groups": groups, "table": SAVED_FILE}
    content |= {"id": hashlib.sha256(json.dumps(content).encode()).hexdigest(), "known": known}
    content["thumbnails"] = _thumbnails([image["path"] for image in images])
    page, style, script = (
        (importlib.resources.files(__package__) / f"page/review.{kind}").read_text("utf-8")
        for kind in ("html", "css", "js")
    )
    page = page.replace("/* STYLE */", style).replace("/* SCRIPT */", script)
    # Without `<`, no name can end the element that holds it.
    path.write_text(
        page.replace("/* DATA */", json.dumps(content).replace("<", r"\u003c")), "utf-8"
    )


def _first_keys(model: Model, label: int) -> list[bytes]:
    return model.examples[model.examples.labels == label][:_KNOWN_SHOWN].key_list()


def _thumbnails(paths: Sequence[str]) -> list[str]:
    """Each as the base 64 of a JPEG file, which is empty if it cannot be read."""
    results = []
    for start in range(0, len(paths), features.FILES_AT_ONCE):
        for _, pixels in features.read(paths[start : start + features.FILES_AT_ONCE], _SIDE):
            content = io.BytesIO()
            if not isinstance(pixels, str):
                Image.fromarray(pixels).save(content, "JPEG", quality=_QUALITY)
            results.append(base64.b64encode(content.getvalue()).decode())
    return results
