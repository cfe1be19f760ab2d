"""The order in which a data set's classes arrive."""

import ast
import contextlib
import csv
import io
from collections.abc import Iterable

import numpy as np

from ocl_jax._options import suggestion
from ocl_jax._text import shortened
from ocl_jax.data.dataset import Dataset
from ocl_jax.errors import UserError

_ICARL_SEED = 1993
# The 98 known classes of the Semantic Shift Benchmark (Vaze et al., 2022), numbered from 0.
_CARS_KNOWN = np.r_[
    (0, 1, 2, 7, 9, 11, 16, 20, 22, 25, 26, 28, 38, 41, 44, 46, 50, 53, 54, 75, 81, 82, 84, 93),
    (95, 97, 98, 100, 102, 104, 105, 112, 117, 122, 123, 125, 127, 129),
    133:179,
    (180, 181, 182),
    184:190,
    191:196,
]


def class_order(rng: np.random.Generator, dataset: Dataset, choice: str, count: int) -> np.ndarray:
    """The labels of the first `count` classes to arrive, as `data.class_order` asks."""
    labels = np.arange(len(dataset.class_names))
    if choice == "listed":
        is_late = ~np.isin(labels, _CARS_KNOWN) & (dataset.name == "stanford_cars")
        return np.argsort(is_late, kind="stable")[:count]
    if choice in ("random", "icarl"):
        source = rng if choice == "random" else np.random.RandomState(_ICARL_SEED)
        return source.permutation(len(labels))[:count]
    order = _labels(entries(choice), dataset.class_names)
    if twice := [label for place, label in enumerate(order) if label in order[:place]]:
        raise UserError(f"data.class_order has the class {dataset.class_names[twice[0]]!r} twice")
    if len(order) < count:
        raise UserError(f"data.class_order has {len(order)} classes, but the tasks take {count}")
    return np.array(order[:count])


def entries(text: str) -> list[str]:
    """Reads names with commas between them, of which any may be in quotes, or a Python list.

    >>> entries('ant, "bee, wild"'), entries("[2, 'a']")
    (['ant', 'bee, wild'], ['2', 'a'])
    """
    if text.lstrip().startswith(("[", "(")):
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return [str(entry) for entry in ast.literal_eval(text.strip())]
    try:
        rows = list(csv.reader(io.StringIO(text), skipinitialspace=True))
    except csv.Error as error:
        raise UserError(f"cannot read the list {shortened(text)}: {error}") from error
    return [entry.strip() for row in rows for entry in row if entry.strip()]


def as_text(values: Iterable[object]) -> str:
    """Returns names or numbers as one text, which `entries` reads back."""
    text = io.StringIO()
    csv.writer(text, lineterminator="").writerow(values)
    return text.getvalue()


def _labels(given: list[str], names: tuple[str, ...]) -> list[int]:
    """Returns the labels that a class order lists, by name or else by number.

    Numbers go before names only if they are exactly those of all classes.
    """
    numbers = [int(entry) if entry.isdecimal() and len(entry) < 12 else -1 for entry in given]
    if sorted(numbers) != list(range(len(names))) and set(given) <= set(names):
        return [names.index(entry) for entry in given]
    if all(0 <= number < len(names) for number in numbers):
        return numbers
    has_names = min(numbers) < 0 or sum(map(names.__contains__, given)) > sum(
        0 <= n < len(names) for n in numbers
    )
    wrong = next(
        entry
        for entry, number in zip(given, numbers, strict=True)
        if (entry not in names if has_names else number >= len(names))
    )
    raise UserError(
        "data.class_order must be listed, random, icarl, or the classes' names or their numbers "
        f"from 0 to {len(names) - 1}, but it has {shortened(wrong)!r}"
        + suggestion(wrong, [*names, "listed", "random", "icarl"])
    )
