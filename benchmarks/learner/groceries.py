"""Measures a model folder on phone photographs of groceries, many of which are look-alikes.

    git clone https://github.com/marcusklasson/GroceryStoreDataset
    python -m benchmarks.learner.groceries GroceryStoreDataset/dataset [--split tuning] [--out JSON]

Ten classes of a split are never labeled. The others have 10 labels, or 1. The pile is up to 18 more
training images of every class, and the test images were taken on other days.
"""

import argparse
import logging
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.learner.banks import Bank, classes_of, flat, grocery_bank, table
from benchmarks.learner.baseline import Baseline
from benchmarks.learner.figures import auroc, purities, report
from ocl_jax.cli.process import prepare
from ocl_jax.learner import Learner

LABELS, NEW_CLASSES, PURE, WRONG = 10, 10, 0.9, 0.05


def scores(learner: Learner, known: list[Path], unknown: list[Path]) -> tuple[float, float, float]:
    """The accuracy, the false alarms and the AUROC, in percent."""
    ours, others = list(learner.predict(known)), list(learner.predict(unknown))
    return (
        100 * np.mean([p.label for p in ours] == classes_of(known)),
        100 * np.mean([p.unknown for p in ours]),
        auroc([p.novelty for p in ours], [p.novelty for p in others]),
    )


def suspects_found(learner: Learner, labeled: list[Path], folder: Path, seed: int) -> float:
    """Makes some labels wrong, and returns the percentage of them among twice as many suspects."""
    rng, labels = np.random.default_rng(seed), classes_of(labeled)
    wrong = rng.choice(len(labeled), round(WRONG * len(labeled)), replace=False)
    labels[wrong] = [rng.choice(np.setdiff1d(labels, labels[row])) for row in wrong]
    learner.update(table(folder / "wrong.csv", labeled, labels))
    named = {Path(s.image.source).name for s in learner.suspects()[: 2 * len(wrong)]}
    return 100 * np.mean([labeled[row].name in named for row in wrong])


def measure(bank: Bank, seed: int, folder: Path) -> dict[str, float]:
    """One seed's figures."""
    rng = np.random.default_rng(seed)
    names = rng.permutation(sorted(bank["train"])).tolist()
    seen, new = names[:-NEW_CLASSES], names[-NEW_CLASSES:]
    train = {name: rng.permutation(bank["train"][name]).tolist() for name in names}
    labeled, first = flat(train, seen, slice(LABELS)), flat(train, seen, slice(1))
    pile, known_pile = (flat(train, part, slice(LABELS, None)) for part in (names, seen))
    test = flat(bank["test"], seen), flat(bank["test"], new)
    full, lacking, few = (Learner(folder / name) for name in ("full", "lacking", "few"))
    stated = full.update(table(folder / "all.csv", labeled), pile).false_alarm_rate
    lacking.update(folder / "all.csv", known_pile)
    few.update(table(folder / "first.csv", first), pile)
    accuracy, alarms, in_pile = scores(full, *test)
    baseline, groups = Baseline(full, labeled), full.discover(pile).groups
    ours, theirs = purities([g.paths for g in groups], new), purities(baseline.groups(pile), new)
    regression = [
        100 * np.mean(one.labels(test[0]) == classes_of(test[0]))
        for one in (baseline, Baseline(few, first))
    ]
    figures = {
        "AUROC, the unknown classes in the pile": in_pile,
        "AUROC, not in the pile": scores(lacking, *test)[2],
        "The baseline's AUROC": auroc(*map(baseline.novelty, test)),
        "New classes with a group of purity 0.9": np.sum(ours >= PURE),
        "The same for the baseline": np.sum(theirs >= PURE),
        "New classes with most of a group": np.sum(ours > 0.5),
        "Groups": len(groups),
        "Groups in a pile with nothing new": len(lacking.discover(known_pile).groups),
        "The same in one from other days": len(lacking.discover(test[0]).groups),
        "Accuracy, %": accuracy,
        "Points over logistic regression": accuracy - regression[0],
        "The same at 1 label a class": scores(few, *test)[0] - regression[1],
        "False alarms, stated, %": 100 * stated,
        "False alarms on other days, %": alarms,
    }
    full.update(calibrate=table(folder / "test.csv", test[0][::2]))
    calibrated = scores(full, test[0][1::2], test[1])[1]
    return figures | {
        "The same, calibrated on the other half of them": calibrated,
        "Wrong labels among the suspects, %": suspects_found(lacking, labeled, folder, seed),
    }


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
    report(rows, given.out)


if __name__ == "__main__":
    main()
