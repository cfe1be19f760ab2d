"""Kills commands at chosen moments, and counts what came of it. POSIX only."""

import collections
import contextlib
import dataclasses
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

OCL_JAX = str(Path(sys.executable).with_name("ocl-jax"))

_POLL_SECONDS = 0.002


@dataclasses.dataclass(frozen=True)
class Ending:
    """A process's exit status, and all that it printed."""

    status: int
    output: str

    @property
    def was_killed(self) -> bool:
        """Whether SIGKILL met it alive."""
        return self.status == -signal.SIGKILL


def kill_at(
    command: Sequence[str],
    seconds: float,
    once: Callable[[], bool] = lambda: True,
    kill: Callable[[int], object] = lambda pid: os.killpg(pid, signal.SIGKILL),
    **options: Any,
) -> Ending:
    """Starts a command in a process group of its own, and kills it unless it ends first.

    Args:
        command: What to start.
        seconds: How long it may go on after `once` first holds. With `math.inf` it is not killed.
        once: Asked every 2 ms, such as whether a file has appeared.
        kill: Takes the process's ID. By default it sends SIGKILL to it and all its children.
        **options: For `subprocess.Popen`, such as `cwd` and `env`.
    """
    with tempfile.TemporaryFile() as log:
        streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
        with subprocess.Popen(command, process_group=0, **streams, **options) as process:
            try:
                while process.poll() is None and not once():
                    time.sleep(_POLL_SECONDS)
                deadline = time.monotonic() + seconds
                while process.poll() is None and time.monotonic() < deadline:
                    time.sleep(_POLL_SECONDS)
            except BaseException:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                raise
            if process.poll() is None:
                kill(process.pid)
        log.seek(0)
        return Ending(process.returncode, log.read().decode(errors="replace"))


def print_tally(heading: str, counted: Iterable[tuple[str, str]]) -> None:
    """Prints a Markdown table of how often each pair of a row and a column occurs."""
    counts = collections.Counter(counted)
    rows, columns = (sorted({pair[side] for pair in counts}) for side in (0, 1))
    table = [[row, *(counts[row, column] for column in columns)] for row in rows]
    totals = ["All", *(sum(counts[row, column] for row in rows) for column in columns)]
    for cells in ([heading, *columns], ["---"] * (len(columns) + 1), *table, totals):
        print(f"| {' | '.join(map(str, cells))} |")
