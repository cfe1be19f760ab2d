"""Feeds damaged files to the parsers that this project wrote itself.

    python -m benchmarks.data.fuzz [--seconds 120] [--seed 0] [TARGET ...]
    python -m benchmarks.data.fuzz TARGET --seed 0 --case 123

A file must load, or be refused with a `UserError` of one line. Any other exception, a crash, a
case that takes 5 seconds and one that asks for 300 MB are findings, and make the exit status 1.
A case depends only on its target, seed and number; the second command repeats one. Needs Linux
and the `test` extra.
"""

import argparse
import itertools
import logging
import multiprocessing
import os
import random
import resource
import signal
import sys
import tempfile
import time
import traceback
import warnings
from collections.abc import Iterator, MutableSequence, Sequence
from pathlib import Path

import psutil

from benchmarks.data.fuzz_mutations import mutate
from benchmarks.data.fuzz_targets import TARGETS, Sample
from ocl_jax.errors import UserError, describe

SECONDS_A_CASE = 5
SPARE_BYTES = 300 * 2**20
CASE, LOADED, FINDINGS = range(3)


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """An exception, and those that led to it."""
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def attempt(samples: Sequence[Sample], originals: Sequence[bytes], seed: str) -> bool:
    """Damages one sample and reads it. Returns whether it loaded, and raises at a finding."""
    rng = random.Random(seed)
    index = rng.randrange(len(samples))
    path, read = samples[index]
    path.write_bytes(mutate(rng, path.name, originals[index]))
    try:
        read()
    except UserError as error:
        if any(isinstance(cause, MemoryError) for cause in causes(error)):
            raise MemoryError(str(error)) from error
        if len(str(error).splitlines()) != 1 or len(str(error)) > 4000:
            raise AssertionError(f"not one short line: {str(error)[:150]!r}") from error
        return False
    finally:
        path.write_bytes(originals[index])
    return True


def work(
    name: str, given: argparse.Namespace, folder: Path, seconds: float, counts: MutableSequence[int]
) -> None:
    """Runs cases from `counts[CASE]` on, in a process that a case may kill."""
    os.environ["OCL_JAX_CACHE"] = str(folder / "cache")
    os.chdir(folder)
    logging.disable()
    warnings.simplefilter("ignore")
    samples, seen = list(TARGETS[name](folder / "data")), set()
    originals = [path.read_bytes() for path, _ in samples]
    for _, read in samples:
        read()  # Each sample is sound, and what it imports is not counted against a case.
    limit = psutil.Process().memory_info().data + SPARE_BYTES
    resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
    end, counts[CASE] = time.monotonic() + seconds, abs(counts[CASE])
    for case in itertools.count(counts[CASE]):
        counts[CASE] = case
        signal.alarm(SECONDS_A_CASE)
        try:
            counts[LOADED] += attempt(samples, originals, f"{name} {given.seed} {case}")
        except BaseException as error:  # A panic in Rust is no `Exception`.
            counts[FINDINGS] += 1
            frames = traceback.extract_tb((error.__cause__ or error).__traceback__)
            ours = [frame for frame in frames if "ocl_jax" in frame.filename] or frames
            kind = f"{type(error).__name__} at {Path(ours[-1].filename).name}:{ours[-1].lineno}"
            if given.case:
                traceback.print_exc()
            elif kind not in seen:
                print(f"{name} --case {case}: {kind}: {describe(error)}", flush=True)
            seen.add(kind)
        signal.alarm(0)
        if given.case or time.monotonic() > end:
            return


def fuzz(name: str, given: argparse.Namespace) -> int:
    """Runs one target, going on after each crash, and returns the number of findings."""
    context = multiprocessing.get_context("fork")
    counts = context.RawArray("q", [(given.case or 1) - 1, 0, 0])
    end = time.monotonic() + given.seconds
    while True:
        counts[CASE] = -counts[CASE] - 1  # Negative until the samples are ready.
        with tempfile.TemporaryDirectory() as folder:
            arguments = name, given, Path(folder), end - time.monotonic(), counts
            worker = context.Process(target=work, args=arguments)
            worker.start()
            worker.join()
        if counts[CASE] < 0:
            sys.exit(f"{name}: an undamaged sample was not read")
        if worker.exitcode:
            counts[FINDINGS] += 1
            fate = "hang" if worker.exitcode == -signal.SIGALRM else f"exit {worker.exitcode}"
            print(f"{name} --case {counts[CASE]}: {fate}", flush=True)
        if given.case or time.monotonic() > end or not worker.exitcode:
            break
    cases, loaded, findings = counts
    print(f"{name}: up to case {cases:,}; {loaded:,} loaded, {findings:,} findings", flush=True)
    return findings


def main() -> None:
    """Runs each target in turn."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("targets", nargs="*", help=f"any of {', '.join(TARGETS)} (all)")
    parser.add_argument("--seconds", type=float, default=120, help="for each target")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--case", type=int, help="run only this one, with its traceback")
    given = parser.parse_args()
    if unknown := set(given.targets) - set(TARGETS):
        parser.error(f"there is no target {unknown.pop()}")
    sys.exit(sum(fuzz(name, given) for name in given.targets or TARGETS) > 0)


if __name__ == "__main__":
    main()
