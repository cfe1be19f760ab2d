"""Times ocl_jax beside its PyTorch twin, in turns, and prints a Markdown table.

    pip install -e ".[benchmark]" && python -m benchmarks.training.speed

Each side of each case has a process of its own, with the same allocator settings, and only one
works at a time. With a GPU the twin runs both eager and compiled, and the ratio is to the faster.
"""

import argparse
import contextlib
import multiprocessing
import os
import resource
import sys
import time
from multiprocessing.connection import Connection

import jax
import numpy as np
import torch

from benchmarks.machine import processor
from benchmarks.training.speed_cases import CASES, Case
from benchmarks.training.twin.network import Backend
from ocl_jax._heap import keep_freed_memory

_OURS = "ocl_jax"


def serve(case: Case, side: str, pipe: Connection) -> None:
    """Answers each request with a round's seconds, the peak bytes so far, and the round's value."""
    keep_freed_memory()
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    jax.config.update("jax_platforms", "cuda" if case.gpu and side == _OURS else "cpu")
    backend = Backend("cuda" if case.gpu else "cpu", side == "compiled", case.bfloat16)
    if case.gpu and side != _OURS:
        torch.set_default_device("cuda")
        torch.set_float32_matmul_precision("high")  # TF32, which is JAX's default too.
        torch.backends.cudnn.benchmark = True
    work, at_start = None, _host_peak()
    while pipe.recv():
        started = time.perf_counter()
        work = work or (case.ours() if side == _OURS else case.theirs(backend))
        value = work()
        seconds, peak = time.perf_counter() - started, _host_peak() - at_start
        if case.gpu and side == _OURS:
            peak = jax.devices()[0].memory_stats()["peak_bytes_in_use"]
        elif case.gpu:
            peak = torch.cuda.max_memory_allocated()
        pipe.send((seconds, peak, value if isinstance(value, float) else None))


def _host_peak() -> int:
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def matrix_rate(gpu: bool, bfloat16: bool) -> float:
    """The best FLOP/s of a large matrix product, in either library."""
    size, dtype = (8192, "bfloat16" if bfloat16 else "float32") if gpu else (2048, "float32")
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    torch.set_float32_matmul_precision("high" if gpu else "highest")
    a = jax.numpy.ones((size, size), dtype)
    b = torch.ones(size, size, dtype=getattr(torch, dtype), device="cuda" if gpu else "cpu")
    best = np.inf
    for product in [lambda: (a @ a).block_until_ready(), lambda: (b @ b)[0, 0].item()] * 8:
        started = time.perf_counter()
        product()
        best = min(best, time.perf_counter() - started)
    return 2 * size**3 / best


def start(
    case: Case,
    compiled: bool,
    context: multiprocessing.context.BaseContext,
    stack: contextlib.ExitStack,
) -> dict[str, Connection]:
    """Starts a process for each side, which lasts as long as `stack`."""
    pipes = {}
    for side in (_OURS, "eager", "compiled") if compiled else (_OURS, "eager"):
        pipes[side], far_end = context.Pipe()
        process = context.Process(target=serve, args=(case, side, far_end))
        process.start()
        stack.callback(process.terminate)
        far_end.close()
    return pipes


def begin_at_once(pipes: list[Connection]) -> None:
    """Waits until each side has done its first round, and leaves the answers in the pipes."""
    for pipe in pipes:
        pipe.send(True)
    for pipe in pipes:
        pipe.poll(None)


def measure(name: str, case: Case, pipes: dict[str, Connection], rate: float) -> None:
    """Prints a row for each side."""
    answers = {side: [] for side in pipes}
    for number in range(1 + case.rounds):
        for side, pipe in pipes.items():
            # An eager run has nothing to compile, and is too long to do twice.
            if number and side == "eager" and case.rounds == 1:
                answers[side].append(answers[side][0])
                continue
            if not pipe.poll():
                pipe.send(True)
            answers[side].append(pipe.recv())
    times = {side: np.array([answer[0] for answer in rows]) for side, rows in answers.items()}
    medians = {side: np.median(seconds[1:]) for side, seconds in times.items()}
    fastest_twin = min(median for side, median in medians.items() if side != _OURS)
    for side, seconds in times.items():
        low, median, high = 1000 * np.quantile(seconds[1:], [0, 0.5, 1]) / case.units
        cells = [
            f"`{name}`" if side == _OURS else "",
            side,
            f"{median:,.{0 if median > 30 else 2}f}",
            f"{low / median - 1:+.0%} to {high / median - 1:+.0%}" if case.rounds > 1 else "",
            f"**{medians[side] / fastest_twin:.2f}**" if side == _OURS else "",
            f"{max(seconds[0] - medians[side], 0):.1f}",
            f"{answers[side][-1][1] / 1e9:.2f}",
            f"{1000 * case.flops / median / rate:.0%}",
        ]
        if name == "run":
            cells[1] += f", accuracy {answers[side][-1][2]:.1f}"
        print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    """Measures the cases that are named, or all."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cases", nargs="+", choices=list(CASES), default=list(CASES))
    parser.add_argument("--data", default="", help="your CIFAR-100, in place of a download")
    parser.add_argument("--bfloat16", action="store_true", help="on both sides")
    parser.add_argument("--eager", action="store_true", help="leave out the compiled twin")
    parser.add_argument(
        "--together", action="store_true", help="compile all sides at once, and time them in turns"
    )
    arguments = parser.parse_args()
    if arguments.together and "run" in arguments.cases:
        parser.error("--together cannot time the case 'run'; name the others with --cases")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["benchmarks.training.speed_cases"])
    gpu, started = torch.cuda.is_available(), time.perf_counter()
    with context.Pool(1) as pool:
        rate = pool.apply(matrix_rate, (gpu, arguments.bfloat16))
    hardware = torch.cuda.get_device_name() if gpu else processor()
    print(
        f"JAX {jax.__version__}, PyTorch {torch.__version__}, {hardware}: {rate / 1e9:,.0f} GFLOP/s"
    )
    print(
        "\n| Case | Side | Median ms | Spread | Ratio | Start-up s | Peak GB | Share of that rate |"
    )
    print("|---|---|---|---|---|---|---|---|")
    cases = {name: CASES[name](gpu, arguments.bfloat16, arguments.data) for name in arguments.cases}
    failed = []
    for group in [cases] if arguments.together else [[name] for name in cases]:
        with contextlib.ExitStack() as stack:
            sides = {
                name: start(cases[name], gpu and not arguments.eager, context, stack)
                for name in group
            }
            if arguments.together:
                begin_at_once([pipe for pipes in sides.values() for pipe in pipes.values()])
            for name, pipes in sides.items():
                try:
                    measure(name, cases[name], pipes, rate)
                except (EOFError, ConnectionError):
                    failed.append(name)
    print(f"\nThe pass took {(time.perf_counter() - started) / 60:.1f} minutes.")
    if arguments.together:
        print("All sides started at once, so their start-up times include sharing the machine.")
    if failed:
        sys.exit(f"error: a side of {', '.join(failed)} failed")


if __name__ == "__main__":
    main()
