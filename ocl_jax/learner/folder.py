"""A model's folder on disk.

`model.json` lists the updates and names each one's files. Every other file is named after its
content and is written first, so replacing `model.json` is the one step that changes the model.
"""

import contextlib
import dataclasses
import hashlib
import io
import re
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from PIL import Image

from ocl_jax._files import held, written_whole
from ocl_jax.errors import UserError
from ocl_jax.training import formats

FORMAT_VERSION = 1
ROLLBACKS = 5

_ARRAYS = re.compile(r"[0-9a-f]{64}\.safetensors")
_OURS = re.compile(r"\.?[0-9a-f]{32,64}\.(safetensors|png|checkpoint)(\.partial)?")

_FIELDS: dict[str, Any] = {
    **dict.fromkeys(("time", "backbone_name", "fingerprint"), str),
    **dict.fromkeys(("threshold", "false_alarm_rate", "finetune_epochs"), int | float),
    **dict.fromkeys(("backbone", "report"), dict),
    "classes": list,
}

Entry = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Folder:
    """The files of one model."""

    path: Path

    def history(self) -> list[Entry]:
        """An entry for each update, oldest first; none where a model may yet be made."""
        index = self.path / "model.json"
        if index.exists():
            updates = formats.read_json(index, FORMAT_VERSION).get("updates")
            if not isinstance(updates, list) or not all(map(_is_entry, updates)):
                raise UserError(f"{index} is damaged: its list of updates is incomplete")
            return updates
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"{self.path} is a file, not a model folder")
        if any(not path.name.startswith(".") for path in self.path.glob("*")):
            raise UserError(f"{self.path} is not a model folder: it has files but no model.json")
        return []

    def latest(self) -> Entry:
        """The last update's entry."""
        if not (history := self.history()):
            raise UserError(f"there is no model in {self.path}; `ocl-jax update` makes one")
        return history[-1]

    @contextlib.contextmanager
    def locked(self) -> Iterator[list[Entry]]:
        """Yields the history to the one writer."""
        self.history()
        with held(self.path, f"another process is updating {self.path}"):
            if not (history := self.history()):
                self._write_index(history)  # Marks what a killed first update leaves as ours.
            yield history

    def commit(self, history: list[Entry]) -> None:
        """Makes this the history, and then deletes what no rollback can come to need."""
        old, recent = history[: -ROLLBACKS - 1], history[-ROLLBACKS - 1 :]
        needed = set()
        for entry in (entry for entry in recent if "files" in entry):
            needed |= set(entry["files"].values())
            # A damaged state cannot be gone back to, so it must not stop the present one.
            with contextlib.suppress(*([] if entry is history[-1] else [UserError])):
                state = self.read_arrays(entry["files"]["state"])
                keys = state["examples/keys"][state["examples/labels"] >= 0]
                needed |= {self.image(key.tobytes()).name for key in keys}
        self._write_index([{k: v for k, v in e.items() if k != "files"} for e in old] + recent)
        for path in [*self.path.glob("arrays/*"), *self.path.glob("images/*")]:
            if _OURS.fullmatch(path.name) and path.name not in needed:
                with contextlib.suppress(OSError):  # The next update tries again.
                    shutil.rmtree(path) if path.is_dir() else path.unlink()

    def write_arrays(self, arrays: Mapping[str, np.ndarray]) -> str:
        """Stores arrays, and returns their file's name."""
        content = safetensors.numpy.save({k: np.asarray(x, order="C") for k, x in arrays.items()})
        name = f"{hashlib.sha256(content).hexdigest()}.safetensors"
        _write(self.path / "arrays" / name, content)
        return name

    def read_arrays(self, name: str) -> dict[str, np.ndarray]:
        """Reads what `write_arrays` stored, and checks it against its name."""
        if not _ARRAYS.fullmatch(name):
            raise UserError(f"{self.path / 'model.json'} is damaged: it names the file {name!r}")
        path = self.path / "arrays" / name
        if not path.is_file():
            raise UserError(f"{path} is missing; was the model folder copied whole?")
        content = path.read_bytes()
        if not name.startswith(hashlib.sha256(content).hexdigest()):
            raise UserError(f"{path} is damaged; restore it from a copy, or roll the model back")
        return safetensors.numpy.load(content)

    def image(self, key: bytes) -> Path:
        """Where a replay or held-out image is."""
        return self.path / "images" / f"{key.hex()}.png"

    def write_image(self, key: bytes, pixels: np.ndarray) -> None:
        """Stores it without loss, so that it gives the same features as its original."""
        content = io.BytesIO()
        Image.fromarray(pixels).save(content, "PNG", compress_level=1)
        _write(self.image(key), content.getvalue())

    def checkpoint(self, digest: str) -> Path:
        """Where the fine-tuning with this digest keeps its progress until the next commit."""
        (self.path / "arrays").mkdir(exist_ok=True)
        return self.path / "arrays" / f"{digest}.checkpoint"

    def _write_index(self, history: list[Entry]) -> None:
        content = {"format_version": FORMAT_VERSION, "updates": history}
        formats.write_json(self.path / "model.json", content)


def _is_entry(entry: Any) -> bool:
    return isinstance(entry, dict) and all(isinstance(entry.get(k), v) for k, v in _FIELDS.items())


def _write(path: Path, content: bytes) -> None:
    path.parent.mkdir(exist_ok=True)
    with written_whole(path) as file:
        file.write(content)
