"""Array arithmetic that stays finite, in value and in gradient, and right on an accelerator."""

import math
from collections.abc import Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

T = TypeVar("T")

# Stands in for minus infinity, which would give NaN in `0 * log(0)`.
MASKED = -1e9


def array_bytes(tree: Any) -> int:
    """The size of a tree of arrays, or of their shapes and types."""
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(tree))


def zero_masked_rows(x: jax.Array, mask: jax.Array) -> jax.Array:
    """Clears the masked rows of `[N, d]`, so that not even a NaN there reaches a gradient."""
    return jnp.where(mask[:, None], x, 0)


def masked_mean(values: jax.Array, mask: jax.Array) -> jax.Array:
    """The mean of the values under the mask, and 0 if there are none."""
    return jnp.where(mask, values, 0).sum() / jnp.maximum(mask.sum(), 1)


def unit(x: jax.Array) -> jax.Array:
    """Scales the last axis to length 1, in float32. A zero vector stays zero, with no gradient."""
    x = jnp.asarray(x, jnp.float32)
    squared = (x * x).sum(-1, keepdims=True)
    nonzero = ~(squared <= 1e-24)  # True for NaN, which must not be hidden.
    return jnp.where(nonzero, x * jax.lax.rsqrt(jnp.where(nonzero, squared, 1)), 0)


def cosine(a: jax.Array, b: jax.Array) -> jax.Array:
    """The cosine of every row of `[N, d]` with every row of `[M, d]`, as `[N, M]`."""
    return exact_product(unit(a), unit(b).T)


def exact_product(a: ArrayLike, b: ArrayLike) -> jax.Array:
    """`a @ b` in full float32, for a product that decides a class, a cluster or a neighbour.

    By default a GPU rounds the operands to 11 significant bits, and a TPU to 8. They are
    `fenced`, or XLA would concatenate those of two products that share one.
    """
    return jnp.matmul(*fenced((a, b)), precision="highest")


def fenced(arrays: T) -> T:
    """Returns the arrays behind an optimisation barrier, which also holds for their gradients.

    XLA's GPU compiler can fuse a concatenation with a reduction over rows, such as a softmax, into
    one Triton kernel. In JAX 0.10 and 0.11 some such kernels fail to compile (jax-ml/jax#39157),
    and others give wrong values (jax-ml/jax#40588). So does a matrix product fail that is fused
    with a transposition and a reshape. `benchmarks/accelerators/compile_check.py` looks for both.
    """
    return jax.lax.optimization_barrier(arrays)


def join(parts: Sequence[jax.Array], axis: int = 0) -> jax.Array:
    """Concatenates arrays, with the inputs and the result `fenced` against fusion."""
    return fenced(jnp.concatenate(fenced(list(parts)), axis))


def stack(parts: Sequence[jax.Array]) -> jax.Array:
    """Joins arrays of one shape along a new first axis."""
    return join([part[None] for part in parts])


def split(joined: jax.Array, lengths: Sequence[int]) -> list[jax.Array]:
    """Cuts rows into parts of these lengths. Its gradient is a concatenation, so it is `fenced`."""
    return fenced(list(jax.lax.split(fenced(joined), lengths)))
