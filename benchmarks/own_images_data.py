"""CIFAR-100 as image files, for the benchmarks of `ocl-jax update`.

One fixed shuffle sets 40 classes aside for choosing settings; figures are reported on the other 60.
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
