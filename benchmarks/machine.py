"""Names the processor that a benchmark runs on."""

import re
from pathlib import Path

from ocl_jax._backend import usable_cores


def processor() -> str:
    """Its name, and its family and model, which a virtual machine's name often leaves out."""
    fields = dict(re.findall(r"(.*?)\s*: (.*)", Path("/proc/cpuinfo").read_text()))
    name, family, model = (fields.get(key, "?") for key in ("model name", "cpu family", "model"))
    return f"{usable_cores()} cores of {name} (family {family}, model {model})"
