"""CIFAR-100 and the Grocery Store data set as image files, for the benchmarks of model folders.

One fixed shuffle of each sets some classes aside for choosing settings: 40 of CIFAR's 100, and 41
of the groceries' 81. Figures are reported on the others.
"""

from pathlib import Path

import numpy as np
from PIL import Image

from ocl_jax.data import load_dataset

_ORDER = np.random.default_rng(0).permutation(100)
CLASSES = {"tuning": _ORDER[:40], "test": _ORDER[40:]}
# Images of each class. Every seed draws from these, so that each is embedded only once.
COUNTS = {"tuning": {"train": 75, "test": 35}, "test": {"train": 95, "test": 45}}


def write_bank(data: str | None, folder: Path, split: str) -> dict[str, dict[str, list[Path]]]:
    """Writes a split's images as PNG files, and returns their paths by part and class name."""
    cifar = load_dataset("cifar100", data or "")
    bank: dict[str, dict[str, list[Path]]] = {}
    for part, count in COUNTS[split].items():
        images, labels = getattr(cifar, part).images, getattr(cifar, part).labels
        for label in CLASSES[split]:
            name, rows = cifar.class_names[label], np.flatnonzero(labels == label)[:count]
            paths = [folder / part / name / f"{part}_{row}.png" for row in rows]
            paths[0].parent.mkdir(parents=True, exist_ok=True)
            for row, path in zip(rows, paths, strict=True):
                if not path.exists():
                    Image.fromarray(images[row]).save(path)
            bank.setdefault(part, {})[name] = paths
    return bank


def grocery_bank(dataset: Path, split: str) -> dict[str, dict[str, list[Path]]]:
    """The paths of up to 28 training and 15 test photographs of each of a split's classes.

    Args:
        dataset: The folder `dataset` of marcusklasson/GroceryStoreDataset (Klasson et al., 2019).
        split: `tuning` or `test`.
    """
    rng, bank = np.random.default_rng(0), {}
    order = rng.permutation(81)
    for part, count in {"train": 28, "test": 15}.items():
        files: dict[str, list[Path]] = {}
        for path in sorted(dataset.glob(f"{part}/**/*.jpg")):
            files.setdefault(path.parent.name, []).append(path)
        drawn = [(name, rng.permutation(files[name])[:count].tolist()) for name in sorted(files)]
        bank[part] = dict(drawn[i] for i in (order[:41] if split == "tuning" else order[41:]))
    return bank
