"""Identifies the code that makes a result, also between two releases."""

import hashlib
import re
from pathlib import Path

_PACKAGE = Path(__file__).parent
# What editors, Python and the wheel add to the package.
_NOT_SOURCE = re.compile(r"\..*|__pycache__|configs")


def source_id(path: Path = _PACKAGE) -> str:
    """Returns the id that git gives a file or a folder, for `git log --find-object`."""
    if not path.is_dir():
        kind, body = b"blob", path.read_bytes()
    else:
        entries = [entry for entry in path.iterdir() if not _NOT_SOURCE.fullmatch(entry.name)]
        entries.sort(key=lambda entry: entry.name + "/" * entry.is_dir())
        kind, body = b"tree", b"".join(map(_tree_entry, entries))
    return hashlib.sha1(b"%s %d\0%s" % (kind, len(body), body), usedforsecurity=False).hexdigest()


def _tree_entry(path: Path) -> bytes:
    mode = b"40000" if path.is_dir() else b"100644"
    return b"%s %s\0%s" % (mode, bytes(Path(path.name)), bytes.fromhex(source_id(path)))
