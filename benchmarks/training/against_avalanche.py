"""Runs a method here and in Avalanche, in turns, on the same first tasks of CIFAR-100 in Class-IL.

    python -m venv .venv-avalanche && .venv-avalanche/bin/pip install avalanche-lib
    python -m benchmarks.training.against_avalanche --python .venv-avalanche/bin/python

Each run is a process of its own, with the same allocator settings. Ours starts with an empty
compile cache, which its later seeds reuse.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np
from absl import flags as absl_flags

from benchmarks.machine import processor
from benchmarks.processes import timed
from ocl_jax.configuration import flags
from ocl_jax.configuration.blueprint import build_blueprint
from ocl_jax.data.scenarios.scenario import evaluated, never_learned

# What Avalanche's methods do: one update a batch, at a constant rate, with a linear head.
_METHODS = {"er": [], "er_ace": ["--config.method.cosine_head=False"], "der++": []}
_PROTOCOL = [
    "--config.method.learning_rate=0.05",
    "--config.method.updates_per_batch=1",
    "--config.method.replay_size=10",
    "--config.method.annealing=0",
]


def save_stream(arguments: list[str], path: Path, same_evaluations: bool) -> None:
    """Writes the images and the settings of our run for Avalanche to read."""
    blueprint = build_blueprint(flags.parse(arguments, absl_flags.FlagValues()))
    scenario, method, arrays = blueprint.scenario, blueprint.method, {}
    for index, (data, test) in enumerate(zip(scenario.tasks, evaluated(scenario), strict=True)):
        for part, images in {"train": data.labeled, "test": test}.items():
            (batch,) = images.batches(len(images))
            arrays |= {f"{part}_images{index}": batch.images, f"{part}_labels{index}": batch.labels}
    options = blueprint.spec.stored()["method"] | {
        "seed": blueprint.spec.seed,
        "tasks": len(scenario.tasks),
        "classes": method.num_classes,
        "same_evaluations": same_evaluations,
    }
    arrays["novel_images"] = next(
        never_learned(scenario).batches(len(never_learned(scenario)))
    ).images
    np.savez(path, options=json.dumps(options), **arrays)


def main() -> None:
    """Prints a row for each seed."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--python", required=True, help="an interpreter that has Avalanche")
    parser.add_argument("--data", default="", help="your CIFAR-100, in place of a download")
    parser.add_argument("--method", default="er", choices=_METHODS)
    parser.add_argument("--tasks", type=int, default=3)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument(
        "--fewer_evaluations", action="store_true", help="Avalanche scores only the learned tasks"
    )
    given = parser.parse_args()
    print(f"JAX {jax.__version__}, {processor()}\n")
    print("| Seed | Cache | Our s | Its s | Ratio | Without start-up | Our ACC | Its ACC |")
    print("|---|---|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as name:
        folder, peer = Path(name), Path(__file__).with_name("avalanche_run.py")
        for seed in range(given.seeds):
            fields = {"seed": seed, "data.path": given.data, "data.first_tasks": given.tasks}
            config = f"--config=configs/online.py:{given.method},cifar100,class_il"
            arguments = [config, *_PROTOCOL, *_METHODS[given.method]]
            arguments += [f"--config.{k}={v}" for k, v in fields.items()]
            save_stream(arguments, folder / "stream.npz", not given.fewer_evaluations)
            train = [sys.executable, "-m", "ocl_jax.main", f"--workdir={folder / str(seed)}"]
            our_seconds, _ = timed([*train, *arguments], folder)
            its_seconds, output = timed([given.python, str(peer), f"{folder}/stream.npz"], folder)
            ours = json.loads((folder / str(seed) / "results.json").read_text())
            its = json.loads(output.splitlines()[-1])
            cells = [
                f"{seed} | {'warm' if seed else 'empty'} | {our_seconds:.0f} | {its_seconds:.0f}",
                f"**{our_seconds / its_seconds:.2f}**",
                f"{ours['seconds']['total'] / its['seconds']:.2f}",
                f"{ours['metrics']['acc']:.1f} | {its['accuracy']:.1f}",
            ]
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
