"""Tells which rows of a table of predictions a person has checked. Only those are labels."""

from collections.abc import Collection, Mapping

from ocl_jax.data.naming import class_name, unify_spellings
from ocl_jax.errors import UserError

PREDICTED, CHECKED = "predicted", "checked"

_MARKS = {"score", "unknown", "error", "novelty", "label2", "score2", CHECKED}


class NothingCheckedError(UserError):
    """A table holds predictions, of which nobody has checked any."""

    def __init__(self, table: str) -> None:
        super().__init__(
            f"{table} holds predictions, and none is checked; correct a row's label, or write x "
            f"in a column {CHECKED} to confirm it"
        )


def are_predictions(keys: Collection[str]) -> bool:
    """Returns whether a header has the columns that `predict` writes, or what is left of them.

    >>> are_predictions(["path", "label", "score", "error"]), are_predictions(["label", "score"])
    (True, False)
    """
    return len(_MARKS.intersection(keys)) > 1 or {PREDICTED, CHECKED} <= set(keys)


def is_corrected(label: str, cells: Mapping[str, str]) -> bool:
    """Returns whether a row's label differs from its prediction. `cells` go by their column's key.

    >>> is_corrected("stork", {"predicted": "heron"}), is_corrected("1", {"predicted": "1.0"})
    (True, False)
    """
    if PREDICTED not in cells:
        return False
    predicted = class_name(cells[PREDICTED])
    return unify_spellings([label], [predicted])[label] != predicted
