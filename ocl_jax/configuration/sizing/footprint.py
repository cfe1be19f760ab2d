"""What a traced JAX program needs, from its shapes alone. Nothing is compiled or allocated."""

import collections
import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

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


@dataclasses.dataclass(eq=False)
class _Array:
    size: int


class _Operation(NamedTuple):
    equation: core.JaxprEqn
    operands: list[_Array]
    results: list[_Array]


def footprint(program: core.Jaxpr) -> Footprint:
    """Follows each array of a program from where it is made to where it is last used."""
    operations: list[_Operation] = []
    _inline(program, [], operations)
    last_use = {x: i for i, operation in enumerate(operations) for x in operation.operands}
    products = (each for each in operations if each.equation.primitive.name in _PRODUCTS)
    held = {x for product in products for x in (*product.operands, *product.results)}
    freed: collections.Counter[int] = collections.Counter()
    live = peak = largest = operands = 0
    rounds = 1
    for index, (eqn, _, results) in enumerate(operations):
        for x in results:
            largest = max(largest, x.size)
            if x in held:
                live += x.size
                freed[last_use.get(x, index)] += x.size
        peak, operands = max(peak, live), operands + len(eqn.invars)
        for inner in map(footprint, core.jaxprs_in_params(eqn.params)):
            peak, largest = max(peak, live + inner.peak_bytes), max(largest, inner.largest_bytes)
            rounds = max(rounds, inner.rounds * eqn.params.get("length", 1))
            operands += inner.operands
        live -= freed.pop(index, 0)
    return Footprint(peak, largest, rounds, operands)


def _inline(program: core.Jaxpr, arguments: list[_Array], found: list[_Operation]) -> list[_Array]:
    """Adds a program's operations to `found`, with those of its calls. Returns its results."""
    arrays = dict(zip(program.invars, arguments, strict=False))

    def read(variables: Sequence[Any]) -> list[_Array]:
        outside = _Array(0)
        return [
            outside if isinstance(v, core.Literal) else arrays.get(v, outside) for v in variables
        ]

    for eqn in program.eqns:
        if eqn.primitive.name == "jit":
            results = _inline(eqn.params["jaxpr"].jaxpr, read(eqn.invars), found)
        elif choices := eqn.params.get("branches_platforms"):
            own = (not names or jax.default_backend() in names for names in choices)
            branch = next(
                itertools.compress(eqn.params["branches"], own), eqn.params["branches"][0]
            )
            results = _inline(branch.jaxpr, read(eqn.invars[1:]), found)
        else:
            results = [_Array(array_bytes(v.aval)) for v in eqn.outvars]
            found.append(_Operation(eqn, read(eqn.invars), results))
        arrays.update(zip(eqn.outvars, results, strict=True))
    return read(program.outvars)


def array_bytes(tree: Any) -> int:
    """The size of a tree of arrays, or of their shapes and types."""
    arrays = (x for x in jax.tree.leaves(tree) if hasattr(x, "dtype"))
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in arrays)
