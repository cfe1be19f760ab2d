"""Checks an OpenACL step against its PyTorch twin, then times the two in turns, on the CPU.

    pip install -e ".[benchmark]" && python benchmarks/openacl_step.py

The step is that of CIFAR-100, Task-IL, 50% labels, on random images. Both sides run in one
process, so they have the same allocator settings. Exits with 1 if they disagree.
"""

import argparse
import dataclasses
import sys
import time

import jax
import numpy as np
import torch
import torch_twin

from ocl_jax.cli.process import keep_freed_memory
from ocl_jax.data import Batch, ImageSet, Task, TaskData
from ocl_jax.methods import OpenACL, State
from ocl_jax.training import learn_task

_SIZES = {"num_classes": 80, "num_tasks": 16}
_LABELED, _UNLABELED = 10, 15
# For the loss and the gradients. In float32, rounding puts a few units on the other side of a ReLU,
# which changes their gradient outright; float64 weights show that nothing else differs.
_TOLERANCES = {"float32": (1e-4, 5e-2), "float64": (1e-5, 1e-4)}


def make_task(steps: int) -> TaskData:
    """The first task, which has no proxy adaptation, so that only its steps take time."""
    rng = np.random.default_rng(0)

    def images(count: int) -> np.ndarray:
        coarse = rng.integers(0, 192, (count, 4, 4, 3)).repeat(8, 1).repeat(8, 2)
        return (coarse + rng.integers(0, 64, coarse.shape)).astype(np.uint8)

    labeled = ImageSet.of(images(steps * _LABELED), rng.integers(0, 5, steps * _LABELED))
    pool = ImageSet.of(images(steps * _UNLABELED))
    return TaskData(Task.at(0, np.arange(80) // 5), labeled, pool, pool, _UNLABELED / _LABELED)


def differences(state: State, dtype: str) -> tuple[float, float]:
    """The relative differences from the twin in the loss, and in the worst tensor's gradient."""
    data = make_task(2)
    labeled, replayed = data.labeled.batches(_LABELED)
    replayed = replayed.replace(labels=replayed.labels + 5)

    class Observed(OpenACL):
        """Replays a given batch, and keeps the views that it drew for the twin."""

        def replay(self, key: jax.Array, state: State, task: Task) -> Batch:
            return replayed

        def forward(self, state: State, pixels: jax.Array, mask: jax.Array) -> tuple:
            return super().forward(state.replace(extras=state.extras | {"x": pixels}), pixels, mask)

    method = Observed(**_SIZES)
    batches = {"labeled": labeled, "unlabeled": next(data.pool.batches(_UNLABELED))}
    with jax.enable_x64(dtype == "float64"):
        wide = state.replace(params=jax.tree.map(lambda x: x.astype(dtype), state.params))
        grads, after, scalars = jax.jit(method.gradient, static_argnums=0)(
            method.loss, jax.random.key(0), wide, batches, data.task
        )
    twin = torch_twin.Twin(method, state.params)
    twin.network.to(getattr(torch, dtype))
    pixels = torch.tensor(np.asarray(after.extras["x"], dtype)).permute(0, 3, 1, 2)
    loss = twin.loss(pixels, *(torch.tensor(b.labels).long() for b in (labeled, replayed)))
    loss.backward()
    ours = torch_twin.from_flax(grads)
    errors = [(ours[k] - p.grad).norm() / p.grad.norm() for k, p in twin.network.named_parameters()]
    return abs(float(scalars["loss"]) / loss.item() - 1), float(max(errors))


@dataclasses.dataclass
class Timer:
    """Runs the same steps through our training loop and through the twin."""

    method: OpenACL
    state: State
    twin: torch_twin.Twin
    data: TaskData

    def ours(self) -> None:
        """Everything that a run does for these steps, host work included."""
        self.state = jax.block_until_ready(learn_task(self.method, self.state, self.data))

    def theirs(self) -> None:
        """The twin's steps."""
        streams = self.data.labeled.batches(_LABELED), self.data.pool.batches(_UNLABELED)
        for labeled, unlabeled in zip(*streams, strict=True):
            arrays = labeled.images, labeled.labels.astype(np.int64), unlabeled.images
            self.twin.step(*map(torch.from_numpy, arrays))


def main() -> int:
    """Prints the differences, then each side's median and range, and the ratio."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--steps", type=int, default=10, help="steps in a round")
    arguments = parser.parse_args()
    keep_freed_memory()
    jax.config.update("jax_platforms", "cpu")
    print(f"JAX {jax.__version__}, PyTorch {torch.__version__}, {torch.get_num_threads()} threads")

    method = OpenACL(**_SIZES)
    state = jax.jit(method.init, static_argnums=1)(jax.random.key(0), (32, 32, 3))
    agree = True
    for dtype, tolerances in _TOLERANCES.items():
        errors = differences(state, dtype)
        print(f"Relative difference in {dtype}: loss {errors[0]:.1e}, gradient {errors[1]:.1e}")
        agree &= bool(np.less(errors, tolerances).all())

    timer = Timer(method, state, torch_twin.Twin(method, state.params), make_task(arguments.steps))
    sides = {"ocl_jax": timer.ours, "PyTorch": timer.theirs}
    seconds: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(1 + arguments.rounds):
        for name, side in sides.items():
            started = time.perf_counter()
            side()
            seconds[name].append(time.perf_counter() - started)
    medians = []
    for name, (first, *rounds) in seconds.items():
        low, median, high = 1000 * np.quantile(rounds, [0, 0.5, 1]) / arguments.steps
        print(f"{name}: {median:.0f} ms a step ({low:.0f} to {high:.0f}); warm-up {first:.0f} s")
        medians.append(median)
    print(f"Ratio: {medians[0] / medians[1]:.2f}")
    return int(not agree)


if __name__ == "__main__":
    sys.exit(main())
