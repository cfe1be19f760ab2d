"""Classes of noisy patterns, which a tiny random backbone tells apart."""

from pathlib import Path

import numpy as np
from PIL import Image

from ocl_jax.learner.storage.folder import Folder
from ocl_jax.learner.storage.model import Model


def picture(kind, number, seed=0):
    pattern = np.random.default_rng([kind, 99]).integers(0, 2, (4, 4, 3)) * 200 + 28
    noise = np.random.default_rng([kind, number, seed]).normal(0, 12, (8, 8, 3))
    return Image.fromarray((np.tile(pattern, (2, 2, 1)) + noise).clip(0, 255).astype(np.uint8))


def save(image, path, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)


def write_classes(folder, kinds, count=10, seed=0):
    for name, kind in kinds.items():
        for number in range(count):
            save(picture(kind, number, seed), Path(folder, name, f"{number}.png"))
    return Path(folder)


def write_pile(folder, kinds, count=15, seed=2):
    """File n is of the kind `kinds[n // count]`."""
    for index, kind in enumerate(kinds):
        for number in range(count):
            save(picture(kind, number, seed), Path(folder, f"{index * count + number}.png"))
    return Path(folder)


def write_shifted(folder, count=10, seed=0):
    """Three classes whose images are moved by up to a pixel, which throws a frozen backbone."""
    rng = np.random.default_rng(seed)
    for kind, name in enumerate(("cat", "dog", "owl")):
        for number, (x, y) in enumerate(rng.integers(-1, 2, (count, 2))):
            image = picture(kind, number, seed).transform((8, 8), 0, (1, 0, x, 0, 1, y))
            save(image, Path(folder, name, f"{number}.png"))
    return Path(folder)


def write_cluttered(folder, kinds, seed=0):
    """Ten images a class, each with its pattern in the middle of a random background."""
    rng = np.random.default_rng(seed)
    for kind in kinds:
        for number in range(10):
            image = Image.fromarray(rng.integers(256, size=(4, 4, 3), dtype="u1")).resize(
                (32, 32), 0
            )
            image.paste(picture(kind, number, seed).resize((16, 16), 0), (8, 8))
            save(image, Path(folder, str(kind), f"{number}.png"))
    return Path(folder)


def latest(name):
    folder = Folder(Path(name))
    return Model.load(folder, folder.latest())


def snapshot(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file() and path.name != ".lock")
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}
