"""Versioned JSON files that carry a checksum, written whole or not at all.

The checksum is of the values, not of the bytes, so a file survives an editor, a formatter and
Git's line ends. A file without one is taken as it is.
"""

import hashlib
import json
from pathlib import Path
from typing import Any

from ocl_jax._files import written_whole
from ocl_jax.errors import DamagedError, UserError

_CHECKSUM = "checksum"
_ALGORITHM = "sha256:"
# For the files that several commands read.
REMEDIES = {"results.json": "move it away, and the run's training command writes it again"}


def require_readable(path: Path, version: int, newest: int) -> None:
    """Refuses what a later release wrote."""
    if version > newest:
        raise UserError(f"{path} {_too_new(version, newest)}")


def read_json(path: Path, newest: int) -> dict[str, Any]:
    """Reads an object whose `format_version` is at most `newest`, and verifies its `checksum`.

    Raises:
        DamagedError: The file is not what `write_json` wrote. The caller adds a remedy that
            `REMEDIES` lacks.
        UserError: A later release wrote the file.
    """
    remedy = f"; {REMEDIES[path.name]}" if path.name in REMEDIES else ""
    try:
        content = json.loads(path.read_bytes())
        version = content["format_version"]
        if not _is_intact(content):
            or_newer = f". Or else it {_too_new(version, newest)}" if version > newest else ""
            raise DamagedError(
                f"{path} is damaged: it does not match its checksum{remedy}{or_newer}"
            )
        require_readable(path, version, newest)
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise DamagedError(
            f"{path} is damaged: it is not JSON with a format_version{remedy}"
        ) from error
    return content


def write_json(path: Path, content: dict[str, Any]) -> None:
    """Replaces a JSON file in one step, with a new checksum. Flat lists stay on one line."""
    values = _without_checksum(content)
    with written_whole(path) as file:
        file.write(f"{_format({_CHECKSUM: _checksum(values), **values})}\n".encode())


def _too_new(version: int, newest: int) -> str:
    return f"has format version {version}, and this release reads up to {newest}; upgrade ocl_jax"


def _is_intact(content: dict[str, Any]) -> bool:
    if _CHECKSUM in content:
        return content[_CHECKSUM] == _checksum(_without_checksum(content))
    # A checksum whose key was damaged is still known by its value.
    return not any(isinstance(v, str) and v.startswith(_ALGORITHM) for v in content.values())


def _without_checksum(content: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in content.items() if key != _CHECKSUM}


def _checksum(values: dict[str, Any]) -> str:
    plain = json.loads(json.dumps(values), parse_float=_plain_number)
    return _ALGORITHM + hashlib.sha256(json.dumps(plain, sort_keys=True).encode()).hexdigest()


def _plain_number(text: str) -> float:
    """Reads a number so that the checksum takes 50.0 for 50, as JavaScript and jq save it."""
    number = float(text)
    return int(number) if number.is_integer() else number


def _format(value: Any, indent: str = "") -> str:
    inner = indent + "  "
    if isinstance(value, dict) and value:
        lines = [f"{inner}{json.dumps(k)}: {_format(v, inner)}" for k, v in value.items()]
        return "{\n" + ",\n".join(lines) + f"\n{indent}}}"
    if isinstance(value, list) and any(isinstance(item, list | dict) for item in value):
        lines = [inner + json.dumps(item, allow_nan=False) for item in value]
        return "[\n" + ",\n".join(lines) + f"\n{indent}]"
    return json.dumps(value, allow_nan=False)
