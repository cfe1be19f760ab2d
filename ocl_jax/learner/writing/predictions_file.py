"""The file of predictions, which a person may have corrected since it was written."""

import contextlib
import hashlib
import itertools
import logging
import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import filelock

from ocl_jax._text import printable
from ocl_jax.data.cache import cache_dir
from ocl_jax.data.manifest.predictions import CHECKED, PREDICTED
from ocl_jax.errors import UserError
from ocl_jax.learner.features import key_of
from ocl_jax.learner.storage.model import Prediction
from ocl_jax.learner.writing import csv_files

_FIRST_COLUMNS = ("path", "label", "score", "unknown", "error")
_OTHER_FORMATS = (".json", ".jsonl", ".ods", ".parquet", ".tsv", ".xls", ".xlsx")

_log = logging.getLogger(__name__)


def columns(top: int) -> list[str]:
    """The header of predictions with this many classes each."""
    later = (f"{name}_{rank}" for rank in range(2, top + 1) for name in ("label", "score"))
    return [*_FIRST_COLUMNS, "novelty", *later, PREDICTED, CHECKED]


def row(prediction: Prediction, top: int) -> list[Any]:
    """The cells under `columns`."""
    p, cells = prediction, list[Any](["", "", "", prediction.error])
    if not p.error:
        first, *later = ([label, _rounded(score)] for label, score in p.top)
        cells = [*first, str(p.unknown).lower(), "", _rounded(p.novelty), *itertools.chain(*later)]
    blanks = [""] * (len(columns(top)) - 3 - len(cells))
    return [csv_files.as_text_path(p.path), *cells, *blanks, p.label, ""]


def _rounded(value: float | None) -> float:
    return float(f"{value:.6g}")


@contextlib.contextmanager
def writing(out: Path, top: int) -> Iterator[Callable[[Sequence[Any]], Any]]:
    """Yields a function that writes a row. Only predictions as they were written are replaced."""
    _require_predictions(out)
    out.parent.mkdir(parents=True, exist_ok=True)
    place = hashlib.sha256(os.fsencode(out.resolve())).hexdigest()
    receipt = cache_dir() / "predictions-v1" / place
    with contextlib.ExitStack() as turn:
        with csv_files.writing(out, columns(top)) as write:
            yield write
            # Writers finish in turn, or one would take another's file for a corrected one.
            with contextlib.suppress(OSError):
                turn.enter_context(filelock.FileLock(receipt.with_suffix(".lock")))
            if out.exists() and out.stat().st_size and not _is_as_written(out, receipt):
                names = (out.with_stem(f"{out.stem}-kept-{n}") for n in itertools.count(1))
                kept = out.rename(next(name for name in names if not os.path.lexists(name)))
                _log.warning(
                    printable(f"{out} may have held your corrections, so it is now {kept}")
                )
        with contextlib.suppress(OSError):  # Without a receipt the next call keeps a file too many.
            receipt.parent.mkdir(parents=True, exist_ok=True)
            receipt.write_bytes(key_of(str(out)))


def _is_as_written(out: Path, receipt: Path) -> bool:
    try:
        return receipt.read_bytes() == key_of(str(out)) != b""
    except OSError:
        return False


def _require_predictions(out: Path) -> None:
    if out.suffix.lower() in _OTHER_FORMATS:
        raise UserError(f"predictions are written as CSV; let --out end in .csv, not {out.suffix}")
    if not out.exists():
        return
    if not out.is_file():
        raise UserError(f"{out} is not a file; --out names the CSV file")
    with out.open(encoding="utf-8-sig", errors="replace") as file:
        header = file.readline(100).strip()  # A spreadsheet may have changed its separators.
    if header and tuple(re.findall(r"\w+", header)[: len(_FIRST_COLUMNS)]) != _FIRST_COLUMNS:
        raise UserError(f"{out} holds something other than our predictions; choose a new --out")
