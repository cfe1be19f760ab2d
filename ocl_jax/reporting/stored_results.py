"""Reads a `results.json` of any release. Only this module knows what older files lack."""

from pathlib import Path
from typing import Any

from ocl_jax import _formats

FORMAT_VERSION = 1

Results = dict[str, Any]
"""The content of a `results.json`."""


def read(path: Path) -> Results:
    """Returns the file's content, with an empty value for each field that its release lacked.

    Raises:
        UserError: The file is damaged, or a later release wrote it.
    """
    added: Results = {
        "caveat": None,
        "beyond_protocol": None,  # Unknown, whereas an empty list says that nothing was used.
        "task_names": [],
        "main_readout": "primary",
        "matrices": {},
        "titles": {},
        "threat_model": None,
        "peak_bytes": {},
        "stored_bytes": {},
    }
    return added | _formats.read_json(path, FORMAT_VERSION)
