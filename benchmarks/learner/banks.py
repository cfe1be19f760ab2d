"""Four data sets as image files, for the benchmarks of model folders.

One fixed shuffle of each sets some classes aside for choosing settings, the split `tuning`: 40 of
CIFAR's 100, 41 of the groceries' 81, 50 of Caltech's 100 and 21 of the 43 traffic signs. Figures
are reported on the others, the split `test`.
"""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
from PIL import Image

from ocl_jax.data import load_dataset

Files = dict[str, list[Path]]
Bank = dict[str, Files]
"""Each class's files for `train` and for `test`, and any `more` that a large pile may take."""

_ORDER = np.random.default_rng(0).permutation(100)
CLASSES = {"tuning": _ORDER[:40], "test": _ORDER[40:]}
# Images of each class. Every seed draws from these, so that each is embedded only once.
COUNTS = {"tuning": {"train": 75, "test": 35}, "test": {"train": 95, "test": 45}}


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


def write_bank(data: str | None, folder: Path, split: str) -> Bank:
    """Writes a split's images as PNG files, and returns their paths by part and class name."""
    cifar = load_dataset("cifar100", data or "")
    bank: Bank = {}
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


def grocery_bank(dataset: Path, split: str) -> Bank:
    """The paths of up to 28 training and 15 test photographs of each of a split's classes.

    The test photographs are from other days than the training ones, and `more` from both.

    Args:
        dataset: The folder `dataset` of marcusklasson/GroceryStoreDataset (Klasson et al., 2019).
        split: `tuning` or `test`.
    """
    rng, bank = np.random.default_rng(0), {"more": {}}
    order = rng.permutation(81)
    for part, count in {"train": 28, "test": 15}.items():
        files: dict[str, list[Path]] = {}
        for path in sorted(dataset.glob(f"{part}/**/*.jpg")):
            files.setdefault(path.parent.name, []).append(path)
        drawn = [(name, rng.permutation(files[name]).tolist()) for name in sorted(files)]
        chosen = [drawn[i] for i in (order[:41] if split == "tuning" else order[41:])]
        bank[part] = {name: paths[:count] for name, paths in chosen}
        for name, paths in chosen:
            bank["more"][name] = paths[count:] + bank["more"].get(name, [])
    return bank


def caltech_bank(dataset: Path, split: str) -> Bank:
    """The paths of 10 test photographs of each of a split's classes, and of the others.

    Args:
        dataset: The folder `101_ObjectCategories` of Caltech-101 (Fei-Fei et al., 2004).
        split: `tuning` or `test`.
    """
    rng, drawn = np.random.default_rng(0), []
    for folder in sorted(dataset.iterdir()):
        if folder.name not in ("BACKGROUND_Google", "Faces_easy"):  # No class, and `Faces` again.
            drawn.append((folder.name, rng.permutation(sorted(folder.iterdir())).tolist()))
    order = rng.permutation(len(drawn))
    chosen = [drawn[i] for i in (order[:50] if split == "tuning" else order[50:])]
    parts = {"test": slice(10), "train": slice(10, 36), "more": slice(36, None)}
    return {part: {name: paths[rows] for name, paths in chosen} for part, rows in parts.items()}


def sign_bank(dataset: Path, split: str) -> Bank:
    """The paths of three frames of each track, which shows one sign. No track is in two parts.

    Args:
        dataset: The folder `Final_Training/Images` of GTSRB (Stallkamp et al., 2011).
        split: `tuning` or `test`.
    """
    folders, order = sorted(dataset.iterdir()), np.random.default_rng(0).permutation(43)
    bank: Bank = {"test": {}, "train": {}, "more": {}}
    for folder in (folders[i] for i in (order[:21] if split == "tuning" else order[21:])):
        tracks = np.random.default_rng(0).permutation(len(list(folder.glob("*_00000.ppm"))))
        for files, numbers in zip(
            bank.values(), np.split(tracks, [min(len(tracks), 36) // 3, 36]), strict=True
        ):
            frames = (f"{n:05}_{frame:05}.ppm" for n in numbers for frame in (12, 20, 28))
            files[folder.name] = [folder / frame for frame in frames]
    return bank
