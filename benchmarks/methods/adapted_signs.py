"""RanPAC on DINOv2-small with and without first-session adaptation, on the German traffic signs.

    python -m benchmarks.methods.adapted_signs GTSRB/Final_Training/Images [--out JSON]

All 43 classes come in five tasks, in an order drawn from the seed. Each has three frames of up to
12 tracks to train on, and of up to 8 other tracks to test on. `--split tuning` reads no test
track, and validates on three of each class's others.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.learner import banks, figures
from ocl_jax.cli.process import prepare
from ocl_jax.configuration import flags
from ocl_jax.data.images import decode_image
from ocl_jax.training import run

SIDE, TRAIN, TEST, VALIDATION = 112, 36, 24, 9
WORDS = ("ranpac", "ranpac,adapted")


def write_signs(dataset: Path, split: str, path: Path) -> None:
    """Writes the images and labels of a split as a NumPy file."""
    tuning, others = (banks.sign_bank(dataset, name) for name in ("tuning", "test"))
    train, test = (tuning[part] | others[part] for part in ("train", "test"))
    if split == "tuning":
        test = {name: files[-VALIDATION:] for name, files in train.items()}
        train = {name: files[:-VALIDATION] for name, files in train.items()}
    arrays = {}
    for part, files, count in (("train", train, TRAIN), ("test", test, TEST)):
        paths = banks.flat(files, sorted(files), slice(count))
        arrays[f"{part}_images"] = [
            decode_image(p.read_bytes(), SIDE, stretch=True)[0] for p in paths
        ]
        arrays[f"{part}_labels"] = banks.classes_of(paths)
    np.savez(path, **arrays)


def measure(words: str, data: Path, fields: dict[str, object]) -> dict[str, float]:
    """One run's accuracy over all test images, and its processor time."""
    config, started = flags.load(f"configs/frozen.py:{words},custom"), time.process_time()
    config.update_from_flattened_dict(
        {"data.path": str(data), "data.class_order": "random", "model.input_size": SIDE} | fields
    )
    with tempfile.TemporaryDirectory() as folder:
        results = run(config, folder, progress=False)
    return {
        f"{words}: accuracy": results["metrics"]["pooled_acc"],
        f"{words}: the same on the first task": results["accuracy_matrix"][-1][0],
        f"{words}: core-seconds": time.process_time() - started,
    }


def main() -> None:
    """Prints each figure's mean, and its value for each seed so far."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("dataset", type=Path)
    parser.add_argument("--split", default="test", choices=("test", "tuning"))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--fields", type=json.loads, default={}, help="config fields, as JSON")
    parser.add_argument("--out", type=Path, help="a JSON file for the figures")
    given, rows = parser.parse_args(), []
    prepare()
    with tempfile.TemporaryDirectory() as folder:
        write_signs(given.dataset, given.split, data := Path(folder, "signs.npz"))
        for seed in range(given.seeds):
            both = [measure(words, data, given.fields | {"seed": seed}) for words in WORDS]
            rows.append(both[0] | both[1])
            figures.report(rows, given.out)


if __name__ == "__main__":
    main()
