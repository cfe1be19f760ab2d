"""The names that people give to the parts and the classes of a data set."""

import re
from collections.abc import Iterable

import numpy as np

from ocl_jax.data.readers.source import NO_LABEL
from ocl_jax.errors import UserError

PART_WORDS = {
    "train": "train",
    "training": "train",
    "test": "test",
    "testing": "test",
    "val": "validation",
    "valid": "validation",
    "validation": "validation",
    "extra": "extra",
    "unlabeled": "extra",
    "unlabelled": "extra",
}
# The first of these that has labels is the test part.
TEST_PARTS = ("test", "validation")


def part_of(name: str) -> str | None:
    """Returns the part that the last telling word in a file's or a folder's name stands for.

    >>> part_of("data/valid-00000-of-00001.parquet"), part_of("seg_train"), part_of("trains")
    ('validation', 'train', None)
    """
    words = re.findall("[a-z]+", name.lower())
    return next((PART_WORDS[word] for word in reversed(words) if word in PART_WORDS), None)


def sort_names(names: Iterable[str]) -> tuple[str, ...]:
    """Returns the distinct class names in label order: as numbers if all are, or else as text.

    >>> sort_names(["10", "2", "2"]), sort_names(["b", "a10", "a2"])
    (('2', '10'), ('a10', 'a2', 'b'))
    """
    ordered = sorted(set(names))
    return tuple(sorted(ordered, key=int) if all(map(str.isdecimal, ordered)) else ordered)


def numerals(count: int) -> tuple[str, ...]:
    """Returns names for classes that are known only by number."""
    return tuple(map(str, range(count)))


def flatten_labels(values: np.ndarray, where: str) -> np.ndarray:
    """Returns labels as int64 or text `[N]`, from `[N]`, `[N, 1]`, `[1, N]` or one-hot `[N, C]`."""
    if values.ndim == 2 and 1 in values.shape:
        values = values.reshape(-1)
    elif values.ndim == 2 and np.isin(values, (0, 1)).all() and (values.sum(axis=1) == 1).all():
        values = values.argmax(axis=1)
    if values.ndim != 1:
        raise UserError(f"{where} has shape {values.shape}; expected one label for each image.")
    if values.dtype.kind == "S":
        return np.char.decode(values, "utf-8", "replace")
    if values.dtype.kind == "U":
        return values
    if values.dtype.kind not in "biuf" or not (np.isfinite(values) & (values == values // 1)).all():
        raise UserError(f"{where} holds labels that are neither whole numbers nor text.")
    return values.astype(np.int64)


def has_labels(values: np.ndarray) -> bool:
    """Returns whether any of the flattened `values` is a label: -1 and empty text are not."""
    return bool((values != _blank(values)).any())


def number_classes(
    parts: list[np.ndarray], names: tuple[str, ...] | None, where: str
) -> tuple[tuple[str, ...], list[np.ndarray]]:
    """Numbers the classes from 0, in the same way in every part.

    Args:
        parts: The flattened labels of each part.
        names: The class names that the source declares, if it does.
        where: What an error message calls the source.

    Returns:
        The class names, and each part's labels as indices into them.
    """
    labeled = [part[part != _blank(part)] for part in parts if has_labels(part)]
    if len({part.dtype.kind for part in labeled}) > 1:
        raise UserError(f"{where} has numbers as labels in one part and text in another.")
    found = np.unique(np.concatenate(labeled)).tolist() if labeled else []
    is_text = bool(found) and isinstance(found[0], str)
    keys: Iterable[int | str]
    if is_text:
        keys = names = names or sort_names(found)
    elif names:
        keys = range(len(names))
    else:
        keys, names = found, tuple(map(str, found))
    index = {key: number for number, key in enumerate(keys)}
    if unknown := [value for value in found if value not in index]:
        raise UserError(f"{where} names {len(names)} classes but has the label {unknown[0]!r}.")
    numbered = [[index.get(value, NO_LABEL) for value in part.tolist()] for part in parts]
    return names, [np.array(part, np.int32) for part in numbered]


def _blank(values: np.ndarray) -> int | str:
    return "" if values.dtype.kind == "U" else NO_LABEL
