"""How an OpenACL run's time and peak memory grow with ten times the images, classes or memory.

    python -m benchmarks.training.scaling

The backbone is tiny and the images are 16x16, so that the costs around the network show. Each case
has a process of its own, and is timed after a run that compiles.
"""

import multiprocessing
import resource
import tempfile
import time
from pathlib import Path

import jax
import numpy as np

from ocl_jax._heap import keep_freed_memory
from ocl_jax._keys import Purpose, key_for
from ocl_jax.configuration.blueprint import build_blueprint
from ocl_jax.training import loop, run

_TASKS = 8
# Images, classes and stored images.
_CASES = {
    "As it starts": (8000, 16, 800),
    "10 times the images": (80_000, 16, 800),
    "10 times the classes": (8000, 160, 800),
    "10 times the replay memory": (8000, 16, 8000),
}


def write_data(path: Path, images: int, classes: int) -> None:
    """Random training images, and a fifth as many to test on."""
    rng, arrays = np.random.default_rng(0), {}
    for part, count in {"train": images, "test": images // 5}.items():
        arrays[f"x_{part}"] = rng.integers(256, size=(count, 16, 16, 3), dtype=np.uint8)
        arrays[f"y_{part}"] = np.arange(count) % classes
    np.savez(path, **arrays)


def measure(folder: Path, classes: int, memory: int) -> tuple[float, float, float]:
    """A run's seconds, the last task's step time over the second's, and the peak bytes."""
    keep_freed_memory()
    config = {
        "data": {
            "name": "custom",
            "path": str(folder / "data.npz"),
            "num_tasks": _TASKS,
            "classes_per_task": classes // _TASKS,
        },
        "model": {"width": 4, "blocks": (1,), "strided_stem": True},
        "method": {"memory_size": memory, "num_proxies": classes},
    }
    blueprint = build_blueprint(config)
    method, tasks = blueprint.method, blueprint.scenario.tasks
    run(config, folder / "compiles", progress=False)
    started = time.perf_counter()
    run(config, folder / "timed", progress=False)
    seconds = time.perf_counter() - started

    state = method.init(key_for(0, Purpose.INIT), tasks[0].labeled.image_shape)
    starts = []
    for data in tasks:
        starts.append(state)
        state = loop.learn_task(method, state, data)
    times: dict[int, list[float]] = {1: [], -1: []}
    for index in [1, -1] * 5:
        state, started = jax.tree.map(jax.numpy.copy, starts[index]), time.perf_counter()
        for _ in loop.train(method, state, tasks[index], 0):
            pass
        times[index].append(time.perf_counter() - started)
    peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return seconds, float(np.median(times[-1]) / np.median(times[1])), peak


def main() -> None:
    """Prints a row for each case."""
    print("| Case | Run s | Peak GB | Last task's steps over the second's |\n|---|---|---|---|")
    for name, (images, classes, memory) in _CASES.items():
        with tempfile.TemporaryDirectory() as folder:
            write_data(Path(folder, "data.npz"), images, classes)
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                seconds, ratio, peak = pool.apply(measure, (Path(folder), classes, memory))
        print(f"| {name} | {seconds:.1f} | {peak / 1e9:.2f} | {ratio:.2f} |", flush=True)


if __name__ == "__main__":
    main()
