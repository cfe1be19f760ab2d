"""The damage that `fuzz.py` does: to bytes, and to what lies behind a checksum or a container."""

import io
import json
import math
import pickle
import random
import re
import zipfile
from collections.abc import Iterator
from typing import Any

import numpy as np

from ocl_jax.data.readers.tfds import _masked_crc

SIZES = (0, 1, 127, 255, 2**16 - 1, 2**27, 2**30, 2**31 - 1, 2**32 - 1, 2**40, 2**63 - 1)
NUMBERS = (b"0", b"-1", b"1e999", b"0.5", b"99999", b"1048576", b"4294967295", b"9" * 5000)
TOKENS = (
    *(bytes([byte]) for byte in b"\0\r\n\t\"',;|/\\.[]{}<>=\xff\x80\x1a"),
    *(b"../", b"~", b"://", b"\\u0000", b"\\ud800", b"\xef\xbb\xbf", b"\xff\xfe", b"\xe2\x80\xa8"),
    *(b"label", b"path", b"train", b"test", b"unknown", b"ignore", b"%00", "²".encode()),
    *(b"x" * 300, b"0" * 50_000, b"a/" * 3000, b"[" * 5000, b" " * 50_000, b"," * 20_000),
    # Pickle's opcodes that take a size or an index.
    *(b"r", b"B", b"T", b"X", b"\x8b", b"\x8d", b"\x8e", b"\x95", b"\x96"),
)
VALUES = (
    *(None, True, 0, -1, 0.5, 10**9, 10**400, math.inf, math.nan, "", "x", "a\nb", "\0", "\ud800"),
    *("../x", [], [[]], [None], [1, "x"], {}, {"x": None}),
)
ARRAYS = (np.zeros(()), np.zeros((0, 3072), np.uint8), np.full(2, np.nan), np.ones((2, 2), bool))


def mutate(rng: random.Random, name: str, content: bytes) -> bytes:
    """Returns a damaged copy of the file with this name."""
    if rng.random() < 0.3:
        return _bytes(rng, content)
    if name.endswith(".json"):
        value = json.loads(content)
        if isinstance(value, dict):
            value.pop("checksum", None)  # A file may lack it, and is then taken as it is.
        return json.dumps(_values(rng, value, VALUES)).encode()
    if name.endswith(".xlsx"):
        return _member(rng, content)
    if ".tfrecord-" in name:
        return _record(rng, content)
    if content.startswith(pickle.PROTO) and rng.random() < 0.4:
        value = pickle.loads(content)  # Our own sample.
        return pickle.dumps(_values(rng, value, VALUES + ARRAYS), rng.randrange(6))
    return _bytes(rng, content)


def _bytes(rng: random.Random, content: bytes) -> bytes:
    for _ in range(rng.choice((1, 1, 2, 4))):
        # Structure lies at a file's ends, and pixels between them.
        near = min(rng.randrange(250), len(content))
        at = rng.choice((near, len(content) - near, rng.randint(0, len(content))))
        length = rng.choice((1, 2, 8, 60))
        size = rng.choice(SIZES).to_bytes(8, "little")[: rng.choice((4, 8))]
        numbers = [found.span() for found in re.finditer(rb"\d+", content)] or [(at, at)]
        start, stop, new = rng.choice(
            [
                (at, at + 1, bytes(byte ^ 1 << rng.randrange(8) for byte in content[at : at + 1])),
                (at, at + 1, rng.randbytes(1)),
                (at, at + length, b""),
                (at, len(content), b""),
                (at, at, content[at : at + length] * rng.choice((1, 300))),
                (at, at + len(size), size),
                (at, at, rng.choice(TOKENS) + size),
                (at, at + rng.randrange(2), rng.choice(TOKENS)),
                (at, at + length, rng.choice(TOKENS)),
                (*rng.choice(numbers), rng.choice(NUMBERS)),
            ]
        )
        content = content[:start] + new + content[stop:]
    return content


def _values(rng: random.Random, value: Any, replacements: tuple[Any, ...]) -> Any:
    """Replaces or removes one entry at any depth."""

    def places(node: Any) -> Iterator[tuple[Any, Any]]:
        if isinstance(node, dict | list):
            for key in node if isinstance(node, dict) else range(min(len(node), 3)):
                yield node, key
                yield from places(node[key])

    top = [value]
    node, key = rng.choice(list(places(top)))
    if node is not top and rng.random() < 0.2:
        del node[key]
    else:
        node[key] = rng.choice(replacements)
    return top[0]


def _member(rng: random.Random, content: bytes) -> bytes:
    """Damages one file of a workbook, and packs it soundly."""
    packed = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(content)) as old, zipfile.ZipFile(packed, "w") as new:
        chosen = rng.choice([name for name in old.namelist() if name.startswith("xl/")])
        for name in old.namelist():
            new.writestr(name, _bytes(rng, old.read(name)) if name == chosen else old.read(name))
    return packed.getvalue()


def _record(rng: random.Random, content: bytes) -> bytes:
    """Damages the first record or its length, with checksums to match."""
    length = int.from_bytes(content[:8], "little")
    record = _bytes(rng, content[12 : 12 + length])
    size = (rng.choice(SIZES) if rng.random() < 0.1 else len(record)).to_bytes(8, "little")
    return size + _masked_crc(size) + record + _masked_crc(record) + content[16 + length :]
