"""Refuses a run whose state cannot fit this machine's memory, before anything is allocated."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import humanize
import jax
import psutil

from ocl_jax._arrays import array_bytes
from ocl_jax.errors import UserError
from ocl_jax.methods import Method
from ocl_jax.methods.inference import blank_state

_OWN_GROUPS = Path("/proc/self/cgroup")
_GROUPS = Path("/sys/fs/cgroup")


def require_fit(method: Method, image_shape: Sequence[int]) -> None:
    """Raises `UserError`, with the largest part of the state, if the state alone is too large."""
    state, there = blank_state(method, image_shape), device_bytes()
    if (needed := array_bytes(state)) < there:
        return
    size = "memory_per_class" if hasattr(method, "memory_per_class") else "memory_size"
    parts = {
        f"the stored images; lower method.{size} or data.image_size": state.memory,
        "the network; make the model or its head smaller": (state.params, state.opt_state),
        **{f"the method's {name!r}": arrays for name, arrays in state.extras.items()},
    }
    largest = max(parts, key=lambda part: array_bytes(parts[part]))
    place = "this machine" if jax.default_backend() == "cpu" else "a device"
    raise UserError(
        f"the run's state needs {humanize.naturalsize(needed)}, and {place} allows it "
        f"{humanize.naturalsize(there)}. Most is for {largest}"
    )


def device_bytes() -> int:
    """Returns the bytes that JAX may take of an accelerator's memory, or on the CPU the host's."""
    return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit") or host_bytes()


def host_bytes() -> int:
    """The machine's memory, or the limit of a container or a Slurm job if that is lower."""
    limits = (file.read_text().strip() for file in _limit_files() if file.exists())
    return min([psutil.virtual_memory().total, *map(int, filter(str.isdecimal, limits))])


def _limit_files() -> Iterator[Path]:
    """Yields the files of memory limits of this process's control group and its parents."""
    for line in _OWN_GROUPS.read_text().splitlines() if _OWN_GROUPS.exists() else ():
        _, controllers, group = line.split(":", 2)
        for folder in (own := Path(group.lstrip("/")), *own.parents):
            if not controllers:
                yield _GROUPS / folder / "memory.max"
            elif "memory" in controllers.split(","):
                yield _GROUPS / "memory" / folder / "memory.limit_in_bytes"
