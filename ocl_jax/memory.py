"""Replay memories of fixed capacity: a reservoir, or one ring for each task.

An item is any pytree of arrays, and a batch of items has a leading axis on every leaf.

Examples:
    >>> import jax, jax.numpy as jnp
    >>> memory = create({"label": jnp.int32(0)}, capacity=4)
    >>> memory = add_to_reservoir(jax.random.key(0), memory, {"label": jnp.array([7, 8])})
    >>> items, mask = sample(jax.random.key(1), memory, 3)
    >>> sorted(items["label"][mask].tolist())
    [7, 8]
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from ocl_jax import _checks

__all__ = ["Memory", "add_to_reservoir", "add_to_ring", "create", "sample"]


class Memory(struct.PyTreeNode):
    """Stored items.

    Attributes:
        items: A pytree with leaves `[capacity, ...]`.
        filled: `[capacity]`, true where a slot holds an item.
        offered: `[rings]`, how many items each ring has been offered. A reservoir has one entry.
    """

    items: Any
    filled: jax.Array
    offered: jax.Array


def create(example: Any, capacity: int, *, rings: int = 1) -> Memory:
    """Makes an empty memory.

    Args:
        example: One item, with no batch axis. Only its shapes and types are used.
        capacity: Slots in all.
        rings: How many rings share the slots; each has `capacity // rings`. 1 for a reservoir.
    """
    if not 1 <= rings <= capacity:
        raise ValueError(f"{capacity} slots cannot hold {rings} rings")
    _checks.count("capacity", capacity, 1)
    _checks.count("rings", rings, 1)
    items = jax.tree.map(lambda x: jnp.zeros_like(x, shape=(capacity, *jnp.shape(x))), example)
    return Memory(items, jnp.zeros(capacity, bool), jnp.zeros(rings, jnp.int32))


def add_to_reservoir(
    key: jax.Array, memory: Memory, items: Any, *, mask: jax.Array | None = None
) -> Memory:
    """Offers a batch, so that every item ever offered is equally likely to be held (Vitter, 1985).

    Args:
        key: A random key.
        memory: A memory with one ring.
        items: A pytree with leaves `[N, ...]`.
        mask: `[N]`, false for rows to leave out.
    """
    if len(memory.offered) != 1:
        raise ValueError(f"a reservoir needs a memory of one ring, not {len(memory.offered)}")
    mask, numbers = _number(memory, items, 0, mask)
    drawn = jax.random.randint(key, numbers.shape, 0, numbers + 1)
    return _write(memory, items, 0, mask, jnp.where(numbers < len(memory.filled), numbers, drawn))


def add_to_ring(
    memory: Memory, items: Any, ring: int | jax.Array, *, mask: jax.Array | None = None
) -> Memory:
    """Writes a batch over the oldest items of one ring.

    Args:
        memory: The memory.
        items: A pytree with leaves `[N, ...]`.
        ring: Which ring, from 0. If it is traced and there is no such ring, nothing is stored.
        mask: `[N]`, false for rows to leave out.
    """
    index = _checks.integers("ring", ring)
    if not isinstance(ring, jax.core.Tracer) and not 0 <= ring < len(memory.offered):
        raise ValueError(f"there is no ring {ring} in a memory of {len(memory.offered)}")
    size = len(memory.filled) // len(memory.offered)
    mask, numbers = _number(memory, items, index, mask)
    mask &= (index >= 0) & (index < len(memory.offered))
    return _write(memory, items, index, mask, index * size + numbers % size)


def sample(
    key: jax.Array, memory: Memory, count: int, *, eligible: jax.Array | None = None
) -> tuple[Any, jax.Array]:
    """Draws distinct items uniformly.

    Args:
        key: A random key.
        memory: The memory.
        count: How many rows to return. Static.
        eligible: `[capacity]`, false for slots that may not be drawn.

    Returns:
        Items with leaves `[count, ...]`, and a `[count]` mask that is false for the rows that
        are padding because too few items were held.
    """
    _checks.count("count", count, 0)
    capacity = len(memory.filled)
    available = memory.filled & _checks.mask("eligible", eligible, (capacity,))
    scores = jnp.where(available, jax.random.uniform(key, (capacity,)), -1)
    scores, slots = jax.lax.top_k(
        jnp.pad(scores, (0, max(count - capacity, 0)), constant_values=-1), count
    )
    slots = jnp.minimum(slots, capacity - 1)
    return jax.tree.map(lambda x: x[slots], memory.items), scores >= 0


def _number(
    memory: Memory, items: Any, ring: int | jax.Array, mask: jax.Array | None
) -> tuple[jax.Array, jax.Array]:
    """Returns the mask, and each real row's place among all rows ever offered to the ring."""
    fitting = _fitting(memory, items)
    mask = _checks.mask("mask", mask, fitting.shape) & fitting
    return mask, memory.offered[ring] + jnp.cumsum(mask) - 1


def _fitting(memory: Memory, items: Any) -> jax.Array:
    """Returns a mask of the rows whose integers fit the memory's types.

    Refuses items that a scatter would broadcast or round.
    """
    wanted, given = jax.tree.structure(memory.items), jax.tree.structure(items)
    if wanted != given:  # type: ignore[operator]
        raise ValueError(f"items must have the structure {wanted}, not {given}")
    fitting = jnp.ones(jnp.shape(jax.tree.leaves(items)[0])[:1], bool)
    slots = jax.tree.leaves_with_path(memory.items)
    for (path, old), new in zip(slots, jax.tree.leaves(items), strict=True):
        name = f"items{jax.tree_util.keystr(path)}"
        _checks.shape(name, new, (fitting.size, *old.shape[1:]))
        if old.dtype == new.dtype or jnp.issubdtype(old.dtype, jnp.inexact):
            continue
        fits = (new.astype(old.dtype) == new).reshape(fitting.size, -1).all(1)
        if jnp.issubdtype(new.dtype, jnp.inexact) or (
            isinstance(fits, np.ndarray) and not all(fits)
        ):
            raise ValueError(f"{name} must fit {old.dtype}, the memory's type, and not be floats")
        fitting &= fits
    return fitting


def _write(
    memory: Memory, items: Any, ring: int | jax.Array, mask: jax.Array, slots: jax.Array
) -> Memory:
    # A scatter's order is unspecified, so drop each row whose slot a later row takes.
    overwritten = jnp.triu((slots[:, None] == slots) & mask, 1).any(1)
    slots = jnp.where(mask & ~overwritten, slots, len(memory.filled))
    return Memory(
        jax.tree.map(
            lambda old, new: old.at[slots].set(new.astype(old.dtype), mode="drop"),
            memory.items,
            items,
        ),
        memory.filled.at[slots].set(True, mode="drop"),
        memory.offered.at[ring].add(mask.sum(dtype=memory.offered.dtype)),
    )
