"""A run on several devices and hosts.

Every device holds the whole state and the whole batch, and `models/sharding.py` splits the work.
All hosts take the training steps together. What lies between the steps, each does on its own
devices, and the first host's outcome then counts. So every host must call `highest`,
`on_every_host`, `from_first_host` and `arrays_from_first_host` in the same order.
"""

import contextlib
import json
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ocl_jax.models.sharding import AXIS

T = TypeVar("T")

_PARTITIONER = "jax_use_shardy_partitioner"


@contextlib.contextmanager
def in_use() -> Iterator[None]:
    """Shares the work among all devices. Outside it, the functions here use only the first."""
    with contextlib.ExitStack() as stack:
        if count() > 1:
            stack.enter_context(jax.set_mesh(_mesh(_local_devices())))
            # Before JAX 0.12, the default partitioner fails on the CPU's random generator.
            old = jax.__version_info__ < (0, 12) and jax.default_backend() == "cpu"
            if old and jax.config.values.get(_PARTITIONER):
                jax.config.update(_PARTITIONER, False)
                stack.callback(jax.config.update, _PARTITIONER, True)
        yield


def count() -> int:
    """How many devices a run uses, on all hosts."""
    return len(_local_devices()) * jax.process_count()


def put(tree: T) -> T:
    """Copies arrays to each of this host's devices, unless they are there."""
    return jax.device_put(tree, _everywhere(_local_devices()) if _active() else None)


def on_every_host(function: Callable[..., T], *arguments: Any) -> T:
    """Calls a jitted function on the devices of all hosts, with arguments that are equal on all.

    Read a result before the next call.
    """
    arguments = put(arguments)
    if not _several_hosts():
        return function(*arguments)
    arguments = _relabel(arguments, jax.devices())
    with jax.set_mesh(_mesh(jax.devices())):
        outputs = function(*arguments)
    return _relabel(outputs, _local_devices())


def arrays_from_first_host(tree: T) -> T:
    """The first host's arrays, on each of this host's devices."""
    if not _several_hosts():
        return put(tree)
    # Two programs in flight at once would mix up their messages on the CPU.
    return jax.block_until_ready(on_every_host(_from_device, tree, np.int32(_first_hosts_device())))


def highest(number: int) -> int:
    """The highest of the numbers that the hosts give."""
    return int(on_every_host(_highest, np.int32(number))) if _several_hosts() else number


def from_first_host(value: T) -> T:
    """The value that the first host gives, which must survive JSON."""
    if not _several_hosts():
        return value
    text = json.dumps(value).encode()
    # Rounded up to a power of two, so that few lengths are compiled.
    padded = text.ljust(max(1024, 2 ** highest(len(text)).bit_length()))
    return json.loads(np.asarray(arrays_from_first_host(np.frombuffer(padded, np.uint8))).tobytes())


def _local_devices() -> list[jax.Device]:
    return jax.local_devices()


def _first_hosts_device() -> int:
    return [device.process_index for device in jax.devices()].index(0)


def _active() -> bool:
    return AXIS in jax.sharding.get_abstract_mesh().axis_names


def _several_hosts() -> bool:
    return _active() and jax.process_count() > 1


def _mesh(devices: list[jax.Device]) -> Mesh:
    return Mesh(np.array(devices), (AXIS,))


def _everywhere(devices: list[jax.Device]) -> NamedSharding:
    return NamedSharding(_mesh(devices), PartitionSpec())


def _relabel(tree: T, devices: list[jax.Device]) -> T:
    """Takes this host's copies of each array as an array on `devices`. Nothing moves."""
    sharding = _everywhere(devices)

    def relabel(x: jax.Array) -> jax.Array:
        copies = [shard.data for shard in x.addressable_shards]
        return jax.make_array_from_single_device_arrays(x.shape, sharding, copies)

    return jax.tree.map(relabel, tree)


# The copies that these two are given differ, which only a device's own view can see.
_on_own_copy = jax.shard_map(in_specs=PartitionSpec(), out_specs=PartitionSpec(), check_vma=False)


@jax.jit
@_on_own_copy
def _highest(number: jax.Array) -> jax.Array:
    return jax.lax.pmax(number, AXIS)


@jax.jit
@_on_own_copy
def _from_device(tree: T, source: jax.Array) -> T:
    is_source = jax.lax.axis_index(AXIS) == source
    kept = jax.tree.map(lambda x: jnp.where(is_source, x, jnp.zeros_like(x)), tree)
    return jax.tree.map(lambda x: jax.lax.psum(x, AXIS).astype(x.dtype) if x.size else x, kept)
