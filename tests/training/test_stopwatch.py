"""A run's `seconds`, on a clock that the test moves."""

import jax
import numpy as np

from ocl_jax.training import stopwatch


def test_nested_tracing_counts_once_and_a_compiled_program_not_at_all(monkeypatch):
    clock, seconds = np.zeros(2), {"total": 100}
    monkeypatch.setattr(stopwatch, "_now", clock.copy)

    @jax.jit
    def inner(x):
        clock[:] += (1, 2)
        return x + 1

    @jax.jit
    def outer(x):
        clock[:] += (3, 6)
        return inner(x)

    watch = stopwatch.Stopwatch(seconds)
    with watch.running():
        for kind in ("training", "evaluation"):
            outer(1.0)
            clock += (10, 10)
            watch.charge(kind)
    assert seconds == {
        **{"total": 124, "training": 14, "evaluation": 10, "cpu": 28},
        **{"compilation": 4, "compilation_cpu": 8, "compilation_in_training": 4},
    }
