"""Times a few steps of a paper-scale config, on a machine that could not finish its run.

    python -m benchmarks.training.paper_steps --config=configs/rcil_qud.py:cifar10 --steps=2

It takes `ocl-jax train`'s flags. The steps are the second task's, with all their batches. The first
task is not trained, and its query sees only as much of the pool as it takes.
"""

import dataclasses
import resource
import sys
import time

import jax
import numpy as np
from absl import flags as absl_flags

from ocl_jax._keys import Purpose, key_for
from ocl_jax.cli.process import prepare
from ocl_jax.configuration import flags
from ocl_jax.configuration.blueprint import build_blueprint
from ocl_jax.training import loop


def main() -> None:
    """Prints each step's losses and time, then the peak memory."""
    prepare()
    values = absl_flags.FlagValues()
    steps = absl_flags.DEFINE_integer("steps", 3, "Steps to take.", flag_values=values)
    blueprint = build_blueprint(flags.parse(sys.argv[1:], values))
    method, (first, second, *_) = blueprint.method, blueprint.scenario.tasks
    key = key_for(0, Purpose.INIT)
    state = jax.jit(method.init, static_argnums=1)(key, first.labeled.image_shape)
    print(f"{sum(x.size for x in jax.tree.leaves(state.params)):,} parameters")

    labels, classes = first.labeled.labels, np.flatnonzero(first.task.current)
    anchors = np.concatenate(
        [np.flatnonzero(labels == c)[: method.memory_per_class] for c in classes]
    )
    pool = first.pool.select(slice(len(classes) * method.queried_per_class))
    first = dataclasses.replace(first, labeled=first.labeled.select(anchors), pool=pool)
    state, _ = method.begin_task(key, method.end_task(key, state, first), second)

    started, done = time.perf_counter(), 0
    for chunk in loop.train(method, state, second, 0):
        seconds = (time.perf_counter() - started) / (chunk.steps_done - done)
        losses = ", ".join(f"{name} {x[-1]:.3f}" for name, x in chunk.scalars.items())
        note = "" if done else " with compilation"
        print(f"step {chunk.steps_done}: {seconds:.3g} s{note}; {losses}", flush=True)
        started, done = time.perf_counter(), chunk.steps_done
        if done >= steps.value:
            break
    print(f"peak memory {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9:.1f} GB")


if __name__ == "__main__":
    main()
