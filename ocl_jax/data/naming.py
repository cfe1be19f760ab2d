"""The names that people give to classes, and the numbers that classes get."""

import collections
import decimal
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from ocl_jax.data.source import NO_LABEL
from ocl_jax.errors import UserError

IGNORE = "ignore"
# In cells and in folders alike, as `plainly` spells them.
NO_LABEL_WORDS = (IGNORE, "unlabeled", "unlabelled", "notlabeled", "notlabelled", "nolabel")
_MAYBE_NO_LABEL = (
    *("na", "nan", "null", "none", "nil", "unknown", "undefined", "missing", "tbd", "todo"),
    *("unsorted", "unclassified", "uncategorized", "uncategorised", "unassigned", "unsure"),
    *("notsure", "unclear", "uncertain", *NO_LABEL_WORDS),
)
# A spreadsheet saves an error and a truth value in its own language.
FAILED_FORMULA = re.compile(r"#(N/?[ABDV]|Н/Д|\S{2,}[!?])")  # noqa: RUF001
_TRUE = "TRUE 1 YES Y VRAI WAHR VERDADERO VERDADEIRO VERO WAAR SANT SAND SANN TOSI PRAWDA ИСТИНА"
_FALSE = "FALSE 0 NO N FAUX FALSCH FALSO ONWAAR FALSKT FALSK USANN EPÄTOSI FAŁSZ ЛОЖЬ"
_TRUTH = dict.fromkeys([*_TRUE.split(), "X", "OK", "✓", "✔"], True)
_TRUTH |= dict.fromkeys([*_FALSE.split(), ""], False)

MASK = (
    "mask|gt|ground[ _]?truth|anno|annotation|label|seg|segmentation|trimap|depth|thumb|thumbnail"
)
# Only such words, or a plural that leaves no doubt: `GT` may be part of a car's name.
_MASK_FOLDER = re.compile(rf"(({MASK})s? ?)+|.*\b(masks|annotations|ground ?truths?)\b.*")
_WHOLE_NUMBER = re.compile(r"(-?\d+)[.,]0{1,2}")


def tidy(text: str) -> str:
    """Returns a folder's name or a cell without outer spaces, and with its accents composed."""
    # macOS stores accents decomposed, so one class could otherwise have two spellings.
    return unicodedata.normalize("NFC", text).replace("\N{NO-BREAK SPACE}", " ").strip()


def plainly(name: str) -> str:
    """Returns only the letters and digits of a name, in lower case."""
    return re.sub(r"[\W_]", "", name.casefold())


def class_name(text: str) -> str:
    """Returns the class that a text stands for; "" if it is a word for no label.

    >>> class_name(" heron "), class_name("Ignore"), class_name("_unlabeled")
    ('heron', '', '')
    """
    return "" if plainly(text) in NO_LABEL_WORDS else tidy(text)


def may_mean_no_label(name: str) -> bool:
    """Returns whether people use a name both for a class and for the lack of one.

    >>> [may_mean_no_label(name) for name in ("-1", "N/A", "?", "Unknown", "1", "nail")]
    [True, True, True, True, False, False]
    """
    word = re.sub("(image|photo)s?$|data$", "", plainly(name))
    is_sign = re.fullmatch(r"-(1|9+|100)([.,]0+)?|[-?]+", name) or FAILED_FORMULA.fullmatch(name)
    return word in _MAYBE_NO_LABEL or bool(is_sign)


def say_masks(words: Iterable[str]) -> bool:
    """Returns whether the lower-case words of a folder's name promise masks or annotations."""
    return bool(_MASK_FOLDER.fullmatch(" ".join(words)))


def truth(cell: str) -> bool | None:
    """Returns the truth value or the tick in a cell; None if the cell holds anything else.

    >>> [truth(cell) for cell in ("Yes", "x", "1.0", "", "FALSCH", "2")]
    [True, True, True, False, False, None]
    """
    return _TRUTH.get(re.sub(r"(?<=\d)([.,]0+)?(E\+?0+)?$", "", cell.upper()))


def is_undecodable(text: str) -> bool:
    """Returns whether text carries bytes that were not UTF-8, as Python's file names may."""
    return any("\udc80" <= character <= "\udcff" for character in text)


