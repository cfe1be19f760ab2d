"""Versioned JSON files, written whole or not at all."""

import json
from pathlib import Path
from typing import Any

from ocl_jax._files import written_whole
from ocl_jax.errors import UserError


def require_readable(path: Path, version: int, newest: int) -> None:
    """Refuses what a later release wrote."""
    if version > newest:
        raise UserError(
            f"{path} has format version {version}, and this release reads up to {newest}; "
            "upgrade ocl_jax"
        )


def read_json(path: Path, newest: int) -> dict[str, Any]:
    """Reads an object whose `format_version` is at most `newest`."""
    try:
        content = json.loads(path.read_bytes())
        require_readable(path, content["format_version"], newest)
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise UserError(f"{path} is damaged: it is not JSON with a format_version") from error
    return content


def write_json(path: Path, content: dict[str, Any]) -> None:
    """Replaces the file in one step. Lists of plain values stay on one line."""
    with written_whole(path) as file:
        file.write(f"{_format(content)}\n".encode())


def _format(value: Any, indent: str = "") -> str:
    inner = indent + "  "
    if isinstance(value, dict) and value:
        lines = [f"{inner}{json.dumps(k)}: {_format(v, inner)}" for k, v in value.items()]
        return "{\n" + ",\n".join(lines) + f"\n{indent}}}"
    if isinstance(value, list) and any(isinstance(item, list | dict) for item in value):
        lines = [inner + json.dumps(item, allow_nan=False) for item in value]
        return "[\n" + ",\n".join(lines) + f"\n{indent}]"
    return json.dumps(value, allow_nan=False)
