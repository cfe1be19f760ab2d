"""Tells whether a finished Class-IL run lost its accuracy in the head or in the features.

    python -m benchmarks.methods.head_or_features RUN [RUN ...]

The network stays as it is. Its head gives way to the nearest class mean of the run's stored images.
"""

import argparse
from pathlib import Path

import numpy as np

from ocl_jax._arrays import unit
from ocl_jax.data import ImageSet
from ocl_jax.data.scenarios.scenario import evaluated
from ocl_jax.evaluation.clean import evaluate
from ocl_jax.methods.inference import features_of
from ocl_jax.methods.readouts import stored_features
from ocl_jax.training.reopening import with_data


def row(folder: Path) -> str:
    """Both accuracies, and the share of the test images that the run gives to its newest task."""
    blueprint, state = with_data(folder)
    method, last = blueprint.method, blueprint.scenario.tasks[-1]
    test = ImageSet.join(evaluated(blueprint.scenario))
    own = evaluate(method, state, test, last.task, last.task)
    features, labels = stored_features(method, state, last)
    means = unit(np.eye(method.num_classes)[labels].T @ unit(features))
    by_means = np.mean((features_of(method, state, test) @ means.T).argmax(1) == test.labels)
    newest = np.mean(np.asarray(last.task.current)[own.predicted])
    name = blueprint.spec.stored()["method"]["name"]
    return f"| {name} | {own.accuracy:.1f} | {100 * newest:.0f}% | {100 * by_means:.1f} |"


def main() -> None:
    """Prints a row for each run."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("runs", nargs="+", type=Path)
    folders = parser.parse_args().runs
    print("| | ACC | Answers in the newest task | By class means |\n|---|--:|--:|--:|")
    for folder in folders:
        print(row(folder), flush=True)


if __name__ == "__main__":
    main()
