"""What the benchmarks of model folders measure and print alike."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import sklearn.metrics

from benchmarks.learner.banks import classes_of

TOP_GROUPS = 15


def auroc(known: Sequence[float], unknown: Sequence[float]) -> float:
    """The chance, in percent, that an unknown image has a higher novelty than a known one."""
    truth = [0] * len(known) + [1] * len(unknown)
    return 100 * sklearn.metrics.roc_auc_score(truth, [*known, *unknown])


def purities(groups: Sequence[Iterable[Path | str]], names: list[str]) -> np.ndarray:
    """Each of these classes' largest share of one of the first groups."""
    shares = [[np.mean(classes_of(g) == name) for name in names] for g in groups[:TOP_GROUPS]]
    return np.reshape(shares, (-1, len(names))).max(0, initial=0)


def report(rows: list[dict[str, float]], out: Path | None) -> None:
    """Prints each figure's mean and its value for each seed, and writes those values as JSON."""
    figures = {name: [round(float(row[name]), 2) for row in rows] for name in rows[0]}
    for name, values in figures.items():
        print(f"| {name} | {np.mean(values):.1f} | {', '.join(f'{v:.1f}' for v in values)} |")
    if out:
        lines = (f" {json.dumps(name)}: {values}" for name, values in figures.items())
        out.write_text("{\n" + ",\n".join(lines) + "\n}\n")
