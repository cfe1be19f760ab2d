"""Times an OpenACL run on the first tasks of CIFAR-100 and the twin's, each as a process.

    python -m benchmarks.training.whole_run --python PYTHON_WITH_TORCH

Ours starts with nothing cached. The twin never imports JAX, and gets its tasks as ready arrays.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np
from absl import flags as absl_flags

from benchmarks import processes
from benchmarks.machine import processor
from ocl_jax.configuration import flags
from ocl_jax.configuration.blueprint import Blueprint, build_blueprint
from ocl_jax.data.scenarios.scenario import never_learned


def stream_of(blueprint: Blueprint) -> dict[str, np.ndarray]:
    """Returns a run's images and its method's options, as `twin/run.py` takes them."""
    scenario, method = blueprint.scenario, blueprint.method
    sets = {"novel": never_learned(scenario)}
    for index, data in enumerate(scenario.tasks):
        parts = {"labeled": data.labeled, "stream": data.stream, "test": scenario.test[index]}
        sets |= {f"{name}{index}": images for name, images in parts.items()}
    pool = scenario.tasks[0].pool
    options = blueprint.spec.stored()["method"] | {
        "num_classes": method.num_classes,
        "num_tasks": method.num_tasks,
        "memory_size": method.memory_size,
        "width": method.backbone.width,
        "tasks": len(scenario.tasks),
        "unlabeled_size": int(method.batch_size * scenario.tasks[0].unlabeled_ratio),
    }
    arrays = {name: next(x.batches(len(x))).images for name, x in (sets | {"pool": pool}).items()}
    arrays |= {f"{name}_labels": images.labels for name, images in sets.items()}
    return arrays | {"options": np.array(json.dumps(options))}


def main() -> None:
    """Prints both sides' times and accuracies, and where our time goes."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--python", default=sys.executable, help="an interpreter with PyTorch")
    parser.add_argument("--data", default="", help="your CIFAR-100, in place of a download")
    parser.add_argument("--tasks", type=int, default=4)
    given = parser.parse_args()
    arguments = ["--config=configs/openacl.py:cifar100", f"--config.data.first_tasks={given.tasks}"]
    blueprint = build_blueprint(
        flags.parse([*arguments, f"--config.data.path={given.data}"], absl_flags.FlagValues())
    )
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        np.savez(folder / "stream.npz", **stream_of(blueprint))
        train = [sys.executable, *processes.OCL_JAX, "train", f"--workdir={folder / 'run'}"]
        train += [*arguments, f"--config.data.path={given.data}"]
        ours, _ = processes.timed(train, folder / "cache")
        twin = [given.python, "-m", "benchmarks.training.twin", folder / "stream.npz"]
        theirs, output = processes.timed(twin, folder)
        results = json.loads((folder / "run" / "results.json").read_text())
    print(f"JAX {jax.__version__}, {processor()}\n\n{processes.HEADER}")
    print(processes.row(f"OpenACL on {given.tasks} tasks", [ours], [theirs]))
    parts = ", ".join(f"{name} {seconds:.0f}" for name, seconds in results["seconds"].items())
    print(f"\nOur accuracy: {results['metrics']['acc']:.1f}. Our seconds: {parts}.\n{output}")


if __name__ == "__main__":
    main()
