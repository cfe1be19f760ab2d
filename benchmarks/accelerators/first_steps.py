"""Takes a method's first steps as an accelerator does and as the CPU does, and compares them.

    python -m benchmarks.accelerators.first_steps openacl

Both sides start from the same weights, key and images, at the paper's size and at full precision,
so they differ only by rounding unless a compiler is wrong. Without an accelerator, the program that
is lowered for a GPU runs on the CPU, which checks our own code for it and not its compiler. It
prints JSON, and exits with 1 if the two disagree.
"""

import argparse
import functools
import json
import sys
from typing import Any

import jax
import numpy as np

from benchmarks.accelerators import cases
from ocl_jax.cli.process import prepare
from ocl_jax.configuration.blueprint import Blueprint
from ocl_jax.data import Batch, TaskData
from ocl_jax.methods import State
from ocl_jax.training import chunks, loop
from ocl_jax.training.results import machine

# Rounding flips a few ReLUs and signs of gradients, which the update feels more than the loss.
TOLERANCES = {"loss": 0.01, "update": 0.1}
MINIATURE = {"model.width": 4, "model.blocks": (1,)}

_STEPS = 2  # The second replays what the first has stored.
_RATE = np.float32(1e-3)


def differences(blueprint: Blueprint) -> dict[str, float]:
    """The relative differences of the steps' losses, and of the change of all weights."""
    method, key = blueprint.method, jax.random.key(0)
    data = blueprint.stages[-1]
    with jax.default_matmul_precision("highest"):
        with jax.default_device(jax.devices("cpu")[0]):
            init = jax.jit(method.init, static_argnums=1)
            state = jax.device_get(init(key, data.labeled.image_shape))
            phase = method.phases(state, data)[-1]
            inputs = _noise_like(loop.blank_inputs(phase.plan(np.random.default_rng(0))), data)
            arguments = jax.device_get((state, inputs, data.task))
            expected = jax.device_get(chunks.looped(phase.step, key, *arguments, _STEPS))
        found = jax.device_get(_as_an_accelerator(phase.step, key, *arguments))
    updates = (_weights(outcome[0]) - _weights(state) for outcome in (found, expected))
    losses = (outcome[1]["loss"] for outcome in (found, expected))
    return {"loss": _relative(*losses), "update": _relative(*updates)}


def _as_an_accelerator(step: chunks.Step, *arguments: Any) -> chunks.Outcome:
    if jax.default_backend() != "cpu":
        return chunks.queued(step, *jax.device_put(arguments), _STEPS)
    anywhere = [jax.export.DisabledSafetyCheck.platform()]
    steps = jax.jit(functools.partial(chunks.looped, step, count=_STEPS))
    program = jax.export.export(steps, platforms=["cuda"], disabled_checks=anywhere)(*arguments)
    # JAX 0.11 lowers a GPU's `cumsum` to a scan, which this pass of the CPU's compiler miscompiles.
    options = {"xla_disable_hlo_passes": "associative-scan-rewriter"}
    return jax.jit(program.call, compiler_options=options)(*arguments)


def _noise_like(inputs: chunks.Inputs, data: TaskData) -> chunks.Inputs:
    rng, classes = np.random.default_rng(0), np.flatnonzero(data.task.current).astype(np.int32)

    def noise(batch: Batch) -> Batch:
        rows = _STEPS, batch.mask.shape[1]
        images = rng.integers(256, size=(*rows, *batch.images.shape[2:]), dtype=np.uint8)
        return Batch(images, rng.choice(classes, rows), np.ones(rows, bool))

    return {name: noise(batch) for name, batch in inputs[0].items()}, np.full(_STEPS, _RATE)


def _weights(state: State) -> np.ndarray:
    return np.concatenate([np.ravel(x) for x in jax.tree.leaves(state.params)])


def _relative(found: np.ndarray, expected: np.ndarray) -> float:
    return float(f"{np.linalg.norm(found - expected) / np.linalg.norm(expected):.2g}")


def main() -> None:
    """Compares one case."""
    specs = cases.METHOD_CASES | cases.VARIANT_CASES
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("case", choices=specs, metavar="CASE", help=", ".join(specs))
    parser.add_argument("--miniature", action="store_true", help="with a tiny network")
    arguments = parser.parse_args()
    prepare()
    blueprint = cases.experiment(specs[arguments.case], MINIATURE if arguments.miniature else {})
    found = differences(blueprint)
    agrees = all(found[name] <= most for name, most in TOLERANCES.items())
    outcome = vars(arguments) | {"relative_differences": found, "agrees": agrees}
    print(json.dumps(outcome | machine(), indent=1))
    sys.exit(not agrees)


if __name__ == "__main__":
    main()
