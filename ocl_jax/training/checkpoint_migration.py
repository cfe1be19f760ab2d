"""All that is known of the checkpoints of earlier releases.

Release 0.1.0 wrote no `files.json`, so its checkpoints are read like one that has lost that file.
"""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def readable_tree(folder: Path) -> Iterator[Path]:
    """Yields an Orbax tree's folder, or links that show the tree in today's layout.

    Below a name with brackets, release 0.1.0 left the arrays' index in the writer's subfolder.
    """
    own = folder / "ocdbt.process_0"
    if (folder / "manifest.ocdbt").exists() or not own.exists():
        yield folder
        return
    with tempfile.TemporaryDirectory(prefix="ocl_jax-") as links:
        for entry in (folder / "_METADATA", own / "manifest.ocdbt", own / "d"):
            Path(links, entry.name).symlink_to(entry.absolute(), entry.is_dir())
        yield Path(links)


def remove_leftovers(folder: Path) -> None:
    """Deletes the unfinished checkpoints of releases up to 0.2.0, which had temporary names."""
    for path in folder.glob("*.orbax-checkpoint-tmp*"):
        shutil.rmtree(path, ignore_errors=True)
