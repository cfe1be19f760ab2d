"""Times whole processes of ours and of a peer, with the same allocator settings."""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

OCL_JAX = ["-c", "import sys, ocl_jax.cli; sys.exit(ocl_jax.cli.main())"]
"""The arguments that make an interpreter run `ocl-jax`."""
HEADER = "| Work | Our s | The peer's s | Ratio of medians |\n|---|---|---|---|"

_ENVIRONMENT = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**31 - 1),
    "MALLOC_TOP_PAD_": str(64 * 2**20),
    "MALLOC_ARENA_MAX": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "WANDB_MODE": "disabled",
    "WANDB_ERROR_REPORTING": "false",
}


def timed(command: Sequence[object], cache: Path) -> tuple[float, str]:
    """Returns a command's seconds and its output. All that we cache goes to the folder `cache`."""
    caches = {"OCL_JAX_CACHE": str(cache), "JAX_COMPILATION_CACHE_DIR": str(cache / "xla")}
    environment, started = os.environ | _ENVIRONMENT | caches, time.perf_counter()
    done = subprocess.run([*map(str, command)], env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return time.perf_counter() - started, done.stdout


def row(work: str, ours: Sequence[float], theirs: Sequence[float]) -> str:
    """Returns a row for `HEADER`, with the seconds of every round."""
    times = (", ".join(f"{seconds:.1f}" for seconds in side) for side in (ours, theirs))
    ratio = statistics.median(ours) / statistics.median(theirs)
    return f"| {work} | {' | '.join(times)} | **{ratio:.2f}** |"
