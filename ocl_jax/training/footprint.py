"""What a traced JAX program needs, from its shapes alone. Nothing is compiled or allocated."""

import collections
import dataclasses
import math
from typing import Any

import jax
from jax.extend import core

# The compiler fuses most other operations, so that their arrays may never exist.
_PRODUCTS = ("dot_general", "conv_general_dilated")


@dataclasses.dataclass(frozen=True)
class Footprint:
    """The needs of one call of a program, beyond its arguments.

    Attributes:
        peak_bytes: The most that the operands and results of its matrix products and convolutions
            take at one time. The compiled program holds other arrays too.
        largest_bytes: The size of its largest array of any kind.
        rounds: How often its innermost loop of known length runs.
        operands: The length of its text, which grows with a Python loop but not with a shape.
    """

    peak_bytes: int = 0
    largest_bytes: int = 0
    rounds: int = 1
    operands: int = 0


def footprint(program: core.Jaxpr) -> Footprint:
    """Follows each array of a program from where it is made to where it is last used."""
    last_use = {v: i for i, eqn in enumerate(program.eqns) for v in _variables(eqn.invars)}
    products = (eqn for eqn in program.eqns if eqn.primitive.name in _PRODUCTS)
    held = {v for eqn in products for v in _variables([*eqn.invars, *eqn.outvars])}
    freed: collections.Counter[int] = collections.Counter()
    live = peak = largest = operands = 0
    rounds = 1
    for index, eqn in enumerate(program.eqns):
        for v in eqn.outvars:
            largest = max(largest, size := array_bytes(v.aval))
            if v in held:
                live += size
                freed[last_use.get(v, index)] += size
        peak, operands = max(peak, live), operands + len(eqn.invars)
        for inner in map(footprint, core.jaxprs_in_params(eqn.params)):
            peak, largest = max(peak, live + inner.peak_bytes), max(largest, inner.largest_bytes)
            rounds = max(rounds, inner.rounds * eqn.params.get("length", 1))
            operands += inner.operands
        live -= freed.pop(index, 0)
    return Footprint(peak, largest, rounds, operands)


def array_bytes(tree: Any) -> int:
    """The size of a tree of arrays, or of their shapes and types."""
    arrays = (x for x in jax.tree.leaves(tree) if hasattr(x, "dtype"))
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in arrays)


def _variables(operands: list[Any]) -> list[core.Var]:
    return [v for v in operands if not isinstance(v, core.Literal)]