def among_classes(labels: Iterable[str], classes: Sequence[str]) -> dict[str, str]:
    """Maps each test label to itself or, if it is no class, to the one class of the same number.

    >>> among_classes(["7", "8", "9"], ["007", "8", "08"])
    {'7': '007', '8': '8', '9': '9'}
    """
    padded = collections.defaultdict(list)
    for name in filter(str.isdecimal, classes):
        padded[name.lstrip("0")].append(name)
    same = {label: padded[label.lstrip("0")] if label.isdecimal() else [] for label in labels}
    return {label: found[0] if len(found) == 1 else label for label, found in same.items()}


def unify_spellings(names: Iterable[str], known: Sequence[str] = ()) -> dict[str, str]:
    """Maps each name to its class, where only spaces differ or a spreadsheet made `1.0` of `1`.

    Args:
        names: The class names that were read.
        known: Classes that exist already, and keep their spelling.

    >>> unify_spellings(["1.0", "2.0", "2", "3.0"], known=["1"])
    {'2': '2', '1.0': '1', '2.0': '2', '3.0': '3.0'}
    """
    shortest_first = sorted(set(names), key=lambda name: (len(name), name))
    spellings: dict[str, str] = {}
    for name in (*known, *shortest_first):
        spellings.setdefault(_as_meant(name), name)
    return {n: n if n in known else spellings[_as_meant(n)] for n in shortest_first}


def lookalikes(names: Iterable[str], known: Sequence[str] = ()) -> Iterator[tuple[str, str]]:
    """Yields each new class that differs from an earlier one only in how it is typed, and that one.

    >>> list(lookalikes(["Grey_Héron", "A+", "A-"], known=["grey heron", "007", "7"]))
    [('Grey_Héron', 'grey heron')]
    """
    spellings = {_as_typed_plainly(name): name for name in known}
    for name in names:
        first = spellings.setdefault(_as_typed_plainly(name), name)
        if _as_meant(first) != _as_meant(name) and name not in known:
            yield name, first


def lookalike_warnings(names: Iterable[str], known: Sequence[str] = ()) -> Iterator[str]:
    """Yields a warning for each pair of `lookalikes`."""
    return (f"{name!r} and {first!r} are two classes" for name, first in lookalikes(names, known))


def _as_meant(name: str) -> str:
    return found[1] if (found := _WHOLE_NUMBER.fullmatch(name)) else " ".join(name.split())


def _as_typed_plainly(name: str) -> str:
    text = unicodedata.normalize("NFKD", name).casefold().strip("'\"\u2018\u2019\u201c\u201d.? ")
    text = re.sub("[\u0300-\u036f]", "", text).replace("\u2019", "'")  # Accents.
    text = "".join(c for c in text if unicodedata.category(c) != "Cf")  # Invisible ones.
    if re.fullmatch(r"[+-]?\d+([.,]\d+)?(e[+-]?\d{1,3})?", text):
        return str(decimal.Decimal(text.replace(",", ".")).normalize())
    return re.sub(r"(?<=\w)[\s_\-\u2010-\u2015]+(?=\w)", "", text).lstrip("0")


def sort_names(names: Iterable[str]) -> tuple[str, ...]:
    """Returns the distinct class names in label order: as numbers if all are, or else as text.

    >>> sort_names(["10", "2", "2"]), sort_names(["b", "a10", "a2"])
    (('2', '10'), ('a10', 'a2', 'b'))
    """
    ordered = sorted(set(names))
    return tuple(
        sorted(ordered, key=decimal.Decimal) if all(map(str.isdecimal, ordered)) else ordered
    )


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


def match_by_name(
    values: np.ndarray, own: tuple[str, ...] | None, names: tuple[str, ...] | None, where: str
) -> np.ndarray:
    """Returns one file's flattened labels as the training part would have written them.

    Args:
        values: The labels.
        own: The class names that this file declares, if it does.
        names: The class names that the training part declares, if it does.
        where: What an error message calls the file.
    """
    if values.dtype.kind != "U":
        if not own or own == names:
            return values
        if wrong := values[(values < NO_LABEL) | (values >= len(own))].tolist():
            raise UserError(f"{where} names {len(own)} classes but has the label {wrong[0]}.")
        values = np.array([*own, ""])[values]
    if not names:
        return values
    index = {"": NO_LABEL} | {name: number for number, name in enumerate(names)}
    if unknown := sorted(set(values.tolist()) - index.keys()):
        raise UserError(
            f"{where} has the label {unknown[0]!r}, which is none of the {len(names)} classes "
            "that the training part names."
        )
    return np.array([index[name] for name in values.tolist()], np.int64)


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
