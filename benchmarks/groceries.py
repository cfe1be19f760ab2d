"""Measures a model folder on phone photographs of groceries, many of which are look-alikes.

    git clone https://github.com/marcusklasson/GroceryStoreDataset
    python benchmarks/groceries.py GroceryStoreDataset/dataset [--split tuning] [--out FILE.json]

Ten classes of a split are never labeled. The others have 10 labels, or 1. The pile is up to 18 more
training images of every class, and the test images were taken on other days. It also runs with
release 0.1.0 on the `PYTHONPATH`, whose novelty is 1 less its score, without what that lacks.
"""

import argparse
import json
import logging
import tempfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import sklearn.linear_model
import sklearn.metrics
from own_images_data import grocery_bank

from ocl_jax.cli.process import prepare
from ocl_jax.learner import Learner

LABELS, NEW_CLASSES, TOP_GROUPS, PURE, WRONG = 10, 10, 15, 0.9, 0.05

Files = dict[str, list[Path]]


def flat(files: Files, names: Iterable[str], part: slice = slice(None)) -> list[Path]:
    """This part of each of these classes' files."""
    return [path for name in names for path in files[name][part]]


def classes_of(paths: Iterable[Path | str]) -> np.ndarray:
    """The true class of each file."""
    return np.array([Path(path).parent.name for path in paths])


def table(path: Path, files: list[Path], labels: Iterable[str] = ()) -> Path:
    """Writes a label table, by default with the true labels."""
    rows = zip(files, list(labels) or classes_of(files), strict=True)
    path.write_text("path,label\n" + "".join(f"{file.absolute()},{name}\n" for file, name in rows))
    return path


def scores(learner: Learner, known: list[Path], unknown: list[Path]) -> tuple[float, float, float]:
    """The accuracy and the false alarms in percent, and the AUROC."""
    found = list(learner.predict(known + unknown))
    novelty = [getattr(p, "novelty", 1 - p.score) for p in found]
    return (
        100 * np.mean([p.label for p in found[: len(known)]] == classes_of(known)),
        100 * np.mean([p.unknown for p in found[: len(known)]]),
        sklearn.metrics.roc_auc_score(np.arange(len(found)) >= len(known), novelty),
    )


def logistic_regression(learner: Learner, labeled: list[Path], test: list[Path]) -> float:
    """The accuracy of scikit-learn's, with its defaults, on the same features."""
    x, test_x = (
        [
            image.features
            for block in learner._model().embedder.files(map(str, paths))
            for image in block
        ]
        for paths in (labeled, test)
    )
    fitted = sklearn.linear_model.LogisticRegression(max_iter=1000).fit(x, classes_of(labeled))
    return 100 * fitted.score(test_x, classes_of(test))


def discovery(learner: Learner, pile: list[Path], new: list[str]) -> dict[str, float]:
    """How many new classes have a pure group, or most of one, among the first groups."""
    groups = learner.discover(pile).groups
    shares = [[np.mean(classes_of(g.paths) == name) for name in new] for g in groups[:TOP_GROUPS]]
    best = np.reshape(shares, (-1, len(new))).max(0, initial=0)
    return {
        "New classes with a group of purity 0.9": np.sum(best >= PURE),
        "New classes with most of a group": np.sum(best > 0.5),
        "Groups": len(groups),
    }


def suspects_found(learner: Learner, labeled: list[Path], folder: Path, seed: int) -> float:
    """Makes some labels wrong, and returns the percentage of them among twice as many suspects."""
    rng, labels = np.random.default_rng(seed), classes_of(labeled)
    wrong = rng.choice(len(labeled), round(WRONG * len(labeled)), replace=False)
    labels[wrong] = [rng.choice(np.setdiff1d(labels, labels[row])) for row in wrong]
    learner.update(table(folder / "wrong.csv", labeled, labels))
    named = {Path(s.image.source).name for s in learner.suspects()[: 2 * len(wrong)]}
    return 100 * np.mean([labeled[row].name in named for row in wrong])


def measure(bank: dict[str, Files], seed: int, folder: Path) -> dict[str, float]:
    """One seed's figures."""
    rng = np.random.default_rng(seed)
    names = rng.permutation(sorted(bank["train"])).tolist()
    seen, new = names[:-NEW_CLASSES], names[-NEW_CLASSES:]
    train = {name: rng.permutation(bank["train"][name]).tolist() for name in names}
    labeled, first = flat(train, seen, slice(LABELS)), flat(train, seen, slice(1))
    pile, known_pile = (flat(train, part, slice(LABELS, None)) for part in (names, seen))
    test = flat(bank["test"], seen), flat(bank["test"], new)
    full, lacking, few = (Learner(folder / name) for name in ("full", "lacking", "few"))
    report = full.update(table(folder / "all.csv", labeled), pile)
    lacking.update(folder / "all.csv", known_pile)
    few.update(table(folder / "first.csv", first), pile)
    accuracy, alarms, auroc = scores(full, *test)
    figures = {
        "AUROC, the unknown classes in the pile": auroc,
        "AUROC, not in the pile": scores(lacking, *test)[2],
        **discovery(full, pile, new),
        "Groups in a pile with nothing new": len(lacking.discover(known_pile).groups),
        "The same in one from other days": len(lacking.discover(test[0]).groups),
        "Accuracy, %": accuracy,
        "Points over logistic regression": accuracy - logistic_regression(full, labeled, test[0]),
        "The same at 1 label a class": scores(few, *test)[0]
        - logistic_regression(full, first, test[0]),
        "False alarms, stated, %": 100 * report.false_alarm_rate,
        "False alarms on other days, %": alarms,
    }
    if hasattr(full, "suspects"):
        full.update(calibrate=table(folder / "test.csv", test[0][::2]))
        figures["The same, calibrated on the other half of them"] = scores(
            full, test[0][1::2], test[1]
        )[1]
        figures["Wrong labels among the suspects, %"] = suspects_found(
            lacking, labeled, folder, seed
        )
    return {name: round(float(value), 4) for name, value in figures.items()}


def main() -> None:
    """Prints each figure's mean, and its value for each seed."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("dataset", type=Path)
    parser.add_argument("--split", default="test", choices=("test", "tuning"))
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--out", type=Path, help="a JSON file for the figures")
    given = parser.parse_args()
    prepare()
    logging.getLogger("ocl_jax").setLevel(logging.ERROR)
    bank, rows = grocery_bank(given.dataset, given.split), []
    for seed in range(given.seeds):
        with tempfile.TemporaryDirectory() as folder:
            rows.append(measure(bank, seed, Path(folder)))
    figures = {name: [row[name] for row in rows] for name in rows[0]}
    for name, values in figures.items():
        print(f"| {name} | {np.mean(values):.3g} | {', '.join(f'{v:.3g}' for v in values)} |")
    if given.out:
        given.out.write_text(json.dumps(figures, indent=1) + "\n")


if __name__ == "__main__":
    main()
