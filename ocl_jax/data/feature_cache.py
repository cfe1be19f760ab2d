"""Features on disk, by the backbone that made them and the content of the image's file."""

import hashlib
import logging
import sqlite3
import zlib
from collections.abc import Mapping, Sequence

import numpy as np

from ocl_jax.data import cache as decoded

FORMAT_VERSION = 1
KEY_BYTES = 16

# SQLite's message about a damaged schema quotes it, and so need not be UTF-8.
_FAILURES = (OSError, sqlite3.Error, UnicodeDecodeError)


def key_of_pixels(image: np.ndarray) -> bytes:
    """Returns the key of a uint8 image that has no file."""
    return hashlib.sha256(f"pixels {image.shape}".encode() + image.tobytes()).digest()[:KEY_BYTES]


class FeatureCache:
    """A table that processes may share. If it fails, it says so once and then holds nothing.

    Args:
        digest: That of the backbone's weights.
        image_size: The side that the backbone resizes images to.
        code: A digest of any user's code that runs the backbone. Other code's entries count as
            missing, but `erase` reaches them.
    """

    def __init__(self, digest: str, image_size: int, code: str = "") -> None:
        self._code = code.encode()
        name = f"{digest[:24]}-{image_size}px-decoded-v{decoded.VERSION}.sqlite"
        self._path = decoded.cache_dir() / f"features-v{FORMAT_VERSION}" / name
        self._database: sqlite3.Connection | None = None
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            # A generator that holds it may be finished by another thread.
            self._database = sqlite3.connect(self._path, timeout=60, check_same_thread=False)
            # Waiting for the disk would cost more than the features; the checksums cover a crash.
            self._database.execute("PRAGMA synchronous = OFF")
            self._database.execute(
                "CREATE TABLE IF NOT EXISTS features (key BLOB PRIMARY KEY, data BLOB, crc INTEGER)"
            )
        except _FAILURES as error:
            self._give_up(error)

    def get(self, keys: Sequence[bytes]) -> dict[bytes, np.ndarray]:
        """Returns the features `[d]` of those keys that have an undamaged entry."""
        if self._database is None:
            return {}
        query = f"SELECT key, data, crc FROM features WHERE key IN ({','.join('?' * len(keys))})"
        try:
            rows = self._database.execute(query, keys).fetchall()
        except _FAILURES as error:
            self._give_up(error)
            return {}
        return {
            key: np.frombuffer(data, "<f4")
            for key, data, crc in rows
            if isinstance(key, bytes) and isinstance(data, bytes) and self._crc(key, data) == crc
        }

    def put(self, features: Mapping[bytes, np.ndarray]) -> None:
        """Stores features by their keys, so that they outlast a kill."""
        if self._database is None or not features:
            return
        blobs = {key: row.astype("<f4").tobytes() for key, row in features.items()}
        try:
            with self._database:
                self._database.executemany(
                    "REPLACE INTO features VALUES (?, ?, ?)",
                    [(key, data, self._crc(key, data)) for key, data in blobs.items()],
                )
        except _FAILURES as error:
            self._give_up(error)

    def erase(self, keys: Sequence[bytes]) -> None:
        """Deletes entries, and overwrites their place in the file."""
        if self._database is None:
            return
        try:
            self._database.execute("PRAGMA secure_delete = ON")
            with self._database:
                self._database.executemany("DELETE FROM features WHERE key = ?", zip(keys))
        except _FAILURES as error:
            self._give_up(error)

    def close(self) -> None:
        """Releases the file."""
        if self._database is not None:
            self._database.close()
            self._database = None

    def _give_up(self, error: Exception) -> None:
        self.close()
        logging.getLogger(__name__).warning(
            "Going on without the feature cache %s, which may be deleted: %s.", self._path, error
        )

    def _crc(self, key: bytes, data: bytes) -> int:
        """Covers the key, so that no image gets another's features, and the code."""
        return zlib.crc32(key + data + self._code)
