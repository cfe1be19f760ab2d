"""Two limits of XLA on a CPU, each in the smallest program that shows it.

python -m benchmarks.training.xla_limits
"""

import time
from collections.abc import Callable

import jax
import numpy as np

from benchmarks.machine import processor

_KERNELS, _CALLS = 50, 100


def seconds(work: Callable[[], object]) -> tuple[float, float]:
    """Returns the time that some work takes on the clock, and on all cores together."""
    clock, cores = time.perf_counter(), time.process_time()
    work()
    return time.perf_counter() - clock, time.process_time() - cores


def main() -> None:
    """Prints the cost of compiling a kernel, and how many cores two kinds of product use."""
    print(f"JAX {jax.__version__}, {processor()}\n")
    vectors = [np.ones(100 + i, np.float32) for i in range(_KERNELS)]
    jax.jit(lambda x: x + 1).lower(vectors[0]).compile()  # The first also starts the compiler.
    _, cores = seconds(jax.jit(lambda xs: [x * x + 1 for x in xs]).lower(vectors).compile)
    print(f"- Compiling `x * x + 1` for one more shape: {1000 * cores / _KERNELS:.0f} core-ms")
    product = jax.jit(jax.numpy.matmul)
    for shapes in [((69120, 20), (20, 20)), ((144, 480, 20), (144, 20, 20))]:
        a, b = (jax.numpy.ones(shape) for shape in shapes)
        product(a, b).block_until_ready()
        clock, cores = seconds(
            lambda a=a, b=b: [product(a, b).block_until_ready().shape for _ in range(_CALLS)]
        )
        each = f"{1000 * clock / _CALLS:.2f} ms on {cores / clock:.1f} cores"
        print(f"- The product of {shapes[0]} and {shapes[1]}: {each}")


if __name__ == "__main__":
    main()
