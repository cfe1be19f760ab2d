"""Settings for the whole process. Only a command makes them; an import never does."""

import atexit
import gc
import importlib.metadata
import importlib.util
import io
import logging
import os
import sys
import warnings
from pathlib import Path
from typing import Any

from ocl_jax._heap import keep_freed_memory

# The drivers' device files: NVIDIA's, NVIDIA's under WSL, AMD's, and older and newer TPUs'.
_ACCELERATOR_FILES = ("/dev/nvidiactl", "/dev/dxg", "/dev/kfd", "/dev/accel0", "/dev/vfio/vfio")


def prepare() -> None:
    """Sets up the allocator, the compile cache and the log."""
    gc.set_threshold(50_000, 20, 100)  # Importing and tracing make millions of lasting objects.
    atexit.register(gc.freeze)  # Or Python spends half a second on collecting them at its end.
    # Only the CPU's steps gain, and a large host's compiler threads would queue at the one arena.
    if not _expects_accelerator():
        keep_freed_memory()
    # Orbax brings Google's credential search along, which would probe a metadata server. A compile
    # cache in a bucket needs that search, by which a cloud machine gets its credentials.
    if not os.environ.get("JAX_COMPILATION_CACHE_DIR", "").startswith("gs://"):
        os.environ.setdefault("NO_GCE_CHECK", "true")
    if isinstance(sys.stdout, io.TextIOWrapper):  # A user's names must not stop an ASCII terminal.
        sys.stdout.reconfigure(errors="backslashreplace")
    _cache_compilations()
    _show_own_messages_only()


def compile_quickly() -> None:
    """For a run whose steps take less time than their compilation. Call it before JAX computes."""
    # JAX 0.10's older code generator takes half as long, for steps that are a quarter slower.
    if importlib.metadata.version("jaxlib").startswith("0.10.") and not _expects_accelerator():
        flags = "--xla_cpu_use_fusion_emitters=false --xla_backend_optimization_level=1"
        os.environ.setdefault("XLA_FLAGS", flags)


def _expects_accelerator() -> bool:
    """Told without asking JAX, whose threads would fix the number of arenas before it is set."""
    if platforms := os.environ.get("JAX_PLATFORMS"):
        return not platforms.startswith("cpu")
    has_plugin = any(map(importlib.util.find_spec, ("jax_plugins", "libtpu")))
    return has_plugin and any(Path(file).exists() for file in _ACCELERATOR_FILES)


def _cache_compilations() -> None:
    import jax

    from ocl_jax.data.cache import cache_dir

    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        jax.config.update("jax_compilation_cache_dir", str(cache_dir() / "xla"))
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        # JAX's own second would leave out a transformer, and most of a task's boundary.
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
    # An entry that cannot be read or written only costs a compilation.
    warnings.filterwarnings("ignore", message="Error (reading|writing) persistent compilation")


def _show_own_messages_only() -> None:
    own = logging.getLogger("ocl_jax")
    own.handlers = [logging.StreamHandler(sys.stderr)]
    own.setLevel(logging.INFO)
    own.propagate = False
    # Orbax logs dozens of lines for each save, and a traceback for errors that it also raises.
    logging.getLogger("absl").addFilter(lambda record: "orbax" not in record.pathname)
    sys.unraisablehook = _unless_from_a_failed_read


def _unless_from_a_failed_read(event: Any) -> None:
    """When one of Orbax's reads fails, the others end on a closed loop, each with a traceback."""
    if str(event.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(event)
