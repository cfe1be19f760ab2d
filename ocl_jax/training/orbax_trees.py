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

from ocl_jax.training.checkpoint_migration import readable_tree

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
    with _plainly_named(folder) as plain, readable_tree(plain) as place, _handler() as handler:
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
        with tempfile.TemporaryDirectory(prefix="ocl_jax-") as temporary:
            (link := Path(temporary, "tree")).symlink_to(folder.absolute(), True)
            yield link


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
