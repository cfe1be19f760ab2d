"""How much memory a run may use on this machine."""

from collections.abc import Iterator
from pathlib import Path

import jax
import psutil

_OWN_GROUPS = Path("/proc/self/cgroup")
_GROUPS = Path("/sys/fs/cgroup")


def device_bytes() -> int:
    """What JAX may take of an accelerator's memory; on the CPU, `host_bytes`."""
    return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit") or host_bytes()


def host_bytes() -> int:
    """The machine's memory, or the limit of a container or a Slurm job if that is lower."""
    limits = (file.read_text().strip() for file in _limit_files() if file.exists())
    return min([psutil.virtual_memory().total, *map(int, filter(str.isdecimal, limits))])


def _limit_files() -> Iterator[Path]:
    """Those of this process's control group and of its parents, in versions 1 and 2."""
    for line in _OWN_GROUPS.read_text().splitlines() if _OWN_GROUPS.exists() else ():
        _, controllers, group = line.split(":", 2)
        for folder in (own := Path(group.lstrip("/")), *own.parents):
            if not controllers:
                yield _GROUPS / folder / "memory.max"
            elif "memory" in controllers.split(","):
                yield _GROUPS / "memory" / folder / "memory.limit_in_bytes"
