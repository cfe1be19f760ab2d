"""Decoded data sets on disk.

An entry is one file, so that a rename publishes all of it or none: the training and the test
pixels, their labels, a JSON description, its length, and a CRC-32 of everything before.
"""

import contextlib
import dataclasses
import hashlib
import json
import logging
import math
import os
import struct
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import filelock
import numpy as np
import platformdirs

from ocl_jax._files import written_whole
from ocl_jax.data import copies
from ocl_jax.data.dataset import Dataset, Split
from ocl_jax.data.decode import TRAIN, Block
from ocl_jax.data.source import DISK_FULL, Origin
from ocl_jax.errors import UserError, describe

# Raise this whenever the same files would decode to other pixels or labels.
VERSION = 3

_TRAILER = struct.Struct("<QI")

Decoded = tuple[tuple[str, ...], Origin, Iterable[Block]]


def cache_dir() -> Path:
    """Returns `$OCL_JAX_CACHE`, or else the user's cache folder."""
    folder = os.environ.get("OCL_JAX_CACHE") or platformdirs.user_cache_dir("ocl_jax")
    return Path(folder).expanduser().absolute()


def entry_path(name: str, source: Path, image_size: int, *options: object) -> Path:
    """Returns the file that holds `source` decoded as `name` at `image_size`, with any options."""
    key = hashlib.sha256(ascii((name, str(source), image_size, *options)).encode()).hexdigest()[:16]
    readable = "".join(letter if letter.isalnum() else "_" for letter in name[:40])
    return cache_dir() / f"decoded-v{VERSION}" / f"{readable}-{key}.bin"


@contextlib.contextmanager
def writing(target: Path) -> Iterator[None]:
    """Keeps other processes from writing `target`, and reports a failure to write in one line."""
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(target.with_name(target.name + ".lock"))
        try:
            turn = lock.acquire(timeout=2)
        except filelock.Timeout:
            logging.getLogger(__name__).warning("Waiting for another process to write %s.", target)
            turn = lock.acquire()
        with turn:
            yield
    except OSError as error:
        cause = "the disk is full" if error.errno in DISK_FULL else describe(error)
        raise UserError(
            f"Cannot write to the cache {cache_dir()}: {cause}; "
            "set OCL_JAX_CACHE to another folder."
        ) from error


def load_or_build(
    entry: Path, name: str, stamp: str, build: Callable[[], Decoded]
) -> tuple[Dataset, Origin]:
    """Maps an entry into memory, first writing it if it is absent, stale or damaged.

    Args:
        entry: The entry's file.
        name: The data set's name.
        stamp: The state of the source files. An entry with another stamp is stale.
        build: Returns the class names, the origin and the images, the training ones first.
    """
    if found := _read(entry, name, stamp):
        return found
    with writing(entry):
        if found := _read(entry, name, stamp):  # Another process held the lock and wrote it.
            return found
        with written_whole(entry) as stream:
            _write(stream, name, stamp, *build())
        if found := _read(entry, name, stamp):
            return found
        raise OSError("what was written does not read back")


def fingerprint(pixels: bytes, shape: Iterable[int], labels: Iterable[np.ndarray]) -> str:
    """Returns a data set's fingerprint.

    Args:
        pixels: The SHA-256 digest of the training and then the test pixels.
        shape: The shape of one image.
        labels: The training and the test labels.
    """
    content = [list(shape), *(part.tolist() for part in labels)]
    return hashlib.sha256(pixels + json.dumps(content).encode()).hexdigest()[:32]


def _write(
    stream: IO[bytes],
    name: str,
    stamp: str,
    names: tuple[str, ...],
    origin: Origin,
    blocks: Iterable[Block],
) -> None:
    crc = 0

    def append(content: Any) -> None:
        nonlocal crc
        stream.write(content)
        crc = zlib.crc32(content, crc)

    pixels, labels = hashlib.sha256(), (bytearray(), bytearray())
    shape: tuple[int, ...] = ()
    trained: set[bytes] = set()
    fresh = []  # For each test image, whether it is no copy of a training image.
    for block in blocks:
        images, digests = (
            block.images,
            copies.digests(block.images) if name in copies.OWN_DATA else [],
        )
        pixels.update(images.data)
        labels[block.part].extend(block.labels.tobytes())
        shape = images.shape[1:]
        if block.part == TRAIN:
            trained.update(filter(None, digests))
        else:
            fresh += [digest not in trained for digest in digests] or [True] * len(images)
            images = images[fresh[-len(images) :]]
        append(images.tobytes())
    read = [np.frombuffer(part, "<i4") for part in labels]
    arrays = [read[0], read[1][fresh]]
    origin = origin.with_warnings(*copies.warnings_of(fresh.count(False), fresh.count(True)))
    description = {
        "stamp": stamp,
        "class_names": names,
        "origin": dataclasses.asdict(origin),
        "shape": shape,
        "counts": [len(part) for part in arrays],
        "fingerprint": fingerprint(pixels.digest(), shape, read),
    }
    text = json.dumps(description).encode()
    append(b"".join(part.tobytes() for part in arrays) + text)
    stream.write(_TRAILER.pack(len(text), crc))


def _read(entry: Path, name: str, stamp: str) -> tuple[Dataset, Origin] | None:
    try:
        with entry.open("rb") as stream:
            description = _checked_description(stream, stamp)
            if description is None:
                return None
            # Mapping the open file is safe against its being replaced meanwhile.
            content = np.memmap(stream, np.uint8, mode="r")
    except (OSError, ValueError, KeyError, TypeError):
        return None
    (train, test), shape = description["counts"], description["shape"]
    pixel_bytes = (train + test) * math.prod(shape)
    images = content[:pixel_bytes].reshape(train + test, *shape)
    labels = np.frombuffer(content, "<i4", train + test, pixel_bytes).astype(np.int32)
    dataset = Dataset(
        name=name,
        class_names=tuple(description["class_names"]),
        train=Split(images[:train], labels[:train]),
        test=Split(images[train:], labels[train:]),
        fingerprint=description["fingerprint"],
    )
    return dataset, Origin(**description["origin"])


def _checked_description(stream: IO[bytes], stamp: str) -> dict[str, Any] | None:
    end = stream.seek(-_TRAILER.size, os.SEEK_END)
    length, expected = _TRAILER.unpack(stream.read())
    if length > min(end, 1 << 26):
        return None
    stream.seek(end - length)
    description = json.loads(stream.read(length))
    if description["stamp"] != stamp:
        return None
    # Plain reads, because going through the map would make the whole file resident.
    stream.seek(0)
    crc = 0
    for start in range(0, end, 1 << 20):
        crc = zlib.crc32(stream.read(min(1 << 20, end - start)), crc)
    return description if crc == expected else None
