"""Keeps users' text inert in a terminal and in a spreadsheet."""

import re
from typing import Any

_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")


def shown(text: str) -> str:
    """The text with its control characters spelled out, for a terminal or a picture."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def is_formula(text: str) -> bool:
    """Whether a spreadsheet would compute a cell with this text."""
    return bool(_FORMULA.match(text))


def inert(cell: Any) -> Any:
    """A CSV cell, with an apostrophe before text that would be computed.

    >>> inert("=1+1"), inert("a=1"), inert(-1)
    ("'=1+1", 'a=1', -1)
    """
    return f"'{cell}" if isinstance(cell, str) and is_formula(cell) else cell
