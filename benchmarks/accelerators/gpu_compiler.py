"""XLA's GPU compiler on a machine without a GPU, and what its output says about a program."""

import dataclasses
import functools
import re

import jax
from jax.experimental import topologies

# From NVIDIA's architecture papers, in the form of XLA's `GpuTargetConfigProto`.
_CARD = """
gpu_device_info {{
  {own}
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  registers_per_block_limit: 65536 registers_per_core_limit: 65536 shared_memory_per_block: 49152
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
}}
platform_name: "CUDA" device_description_str: "{name}" dnn_version_info {{ major: 9 minor: 10 }}
"""
_OWN = {
    "H100": """cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98 l2_cache_size: 52428800
  device_memory_size: 84942979072 memory_bandwidth: 3352320000000
  shared_memory_per_block_optin: 232448 shared_memory_per_core: 233472""",
    "A100": """cuda_compute_capability { major: 8 }
  core_count: 108 fpus_per_core: 64 clock_rate_ghz: 1.41 l2_cache_size: 41943040
  device_memory_size: 42331013120 memory_bandwidth: 1555200000000
  shared_memory_per_block_optin: 166912 shared_memory_per_core: 167936""",
}
TARGETS = {"h100": ("H100", 1), "a100": ("A100", 1), "8xh100": ("H100", 8)}

_COLLECTIVE = r"(?:all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute)(?:-start)?"


@dataclasses.dataclass(frozen=True)
class Counts:
    """What a compiled program holds. A loop's body counts once.

    Attributes:
        kernels: Fusions, library calls and copies.
        copies: Those of the kernels that only copy.
        loops: Inner loops.
        waits: Loops of unknown length, and branches: the host waits for each of their conditions.
        collectives: Exchanges between cards.
        unsafe_fusions: Triton kernels that hold a concatenation; see `ocl_jax._arrays.fenced`.
    """

    kernels: int
    copies: int
    loops: int
    waits: int
    collectives: int
    unsafe_fusions: int


@functools.cache
def cards(target: str) -> list[jax.Device]:
    """Devices that programs can be compiled for, but not run on."""
    jax.devices()  # Loads the plugin.
    name, count = TARGETS[target]
    config = _CARD.format(own=_OWN[name], name=name)
    topology = f"1x1x{count}"
    return topologies.get_topology_desc(
        name, "cuda", target_config=config, topology=topology
    ).devices


def megabytes(compiled: jax.stages.Compiled) -> int:
    """A card's memory for the arguments, the results and the scratch space."""
    sizes = compiled.memory_analysis()
    held = sizes.argument_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    return round((held + sizes.temp_size_in_bytes) / 1e6)


def count(text: str) -> Counts:
    """Reads the HLO text of a compiled program."""
    bodies = dict(re.findall(r"^(?:ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}", text, re.M | re.S))
    fused = set(re.findall(r" fusion\(.* calls=%([^\s,]+)", text))
    launched = "".join(body for name, body in bodies.items() if name not in fused)

    def lines(operation: str) -> list[str]:
        return re.findall(rf"^.* {operation}\(.*$", launched, re.M)

    def concatenates(caller: str) -> bool:
        called = (bodies[name] for name in re.findall(r"calls=%([^\s,]+)", caller))
        return any(" concatenate(" in body or concatenates(body) for body in called)

    return Counts(
        kernels=len(lines("(?:fusion|custom-call|copy)")),
        copies=len(lines("copy")),
        loops=len(lines("while")),
        waits=sum("known_trip_count" not in line for line in lines("(?:while|conditional)")),
        collectives=len(lines(_COLLECTIVE)),
        unsafe_fusions=sum("__triton" in line and concatenates(line) for line in lines("fusion")),
    )
