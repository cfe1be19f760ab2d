"""Measures a model folder's unknown flag without a pile, and after each of three long-tailed ones.

    python -m benchmarks.learner.piles caltech|groceries|signs FOLDER [--split tuning] [--out JSON]

`banks.py` says which folder of each data set that is. Eight classes have 10 labels each, and their
shares of each pile fall from 40 images to 2, as far as they have so many. Each pile also holds new
classes of 20, 8 and 3 images. Up to ten *absent* classes are only ever among the test images.
"""

import argparse
import logging
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.learner import banks, figures
from benchmarks.learner.banks import Bank, classes_of, table
from benchmarks.learner.baseline import Baseline
from ocl_jax.cli.process import prepare
from ocl_jax.learner import Learner
from ocl_jax.learner.classifier.blend import KINDS

LABELS, PILES, ABSENT = 10, 3, 10
TAIL, NEW = (40, 20, 10, 6, 4, 3, 2, 2), (20, 8, 3)
SETS = {  # With the side of the images; 0 is the backbone's own.
    "caltech": (banks.caltech_bank, 0),
    "groceries": (banks.grocery_bank, 0),
    "signs": (banks.sign_bank, 112),
}


def deal(bank: Bank, seed: int) -> tuple[list[Path], list[list[Path]], list[str], list[str]]:
    """The labeled files, the piles, the new classes in their order, and the absent classes."""
    rng, labeled, piles = np.random.default_rng(seed), [], [[] for _ in range(PILES)]
    names = rng.permutation(sorted(bank["train"])).tolist()
    stock = {name: bank["train"][name] + bank["more"][name] for name in names}
    measurable = [name for name in names if len(bank["test"][name]) >= LABELS]
    large = sorted(measurable, key=lambda name: -len(stock[name]))[: len(measurable) // 5]
    heads = [name for name in names if name in large][:2]
    known = (heads + [name for name in measurable if name not in heads])[: len(TAIL)]
    for name, count in zip(known, TAIL, strict=True):
        start = rng.integers(max(len(bank["train"][name]) - LABELS, 0) + 1)
        labeled += stock[name][start : start + LABELS]
        rest = stock[name][:start] + stock[name][start + LABELS :]
        for number, pile in enumerate(piles):
            pile += rest[number::PILES][:count]
    others = [name for name in names if name not in known]
    new, absent = others[: PILES * len(NEW)], others[PILES * len(NEW) :][:ABSENT]
    for number, name in enumerate(new):
        piles[number // len(NEW)] += stock[name][: NEW[number % len(NEW)]]
    return labeled, piles, new, absent


def flag_figures(novelty: dict[Path, float], limit: float, parts: dict[str, list[Path]]) -> dict:
    """The percentages of each part that are flagged, and the AUROCs against the known images."""
    values = {part: np.array([novelty[path] for path in paths]) for part, paths in parts.items()}
    alarms, truth = values["known"] > limit, classes_of(parts["known"])
    return {
        **{f"{part} flagged": 100 * np.mean(x > limit) for part, x in values.items()},
        "worst class flagged": 100 * max(alarms[truth == name].mean() for name in set(truth)),
        **{f"AUROC, {x}": figures.auroc(values["known"], values[x]) for x in ("absent", "new")},
    }


def measure(bank: Bank, image_size: int, seed: int, folder: Path) -> dict[str, float]:
    """One seed's figures. `rare` are the piles' classes of 3 images, by those very images."""
    labeled, piles, new, absent = deal(bank, seed)
    known, everything = sorted(set(classes_of(labeled))), [p for pile in piles for p in pile]
    tests = {"known": known, "absent": absent, "new": new}
    parts = {part: banks.flat(bank["test"], names) for part, names in tests.items()}
    parts["rare"] = [p for p in everything if p.parent.name in new[len(NEW) - 1 :: len(NEW)]]
    parts["piles' known"] = [p for p in everything if p.parent.name in known]
    paths, truth = [p for part in parts.values() for p in part], classes_of(parts["known"])

    learner, rows = Learner(folder / "model"), {}
    report = learner.update(table(folder / "labels.csv", labeled), image_size=image_size)
    for number, pile in enumerate([[], *piles]):
        report = learner.update(unlabeled=pile) if pile else report
        found = list(learner.predict(paths))
        novelty = dict(zip(paths, (p.novelty for p in found), strict=True))
        rows[f"{number} piles"] = flag_figures(novelty, report.novelty_threshold, parts) | {
            "accuracy": 100 * np.mean([p.label for p in found[: len(truth)]] == truth),
            "stated rate": 100 * report.false_alarm_rate,
            "takes patch features": report.features != KINDS[:1],
        }
    baseline = Baseline(learner, labeled)
    novelty = dict(zip(paths, baseline.novelty(paths), strict=True))
    rows["baseline"] = flag_figures(novelty, baseline.threshold, parts)
    rows["baseline"]["accuracy"] = 100 * np.mean(baseline.labels(parts["known"]) == truth)
    ours = [group.paths for group in learner.discover(everything).groups]
    for name, groups in {f"{PILES} piles": ours, "baseline": baseline.groups(everything)}.items():
        rows[name]["new classes found"] = np.sum(figures.purities(groups, new) > 0.5)
    return {f"{name}: {k}": value for name, row in rows.items() for k, value in row.items()}


def main() -> None:
    """Prints each figure's mean, and its value for each seed."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("name", choices=SETS)
    parser.add_argument("dataset", type=Path)
    parser.add_argument("--split", default="test", choices=("test", "tuning"))
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--out", type=Path, help="a JSON file for the figures")
    given = parser.parse_args()
    prepare()
    logging.getLogger("ocl_jax").setLevel(logging.ERROR)
    read, image_size = SETS[given.name]
    bank, rows = read(given.dataset, given.split), []
    for seed in range(given.seeds):
        with tempfile.TemporaryDirectory() as folder:
            rows.append(measure(bank, image_size, seed, Path(folder)))
    figures.report(rows, given.out)


if __name__ == "__main__":
    main()
