"""Keeps users' text from acting as a command in a terminal, or as a formula in a spreadsheet."""

import re
from typing import Any

_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")


def printable(text: str) -> str:
    """The text with its control characters spelled out, for a terminal or a picture."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def shortened(text: str, width: int = 50) -> str:
    """The printable text, cut to a width."""
    text = printable(text)
    return text if len(text) <= width else text[: width - 3] + "..."


def slug(text: str) -> str:
    """Returns a text's letters and digits, joined by hyphens and cut short, for a file's name.

    >>> slug("OpenACL+, 20% labels")
    'openacl-plus-20-labels'
    """
    words = re.findall(r"[a-z0-9]+", re.sub(r"(?<=[\w+])\+", " plus", text).lower())
    return "-".join(words)[:40].rstrip("-")


def is_formula(text: str) -> bool:
    """Whether a spreadsheet would compute a cell with this text."""
    return bool(_FORMULA.match(text))


def as_text_cell(cell: Any) -> Any:
    """A CSV cell, with an apostrophe before text that would be computed.

    Such text gets one more if it begins with apostrophes, so that `as_written` can undo each case.

    >>> as_text_cell("=1+1"), as_text_cell("'=1"), as_text_cell("a=1"), as_text_cell(-1)
    ("'=1+1", "''=1", 'a=1', -1)
    """
    return f"'{cell}" if isinstance(cell, str) and is_formula(cell.lstrip("'")) else cell


def as_written(cell: str) -> str:
    """Returns the text that `as_text_cell` made this cell of.

    >>> as_written("'=1+1"), as_written("''=1"), as_written("'a")
    ('=1+1', "'=1", "'a")
    """
    return cell.removeprefix("'") if is_formula(cell.lstrip("'")) else cell


def counted(count: int, one: str, several: str = "") -> str:
    """Returns a number with its noun.

    >>> counted(1, "image"), counted(1200, "class", "classes")
    ('1 image', '1,200 classes')
    """
    return f"{count:,} {one if count == 1 else several or one + 's'}"
