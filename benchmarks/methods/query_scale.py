"""The query's time and peak memory, on memory-mapped pools of up to ImageNet's size.

    python -m benchmarks.methods.query_scale

It writes 3.9 GB of random 32x32 images to a temporary folder. Each size is queried in a process of
its own, with the paper's 1,000 anchors that take 50 images each, and a tiny backbone.
"""

import argparse
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax
import numpy as np

from ocl_jax._heap import keep_freed_memory
from ocl_jax.data import ImageSet, Task, TaskData
from ocl_jax.methods import CILQUD
from ocl_jax.models import ResNet

SHAPE = (32, 32, 3)
IMAGENET = 1_281_167


def measure(path: Path, size: int) -> None:
    """Queries the first `size` images of a file, after a smaller query that compiles."""
    keep_freed_memory()
    rng, key = np.random.default_rng(0), jax.random.key(0)
    images = ImageSet.of(np.memmap(path, np.uint8, "r", shape=(size, *SHAPE)))
    pool = images.select(rng.permutation(size))
    labeled = ImageSet.of(
        rng.integers(256, size=(1000, *SHAPE), dtype=np.uint8), np.arange(1000) % 10
    )
    backbone, wanted = ResNet(8, (1,), large_stem=True), min(size, 50_000)
    method = CILQUD(num_classes=10, num_tasks=1, backbone=backbone, queried_per_class=wanted // 10)
    task = Task.at(0, np.zeros(10))
    state = method.store(key, method.init(key, SHAPE), TaskData(task, labeled, pool, pool, 0))
    for part in (images.select(slice(wanted)), pool):
        started = time.perf_counter()
        found, _ = method.run_query(key, state, TaskData(task, labeled, part, part, 0))
        distinct = len(np.unique(found.rows))
        seconds = time.perf_counter() - started
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    print(f"{size:>10,}{distinct:>10,}{seconds:>9.1f}{1e6 * seconds / size:>13.0f}{peak:>9.2f}")


def main() -> None:
    """Measures a tenth of the pool, and all of it."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--images", type=int, default=IMAGENET, help="in the larger pool")
    parser.add_argument("--file", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.file:
        measure(arguments.file, arguments.images)
        return
    with tempfile.TemporaryDirectory() as folder:
        path, rng = Path(folder, "pool"), np.random.default_rng(0)
        with path.open("wb") as file:
            for _ in range(0, arguments.images, 10_000):
                file.write(rng.bytes(10_000 * int(np.prod(SHAPE))))
        print(
            f"{'Pool':>10}{'Fetched':>10}{'Seconds':>9}{'us an image':>13}{'Peak GB':>9}",
            flush=True,
        )
        for size in (arguments.images // 10, arguments.images):
            subprocess.run(
                [sys.executable, __file__, f"--file={path}", f"--images={size}"], check=True
            )


if __name__ == "__main__":
    main()
