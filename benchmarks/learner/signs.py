"""Measures a model folder with default settings on traffic signs, which are unlike web photographs.

    python -m benchmarks.learner.signs GTSRB/Final_Training/Images [--split tuning] [--out JSON]

Ten classes have 10 labels each, which are frames of four signs, and the test images show other
signs. The pile has up to 20 more images of each, and 30 each of six new classes. `token` is the
same model without patch features, and `pixels` is logistic regression on 32 by 32 pixels.
With `--time`, it instead times one seed's whole `ocl-jax update`, with and without patch features.
"""

import argparse
import logging
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import sklearn.linear_model

from benchmarks.learner import figures
from benchmarks.learner.banks import Bank, classes_of, flat, sign_bank, table
from ocl_jax.cli.process import prepare
from ocl_jax.data.images import decode_image
from ocl_jax.learner import Learner
from ocl_jax.learner.classifier.blend import Blend

KNOWN, LABELS, MORE, NEW, NEW_IMAGES = 10, 10, 20, 6, 30
_UPDATE = """
import sys
from ocl_jax import cli
if sys.argv.pop(1) == "token":
    from ocl_jax.models.pretrained import Pretrained
    Pretrained.with_patches = lambda self: self
sys.exit(cli.main())
"""


def deal(bank: Bank, seed: int) -> tuple[list[Path], list[Path], list[Path], list[str]]:
    """The labeled files, the pile, the test files of the known classes, and the new classes."""
    names = np.random.default_rng(seed).permutation(sorted(bank["train"])).tolist()
    known, stock = names[:KNOWN], {name: bank["train"][name] + bank["test"][name] for name in names}
    new = [name for name in names[KNOWN:] if len(stock[name]) >= NEW_IMAGES][:NEW]
    pile = flat(bank["train"], known, slice(LABELS, LABELS + MORE))
    pile += flat(stock, new, slice(NEW_IMAGES))
    return flat(bank["train"], known, slice(LABELS)), pile, flat(bank["test"], known), new


def measure(bank: Bank, seed: int, folder: Path) -> dict[str, float]:
    """One seed's figures."""
    (labeled, pile, test, new), learner = deal(bank, seed), Learner(folder / "model")

    def accuracy() -> float:
        return 100 * np.mean([p.label for p in learner.predict(test)] == classes_of(test))

    learner.update(table(folder / "labels.csv", labeled))
    found = {"accuracy": accuracy()}
    learner.update(unlabeled=pile)
    purities = figures.purities([group.paths for group in learner.discover(pile).groups], new)
    return found | {
        "accuracy with the pile": accuracy(),
        "new classes with most of a group": np.sum(purities > 0.5),
        "new classes with a group of purity 0.9": np.sum(purities >= 0.9),
    }


def compare(bank: Bank, seed: int, folder: Path) -> dict[str, float]:
    """`measure` beside the two baselines."""
    (folder / "token").mkdir()
    with mock.patch.object(Blend, "fit", lambda x, _, kinds: Blend.plain(x.shape[1], kinds)):
        token = {f"token: {k}": x for k, x in measure(bank, seed, folder / "token").items()}
    labeled, _, test, _ = deal(bank, seed)

    def pixels(paths: list[Path]) -> np.ndarray:
        rows = np.array([decode_image(p.read_bytes(), 32, stretch=True)[0].ravel() for p in paths])
        return (rows - rows.mean(1, keepdims=True)) / rows.std(1, keepdims=True)

    regression = sklearn.linear_model.LogisticRegression(max_iter=1000)
    score = regression.fit(pixels(labeled), classes_of(labeled)).score(
        pixels(test), classes_of(test)
    )
    return measure(bank, seed, folder) | token | {"pixels: accuracy": 100 * score}


def times(bank: Bank, folder: Path, repeats: int) -> dict[str, float]:
    """The processor time of a new model's update: with an empty cache, and the median after it."""
    labeled, pile, _, _ = deal(bank, 0)
    arguments = ["--labeled", table(folder / "labels.csv", labeled)]
    arguments += [f"--unlabeled={path}" for path in pile]
    seconds: dict[str, list[float]] = {"token": [], "patches": []}
    for number in range(1 + repeats):
        for kind, taken in seconds.items():
            command = [sys.executable, "-c", _UPDATE, kind, "update", folder / f"{kind}{number}"]
            environment = os.environ | {"OCL_JAX_CACHE": str(folder / kind)}
            before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
            subprocess.run([*command, *arguments], check=True, capture_output=True, env=environment)
            taken.append(sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before)
    found = {f"{kind}: core-seconds": taken[0] for kind, taken in seconds.items()}
    found |= {f"{kind}: the same, cached": np.median(x[1:]) for kind, x in seconds.items()}
    return found | {"images": len(labeled) + len(pile)}


def main() -> None:
    """Prints each figure's mean, and its value for each seed."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("dataset", type=Path)
    parser.add_argument("--split", default="test", choices=("test", "tuning"))
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--time", action="store_true")
    parser.add_argument("--out", type=Path, help="a JSON file for the figures")
    given = parser.parse_args()
    prepare()
    logging.getLogger("ocl_jax").setLevel(logging.ERROR)
    bank, rows = sign_bank(given.dataset, given.split), []
    for seed in range(1 if given.time else given.seeds):
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            rows.append(times(bank, folder, 3) if given.time else compare(bank, seed, folder))
    figures.report(rows, given.out)


if __name__ == "__main__":
    main()
