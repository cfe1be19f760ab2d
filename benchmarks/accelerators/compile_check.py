"""Compiles every program for GPUs, and lowers it for a TPU, on a machine that has neither.

    .ci/compile_check --cases openacl --programs step

It prints each program's kernels, loops, collectives and memory. It fails if one does not compile,
calls back to the host, holds a fusion that may give wrong values, or needs over 16 GB.
`docs/accelerators.md` says what that does and does not prove.
"""

import argparse
import collections
import contextlib
import csv
import dataclasses
import hashlib
import itertools
import re
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from benchmarks.accelerators import gpu_compiler, programs
from benchmarks.accelerators.programs import Program
from ocl_jax import _files
from ocl_jax._backend import usable_cores
from ocl_jax.models.sharding import AXIS

MOST_MEGABYTES = 16_000

_IDENTITY = ("jax", "case", "precision", "target", "program")
_FIGURES = (*(field.name for field in dataclasses.fields(gpu_compiler.Counts)), "megabytes")
_COLUMNS = (*_IDENTITY, *_FIGURES, "outcome", "digest")
_CALLBACK = re.compile(r"\b(\w+_callback|debug_print)\[")

Row = dict[str, Any]


def lowered(case: str, precision: str, target: str, names: Sequence[str]) -> Iterator[Any]:
    """The name and the lowered form of each of a case's programs that is in `names`, or of all."""
    if case.startswith("model_folder") and target == "8xh100":
        return  # It uses one card.
    mesh = Mesh(np.array(gpu_compiler.cards("h100" if target == "tpu" else target)), (AXIS,))
    shared = jax.sharding.use_abstract_mesh(mesh.abstract_mesh)
    with shared if mesh.size > 1 else contextlib.nullcontext():
        for program in programs.of_case(case, precision == "bfloat16"):
            if not names or program.name.rstrip("0123456789 ") in names:
                yield program.name, _lower(program, mesh, target)


def _lower(program: Program, mesh: Mesh, target: str) -> jax.stages.Lowered | None:
    """None if it calls back to the host. That needs the CPU's backend, which a launch omits."""
    sharding = NamedSharding(mesh, PartitionSpec())
    if mesh.size == 1:
        sharding = None if target == "tpu" else jax.sharding.SingleDeviceSharding(mesh.devices[0])
    arguments = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), program.arguments
    )
    traced = jax.jit(program.function, donate_argnums=program.donated).trace(*arguments)
    if _CALLBACK.search(str(traced.jaxpr)):
        return None
    return traced.lower(lowering_platforms=("tpu" if target == "tpu" else "cuda",))


def judged(program: jax.stages.Lowered) -> Row:
    """A program's figures on a GPU, and its `outcome`: `ok`, or what is wrong."""
    try:
        compiled = program.compile()
    except jax.errors.JaxRuntimeError as error:
        return {"outcome": f"does not compile: {str(error).splitlines()[0][:120]}"}
    counts = gpu_compiler.count(compiled.as_text())
    row = dataclasses.asdict(counts) | {"megabytes": gpu_compiler.megabytes(compiled)}
    if counts.unsafe_fusions:
        return row | {"outcome": "holds a fusion that may give wrong values"}
    return row | {"outcome": "ok" if row["megabytes"] <= MOST_MEGABYTES else "needs over 16 GB"}


def check(arguments: argparse.Namespace, known: list[Row]) -> Iterator[Row]:
    """Yields a row for each program. One that is among the `known` is not compiled again."""
    figures: dict[str, Row | Future[Row]] = {
        row["digest"]: {name: row[name] for name in (*_FIGURES, "outcome")} for row in known
    }
    waiting: collections.deque[Row] = collections.deque()

    def finished() -> Row:
        row = waiting.popleft()
        found = figures[row["digest"]]
        return row | (found.result() if isinstance(found, Future) else found)

    settings = itertools.product(arguments.cases, arguments.precisions, arguments.targets)
    with ThreadPoolExecutor(arguments.jobs) as pool:
        for case, precision, target in settings:
            for name, program in lowered(case, precision, target, arguments.programs):
                text = f"{jax.__version__} {target} {program and program.as_text()}"
                digest = hashlib.sha256(text.encode()).hexdigest()[:12]
                if program is None or target == "tpu":
                    figures[digest] = {"outcome": "ok" if program else "calls back to the host"}
                elif digest not in figures:
                    figures[digest] = pool.submit(judged, program)
                identity = jax.__version__, case, precision, target, name
                waiting.append(dict(zip(_IDENTITY, identity, strict=True), digest=digest))
                while len(waiting) >= arguments.jobs:
                    yield finished()
        while waiting:
            yield finished()


def read(path: Path) -> list[Row]:
    """The rows of a file that `--out` wrote."""
    return list(csv.DictReader(path.read_text().splitlines()))


def _write(path: Path, rows: list[Row]) -> None:
    latest = {tuple(row[name] for name in _IDENTITY): row for row in rows}
    with _files.written_whole(path, "w", newline="") as stream:
        writer = csv.DictWriter(stream, _COLUMNS, lineterminator="\n")
        writer.writeheader()
        writer.writerows(row for _, row in sorted(latest.items()))


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name, choices in {
        "cases": programs.CASES,
        "precisions": ("float32", "bfloat16"),
        "targets": (*gpu_compiler.TARGETS, "tpu"),
    }.items():
        parser.add_argument(f"--{name}", nargs="+", choices=choices, default=choices)
    parser.add_argument("--programs", nargs="+", default=(), help="such as step or query (all)")
    parser.add_argument("--out", type=Path, help="a CSV file to add to, and to continue from")
    parser.add_argument("--jobs", type=int, default=usable_cores(), help="compilations at once")
    arguments = parser.parse_args()
    if arguments.jobs < 1:
        parser.error("--jobs must be at least 1")
    if arguments.out and (arguments.out.is_dir() or not arguments.out.parent.is_dir()):
        parser.error("--out must name a file, in a folder that exists")
    return arguments


def main() -> None:
    """Prints a Markdown table, and exits with 1 if any program fails."""
    arguments = _arguments()
    jax.config.update("jax_platforms", "cpu")
    try:
        gpu_compiler.cards("h100")
    except (NotImplementedError, RuntimeError) as error:
        sys.exit(f"error: XLA's GPU compiler is missing; .ci/compile_check fetches it ({error})")
    known = read(arguments.out) if arguments.out and arguments.out.exists() else []
    shown, rows = _COLUMNS[1:-1], []
    print(f"JAX {jax.__version__}\n\n| {' | '.join(shown)} |\n{'|---' * len(shown)}|")
    for row in check(arguments, known):
        rows.append(row)
        print(f"| {' | '.join(str(row.get(name, '')) for name in shown)} |", flush=True)
        if arguments.out:
            _write(arguments.out, known + rows)
    if not rows:
        sys.exit(f"error: these cases have no program named {', '.join(arguments.programs)}")
    if failed := sum(row["outcome"] != "ok" for row in rows):
        sys.exit(f"error: {failed} of {len(rows)} programs failed")


if __name__ == "__main__":
    main()
