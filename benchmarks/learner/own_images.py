"""Keeps a model through five updates on CIFAR-100 folders, and measures what it then does.

    python -m benchmarks.learner.own_images [--data CIFAR100] [--split tuning] [--backbone NAME]

Two classes in three get 10 labels each, in five updates; the others are never labeled. Each update
is a process of its own, has a pile of 1,000 drawn from all classes, and has its folders deleted
afterwards. The tuning split has fewer classes, and piles of 520.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import sklearn.metrics

from benchmarks.learner.banks import write_bank
from ocl_jax.cli.process import prepare
from ocl_jax.learner import Learner
from ocl_jax.learner.classifier.arrays import unit
from ocl_jax.learner.features import Embedder
from ocl_jax.learner.updating.update import DEFAULT_BACKBONE
from ocl_jax.models import load_pretrained

UPDATES, LABELS, PILE = 5, 10, 1000
NEW_CLASSES, NEW_IMAGES, TOP_GROUPS = 10, 20, 15

Files = dict[str, list[Path]]


def copy(paths: Iterable[Path], folder: Path) -> None:
    """Copies files into one folder."""
    folder.mkdir(parents=True)
    for path in paths:
        shutil.copy(path, folder)


def flat(files: Files) -> list[Path]:
    """All files, class after class."""
    return [path for paths in files.values() for path in paths]


def learn(labeled: Files, pool: list[Path], backbone: str, folder: Path) -> None:
    """Makes the models `with` and `without` the piles."""
    size = min(PILE, len(pool) // UPDATES)
    for index, names in enumerate(np.array_split(list(labeled), UPDATES)):
        month = folder / "month"
        for name in names:
            copy(labeled[name], month / "labeled" / name)
        copy(pool[index * size :][:size], month / "pile")
        command = [Path(sys.executable).with_name("ocl-jax"), "update", folder / "with"]
        command += ["--labeled", month / "labeled", "--unlabeled", month / "pile"]
        subprocess.run([*command, "--backbone", backbone], check=True, stdout=subprocess.DEVNULL)
        Learner(folder / "without").update(month / "labeled", backbone=backbone)
        shutil.rmtree(month)


def classification(learner: Learner, known: list[Path], unknown: list[Path]) -> list[float]:
    """Accuracy, the AUROC of the novelty, and the shares of known and unknown images flagged."""
    ours, others = list(learner.predict(known)), list(learner.predict(unknown))
    truth = [0] * len(ours) + [1] * len(others)
    return [
        100 * np.mean([p.label == Path(p.path).parent.name for p in ours]),
        sklearn.metrics.roc_auc_score(truth, [p.novelty for p in ours + others]),
        *(100 * np.mean([p.unknown for p in part]) for part in (ours, others)),
    ]


def nearest_mean(embedder: Embedder, labeled: Files, test: list[Path]) -> float:
    """The accuracy of the cosine to each class's mean."""

    def embed(paths: list[Path]) -> np.ndarray:
        return unit(np.array([i.features for b in embedder.files(map(str, paths)) for i in b]))

    means = unit(np.array([embed(paths).mean(0) for paths in labeled.values()]))
    guesses = np.array(list(labeled))[(embed(test) @ means.T).argmax(1)]
    return 100 * np.mean(guesses == [path.parent.name for path in test])


def discovery(
    learner: Learner, known: list[Path], new: Files, rng: np.random.Generator
) -> list[float]:
    """Classes revealed, purity, groups; classes among 15 random images; groups if nothing is new.

    A group reveals a new class that is more than half of it. Its purity is the share of its
    commonest new class, so a group of known images counts as 0.
    """
    pile = known + flat(new)
    groups = learner.discover(pile).groups[:TOP_GROUPS]
    shares = np.array(
        [[np.mean([Path(p).parent.name == name for p in g.paths]) for name in new] for g in groups]
    ).reshape(-1, len(new))
    picks = [rng.choice(len(pile), TOP_GROUPS, replace=False) for _ in range(1000)]
    by_chance = np.mean([len({pile[i].parent.name for i in pick} & set(new)) for pick in picks])
    purity = shares.max(1).mean() if groups else 0
    return [
        (shares > 0.5).any(0).sum(),
        purity,
        len(groups),
        by_chance,
        len(learner.discover(known).groups),
    ]


def measure(bank: dict[str, Files], backbone: str, seed: int, folder: Path) -> dict[str, float]:
    """One seed's figures."""
    rng = np.random.default_rng(seed)
    names = rng.permutation(list(bank["train"])).tolist()
    seen, never = names[: round(2 / 3 * len(names))], names[round(2 / 3 * len(names)) :]
    train = {name: rng.permutation(bank["train"][name]).tolist() for name in names}
    labeled = {name: train[name][:LABELS] for name in seen}
    learn(
        labeled,
        rng.permutation(flat({n: train[n][LABELS:] for n in names})).tolist(),
        backbone,
        folder,
    )
    known, unknown = (flat({n: bank["test"][n] for n in part}) for part in (seen, never))
    new = {name: bank["test"][name][:NEW_IMAGES] for name in never[:NEW_CLASSES]}
    full, plain = (classification(Learner(folder / m), known, unknown) for m in ("with", "without"))
    found = discovery(Learner(folder / "with"), known, new, rng)
    embedder = Embedder(load_pretrained(backbone))
    return {
        "Accuracy": full[0],
        "The same without the piles": plain[0],
        "Nearest class mean of all 10 labels": nearest_mean(embedder, labeled, known),
        "AUROC of the novelty": full[1],
        "AUROC without the piles": plain[1],
        "Known images flagged, %": full[2],
        "Unknown images flagged, %": full[3],
        "New classes revealed": found[0],
        "Purity": found[1],
        "Groups": found[2],
        "New classes in 15 random images": found[3],
        "Groups when nothing is new": found[4],
    }


def main() -> None:
    """Prints each figure's mean, and its value for each seed."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", help="CIFAR-100, if it is not to be downloaded")
    parser.add_argument("--split", default="test", choices=("test", "tuning"))
    parser.add_argument("--backbone", default=DEFAULT_BACKBONE)
    parser.add_argument("--seeds", type=int, default=3)
    given = parser.parse_args()
    prepare()
    with tempfile.TemporaryDirectory() as name:
        bank = write_bank(given.data, Path(name, "bank"), given.split)
        rows = [measure(bank, given.backbone, s, Path(name, str(s))) for s in range(given.seeds)]
    for figure in rows[0]:
        values = [row[figure] for row in rows]
        print(f"| {figure} | {np.mean(values):.3g} | {', '.join(f'{v:.3g}' for v in values)} |")


if __name__ == "__main__":
    main()
