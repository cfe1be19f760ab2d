"""Writes and reads a dictionary with Orbax, from one process and at any path.

This uses Orbax's handler, not its checkpointers or `v1`. Those wait for every host, although only
the first touches the folder, and `v1` numbers a pod's hosts differently from the handler below it.
"""

import contextlib
import logging
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp
from etils import epath

# Orbax takes brackets for a pattern and /gs/ for a bucket, and its storage library needs UTF-8.
_PLAIN_PATH = re.compile(r"(?!/(gs|gcs|s3|az)/)([A-Z]:)?(/[a-zA-Z0-9_-]+(\.[a-zA-Z0-9-]+)*)+")


def write(folder: Path, tree: dict[str, Any]) -> None:
    """Stores arrays or strings in a new folder."""
    folder.mkdir(parents=True)
    with _plainly_named(folder) as place, _handler() as handler, _quietly():
        handler.save(epath.Path(place), tree)
        handler.finalize(epath.Path(place))


def read(folder: Path) -> dict[str, Any]:
    """What `write` stored."""
    with _plainly_named(folder) as plain, _merged(plain) as place, _handler() as handler:
        return handler.restore(epath.Path(place))


def _handler() -> contextlib.closing[ocp.PyTreeCheckpointHandler]:
    own = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=own, active_processes={own})
    handler = ocp.PyTreeCheckpointHandler(use_zarr3=True, multiprocessing_options=alone)
    return contextlib.closing(handler)


@contextlib.contextmanager
def _plainly_named(folder: Path) -> Iterator[Path]:
    """The folder, or a link to it if Orbax would misread its path."""
    if _PLAIN_PATH.fullmatch(folder.absolute().as_posix()):
        yield folder.absolute()
    else:
        with _links({"tree": folder}) as links:
            yield links / "tree"


@contextlib.contextmanager
def _merged(folder: Path) -> Iterator[Path]:
    """Below a name with brackets, release 0.1.0 left the arrays' index in the writer's folder."""
    own = folder / "ocdbt.process_0"
    if (folder / "manifest.ocdbt").exists() or not own.exists():
        yield folder
    else:
        entries = (folder / "_METADATA", own / "manifest.ocdbt", own / "d")
        with _links({entry.name: entry for entry in entries}) as links:
            yield links


@contextlib.contextmanager
def _links(targets: dict[str, Path]) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="ocl_jax-") as temporary:
        for name, target in targets.items():
            Path(temporary, name).symlink_to(target.absolute(), target.is_dir())
        yield Path(temporary)


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Orbax warns that it has no arrays to merge for a dictionary that is only text."""

    def matters(record: logging.LogRecord) -> bool:
        return "Skipping merge of OCDBT" not in str(record.msg)

    logging.getLogger("absl").addFilter(matters)
    try:
        yield
    finally:
        logging.getLogger("absl").removeFilter(matters)
