"""Checks the arguments of the public array functions.

Shapes, types and concrete values are checked while tracing, and raise `ValueError`. A traced value
cannot raise, and `cosine_kmeans` and `offer` trace all of theirs. Bad values then do this:

- A temperature, scale, `epsilon`, step size, share, or number of steps or rounds gives NaN.
- A real row's label outside 0 to C - 1 gives NaN, also outside `jit`. The contrastive losses only
  compare labels, so any number is a class there.
- A real row's label that its `class_mask` leaves out gives a loss near 1e9 / N, or NaN if no class
  is left.
- Pixels outside [0, 1] give NaN in `random_view`. An attack moves them by `epsilon` at most.
- A NaN gradient in an attack leaves its pixel where it is.
- In a mask of numbers, all but 0 is true.
- A quota is clipped to 0 to k, and a fraction is rounded up.
- A row for a ring that does not exist, or with an integer too large for the memory, is not stored.
- NaN features get the cluster or the vote -1, and a query never takes their row.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

# How far rounding may take a pixel outside [0, 1].
_ROUNDING = 1e-5

# An axis is given by its size, or by a letter if any size will do.
Shape = tuple[int | str, ...]


def shape(name: str, x: Any, *allowed: Shape) -> tuple[int, ...]:
    """Returns the shape of `x`, which must be one of those allowed."""
    actual = tuple(np.shape(x))
    for sizes in allowed:
        pairs = zip(sizes, actual, strict=False)
        if len(sizes) == len(actual) and all(isinstance(a, str) or a == b for a, b in pairs):
            return actual
    wanted = dict.fromkeys(f"[{', '.join(map(str, sizes))}]" for sizes in allowed)
    raise ValueError(f"{name} must have shape {' or '.join(wanted)}, not {actual}")


def integers(name: str, x: Any, *sizes: int | str) -> jax.Array:
    """Returns integers of this shape as int32, so that no arithmetic on them wraps around."""
    shape(name, x, sizes)
    if isinstance(x, np.ndarray) and x.dtype.kind in "iu":
        within(name, x, -(2**31), 2**31 - 1)
    x = jnp.asarray(x)
    if jnp.issubdtype(x.dtype, jnp.inexact):
        raise ValueError(f"{name} must be integers, not {x.dtype}")
    return x.astype(jnp.int32)


def labels(name: str, x: Any, size: int) -> jax.Array:
    """Returns labels as int32; whole floats will do. A traced fraction becomes -1, or no class."""
    if jnp.issubdtype(jnp.asarray(x).dtype, jnp.floating):
        x = jnp.asarray(_require(name, x, lambda x: x % 1 == 0, "be integers"))
        x = jnp.where(jnp.isnan(x), -1, x).astype(jnp.int32)
    return integers(name, x, size)


def mask(name: str, x: Any, *allowed: Shape) -> jax.Array:
    """Returns a mask as booleans; without one, all true in the first of the allowed shapes."""
    if x is None:
        return jnp.ones(allowed[0], bool)
    shape(name, x, *allowed)
    is_known = not any(map(_is_traced, jax.tree.leaves(x)))
    if is_known and getattr(x, "dtype", None) != np.bool_ and not np.isin(x, (0, 1)).all():
        raise ValueError(f"{name} must hold true and false, not weights or indices")
    return jnp.asarray(x, bool)


def column_mask(name: str, x: Any, table: tuple[int, ...]) -> jax.Array:
    """Returns a mask of a table's columns: one for all rows, or one for each."""
    return mask(name, x, table[-1:], table, (1, table[-1]), ())


def count(name: str, value: Any, low: int) -> None:
    """Refuses a size that is too small, is no integer, or is traced."""
    if _is_traced(value):
        raise ValueError(f"{name} sets a shape, so it must be static under jit")
    if np.shape(value) or np.asarray(value).dtype.kind not in "iu" or value < low:
        raise ValueError(f"{name} must be an integer of at least {low}, not {value!r}")


def within(name: str, value: Any, low: float, high: float = math.inf, example: str = "") -> Any:
    """Returns a value from `low` to `high` as it is."""
    rule = f"lie in [{low}, {high}]" if high < math.inf else f"be at least {low}"
    return _require(
        name, value, lambda x: (x >= low) & (x <= high), rule + (example and f", such as {example}")
    )


def share(name: str, value: Any) -> Any:
    """Returns one number in [0, 1] as it is."""
    shape(name, value, (), (1,))
    return within(name, value, 0, 1)


def positive(name: str, value: Any) -> Any:
    """Returns one finite number above 0 as it is."""
    shape(name, value, (), (1,))
    return _require(name, value, lambda x: (x > 0) & (x < math.inf), "be positive and finite")


def pixels(images: Any) -> jax.Array:
    """Refuses all but floats in [0, 1]. Traced images are the caller's to test with `is_pixel`."""
    if not _is_traced(images):
        with jax.ensure_compile_time_eval():
            images = jnp.asarray(images)
            if jnp.issubdtype(images.dtype, jnp.floating) and not is_pixel(images).all():
                low, high = float(images.min()), float(images.max())
                raise ValueError(f"images must be floats in [0, 1], not from {low:g} to {high:g}")
    if not jnp.issubdtype(images.dtype, jnp.floating):
        raise ValueError(f"images must be floats in [0, 1], not {images.dtype}")
    return images


def is_pixel(x: jax.Array) -> jax.Array:
    """Returns a mask of the entries of `x` that lie in [0, 1], but for rounding."""
    return (x >= -_ROUNDING) & (x <= 1 + _ROUNDING)


def nan_unless(valid: bool | jax.Array, x: Any) -> jax.Array:
    """Returns `x` with NaN where it is not valid, and with its gradient unchanged."""
    # A literal NaN would stop `jax.debug_nans` on valid input too.
    one = jnp.asarray(valid, jnp.result_type(x, 1.0))
    return x + (one / one - 1)


def _require(name: str, value: Any, test: Any, rule: str) -> Any:
    if _is_traced(value):
        return nan_unless(test(value), value)
    values = np.asarray(value)
    if not test(values).all():
        raise ValueError(f"{name} must {rule}, not {values[~test(values)][0]}")
    return value


def _is_traced(x: Any) -> bool:
    return isinstance(x, jax.core.Tracer)
