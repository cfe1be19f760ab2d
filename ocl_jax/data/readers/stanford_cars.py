"""Stanford Cars, in either official layout.

One has `cars_train/`, `cars_test/`, `cars_train_annos.mat` and `cars_test_annos_withlabels.mat`;
the other has `car_ims/` and `cars_annos.mat`. Whole images are read, not the bounding boxes. The
label is the official number less one, also for a copy in class folders.
"""

import importlib.resources
from collections.abc import Iterator, Sequence
from typing import Any

from ocl_jax.data.files import File, find_one
from ocl_jax.data.source import Encoded, Source, reading
from ocl_jax.errors import UserError

_TRAIN, _TEST, _JOINT = "cars_train_annos.mat", "cars_test_annos_withlabels.mat", "cars_annos.mat"
_IMAGE_FOLDERS = ("cars_train", "cars_test", "car_ims")

# An image's path, as its folder and its base name, and its class counted from 1.
_Annotation = tuple[str, int]


def official_names() -> tuple[str, ...]:
    """Returns the 196 class names in the order of their official numbers."""
    text = importlib.resources.files(__package__) / "stanford_cars_classes.txt"
    return tuple(text.read_text(encoding="utf-8").splitlines())


def matches(files: Sequence[File]) -> bool:
    """Returns whether images lie directly in one of the official folders."""
    return any(_short_name(file).partition("/")[0] in _IMAGE_FOLDERS for file in files)


def read(files: Sequence[File]) -> Source:
    """Reads the set, with the official class numbers less one as labels."""
    images = {_short_name(file): file for file in files}
    joint = find_one(files, _JOINT)
    if joint and any(name.startswith("car_ims/") for name in images):
        with reading(joint.name):
            rows = _rows(joint)
            train, test = (
                [(r["relative_im_path"], int(r["class"])) for r in rows if r["test"] == is_test]
                for is_test in (False, True)
            )
    elif any(name.startswith(("cars_train/", "cars_test/")) for name in images):
        train, test = _part(files, _TRAIN, "cars_train"), _part(files, _TEST, "cars_test")
    else:
        raise UserError(f"Stanford Cars is incomplete: {_JOINT} not found beside car_ims.")

    names = official_names()
    if missing := [name for name, _ in (*train, *test) if name not in images]:
        raise UserError(
            f"Stanford Cars is incomplete: {len(missing)} images not found, such as {missing[0]}."
        )
    if wrong := [name for name, label in (*train, *test) if not 1 <= label <= len(names)]:
        raise UserError(f"The annotations give {wrong[0]} a class outside 1 to {len(names)}.")

    def part(annotations: list[_Annotation]) -> Iterator[Encoded]:
        return (images[name].as_image(label - 1) for name, label in annotations)

    return Source(names, part(train), part(test))


def _short_name(file: File) -> str:
    return "/".join(file.name.split("/")[-2:])


def _part(files: Sequence[File], base: str, folder: str) -> list[_Annotation]:
    file = find_one(files, base)
    if file is None:
        raise UserError(f"Stanford Cars is incomplete: {base}, the labels of {folder}, not found.")
    with reading(file.name):
        return [(f"{folder}/{row['fname']}", int(row["class"])) for row in _rows(file)]


def _rows(file: File) -> list[dict[str, Any]]:
    import scipy.io

    with file.open() as stream:
        rows = scipy.io.loadmat(stream, simplify_cells=True)["annotations"]
    return [rows] if isinstance(rows, dict) else list(rows)
