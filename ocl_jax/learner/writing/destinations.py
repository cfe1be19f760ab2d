"""Places for results, checked before the work so that nothing of the user's is overwritten."""

import contextlib
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

from ocl_jax._text import printable
from ocl_jax.errors import UserError


def require_outside(out: Path, *folders: Path) -> None:
    """Refuses a place in the model, or in a pile, which the results would become part of."""
    with contextlib.suppress(FileNotFoundError):
        out.stat()  # An `OSError` for a loop of links, where `resolve` has a `RuntimeError`.
    for folder in folders:
        if folder.is_dir() and out.resolve().is_relative_to(folder.resolve()):
            raise UserError(f"{out} is inside {folder}; choose an --out elsewhere")


def replaceable(out: Path, mark: str, others: str) -> list[Path]:
    """The files of `out` that a new result would replace.

    Args:
        out: A new or empty folder, or one with an earlier result of the same kind and no more.
        mark: The name of a file that every such result has.
        others: A pattern for the names of its other files.
    """
    if out.exists() and not out.is_dir():
        raise UserError(f"{out} is a file; --out must name a folder")
    old = [path for path in out.glob("*") if not path.name.startswith((".", "__pycache__"))]
    for path in old:
        if not (out / mark).exists() or not (path.name == mark or re.fullmatch(others, path.name)):
            name = printable(path.name)
            raise UserError(f"{out} holds other files, such as {name}; choose a new --out")
    return old


@contextlib.contextmanager
def replacing(out: Path, mark: str, others: str) -> Iterator[Path]:
    """Yields an empty folder, whose files replace the `replaceable` ones once all are written."""
    old = replaceable(out, mark, others)
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial", dir=out) as scratch:
        yield Path(scratch)
        (Path(scratch) / mark).replace(out / mark)
        for path in old:
            if path.name != mark:
                path.unlink()
        for path in Path(scratch).iterdir():
            path.replace(out / path.name)
