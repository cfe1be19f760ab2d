"""A model's folder on disk.

`model.json` lists the updates and names each one's files. Every other file is named after its
content and is written first, so replacing `model.json` is the one step that changes the model.
"""

import contextlib
import dataclasses
import hashlib
import io
import logging
import re
import shutil
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np
import safetensors.numpy
from PIL import Image

from ocl_jax._files import locked, written_whole
from ocl_jax.errors import DamagedError, UserError
from ocl_jax.learner.features import key_of
from ocl_jax.learner.storage import index
from ocl_jax.learner.storage.index import Entry, Index

ROLLBACKS = 5

_STATE = ("files", "corrections")  # What an update keeps only while it can be gone back to.
_ARRAYS = re.compile(r"[0-9a-f]{64}\.safetensors")
_OURS = re.compile(r"\.?[0-9a-f]{32,64}\.(safetensors|png|checkpoint)(\.partial)?")
_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Folder:
    """The files of one model."""

    path: Path

    def history(self) -> list[Entry]:
        """An entry for each update, oldest first; none where a model may yet be made."""
        return index.read(self.path).history

    def updates(self) -> list[Entry]:
        """The history of a model that must exist."""
        if not (history := self.history()):
            raise UserError(f"there is no model in {self.path}; `ocl-jax update` makes one")
        return history

    def latest(self) -> Entry:
        """The last update's entry."""
        return self.updates()[-1]

    @contextlib.contextmanager
    def locked(self) -> Iterator[list[Entry]]:
        """Yields the history to the one writer, once it has finished a killed one's change."""
        self.history()
        with self._lock():
            found = index.read(self.path)
            if not found.history:
                index.write(self.path, found)  # Marks what a killed first update leaves as ours.
            elif found.unfinished:
                self.commit(found.history, found.unfinished)
            yield found.history

    def commit(
        self, history: list[Entry], change: str = "update", *, erasing: bool = False
    ) -> None:
        """Makes this the history, and then deletes what no rollback can come to need.

        With `erasing`, no rollback is left, and a file that cannot be deleted is an error.
        """
        kept = 1 if erasing else ROLLBACKS + 1
        old, recent = history[:-kept], history[-kept:]
        history = [{k: v for k, v in e.items() if k not in _STATE} for e in old] + recent
        needed = self._needed(history)
        index.write(self.path, Index(history, unfinished=change))
        for path in [*self.path.glob("arrays/*"), *self.path.glob("images/*")]:
            if _OURS.fullmatch(path.name) and path.name not in needed:
                with contextlib.suppress(
                    *[OSError] * (not erasing)
                ):  # The next update tries again.
                    shutil.rmtree(path) if path.is_dir() else path.unlink()
        index.write(self.path, Index(history))

    def roll_back(self, load: Callable[[Entry], object]) -> int:
        """Undoes the last update, or finishes a killed rollback. Returns the updates left.

        Args:
            load: Raises `DamagedError` for an entry that gives no model.
        """
        self._index_to_roll_back()
        with self._lock():
            found, is_backup = self._index_to_roll_back()
            history = found.history
            if is_backup:
                _log.warning("%s is damaged; going on from its backup.", self.path / index.NAME)
            if found.unfinished == "rollback":
                _log.info("Finishing a rollback that was stopped.")
                self.commit(history, "rollback")
                return len(history)
            if len(history) < 2:
                raise UserError("there is no earlier update; to start again, delete the folder")
            if history[-1].get("change", "").startswith("erased"):
                raise UserError("a model cannot go back to before an image was erased")
            if "files" not in history[-2]:
                raise UserError(f"a model can go back only {ROLLBACKS} updates from its newest")
            try:
                load(history[-2])
            except DamagedError as error:
                raise UserError(f"cannot go back to update {len(history) - 1}: {error}") from error
            self.commit(history[:-1], "rollback")
            return len(history) - 1

    def write_arrays(self, arrays: Mapping[str, np.ndarray]) -> str:
        """Stores arrays, and returns their file's name."""
        content = safetensors.numpy.save({k: np.asarray(x, order="C") for k, x in arrays.items()})
        name = f"{hashlib.sha256(content).hexdigest()}.safetensors"
        _write(self.path / "arrays" / name, content)
        return name

    def read_arrays(self, name: str) -> dict[str, np.ndarray]:
        """Reads what `write_arrays` stored, and checks it against its name."""
        if not _ARRAYS.fullmatch(name):
            raise DamagedError(f"{self.path / index.NAME} is damaged: it names the file {name!r}")
        path = self.path / "arrays" / name
        if not path.is_file():
            raise DamagedError(
                f"{path} is missing (was the model folder copied whole?); restore it"
            )
        content = path.read_bytes()
        if not name.startswith(hashlib.sha256(content).hexdigest()):
            raise DamagedError(f"{path} is damaged; restore it from a copy of the folder")
        return safetensors.numpy.load(content)

    def image(self, key: bytes) -> Path:
        """Where a replay or held-out image is."""
        return self.path / "images" / f"{key.hex()}.png"

    def copies(self, keys: Iterable[bytes], paths: Iterable[str]) -> dict[bytes, bytes]:
        """From the digest of each stored image that may be among these files, to its key."""
        sizes = {_size(path) for path in paths}
        alike = (key for key in keys if _size(self.image(key)) in sizes)
        return {digest: key for key in alike if (digest := key_of(str(self.image(key))))}

    def has_image(self, key: bytes) -> bool:
        """Whether an image is there and matches its checksums, which decoding does not verify."""
        try:
            content = self.image(key).read_bytes()
        except FileNotFoundError:
            return False
        try:
            Image.open(io.BytesIO(content), formats=["PNG"]).verify()
        except Exception:  # Pillow raises nearly every kind.
            return False
        return True

    def write_image(self, key: bytes, pixels: np.ndarray) -> None:
        """Stores it without loss, so that it gives the same features as its original."""
        content = io.BytesIO()
        Image.fromarray(pixels).save(content, "PNG", compress_type=zlib.Z_RLE)  # Quick, and small.
        _write(self.image(key), content.getvalue())

    def checkpoint(self, digest: str) -> Path:
        """Where the fine-tuning with this digest keeps its progress until the next commit."""
        (self.path / "arrays").mkdir(exist_ok=True)
        return self.path / "arrays" / f"{digest}.checkpoint"

    def _lock(self) -> contextlib.AbstractContextManager[None]:
        return locked(self.path, f"another process is updating {self.path}")

    def _index_to_roll_back(self) -> tuple[Index, bool]:
        """The index, and whether it is the backup, which stands in for a damaged `model.json`."""
        try:
            self.updates()
            return index.read(self.path), False
        except DamagedError:
            spare = index.backup(self.path)
            if not spare or (len(spare.history) < 2 and spare.unfinished != "rollback"):
                raise
            return spare, True

    def _needed(self, history: list[Entry]) -> set[str]:
        """The names of the arrays and images of every update that can be gone back to."""
        needed = set()
        for entry in (entry for entry in history if "files" in entry):
            needed |= set(entry["files"].values())
            # A damaged state cannot be gone back to, so it must not stop the present one.
            with contextlib.suppress(*([] if entry is history[-1] else [DamagedError])):
                state = self.read_arrays(entry["files"]["state"])
                keys = state["examples/keys"][state["examples/labels"] >= 0]
                needed |= {self.image(key.tobytes()).name for key in keys}
        return needed


def _write(path: Path, content: bytes) -> None:
    path.parent.mkdir(exist_ok=True)
    with written_whole(path) as file:
        file.write(content)


def _size(path: str | Path) -> int:
    try:
        return Path(path).stat().st_size
    except (OSError, ValueError):
        return 0
