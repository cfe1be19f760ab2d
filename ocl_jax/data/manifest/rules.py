"""Refuses the classes of a manifest that may not be meant as classes, until the user says."""

import collections
import re
from collections.abc import Collection, Iterable, Mapping, Sequence

from ocl_jax.data import naming, parts
from ocl_jax.data.manifest.folders import Place
from ocl_jax.data.manifest.layout import Layout
from ocl_jax.data.manifest.manifest import Row
from ocl_jax.data.source import Source
from ocl_jax.errors import UserError

_MASK_AFFIX = re.compile(rf"^({naming.MASK})[ ._-]|[ ._-]({naming.MASK})$", re.IGNORECASE)
_MOST_GRADES = 5  # Such as the half stars of a rating.
_MASKS, _PART, _PILE = "masks or annotations", "a part", "a folder of unsorted images"


def check_folders(
    rows: Sequence[Row], places: Mapping[str, Place], layout: Layout, known: Collection[str]
) -> None:
    """Refuses a folder of a class, or within one, that looks like a part, masks or annotations.

    Args:
        rows: The images in use, which their folders label.
        places: The meaning of each one's folder.
        layout: The user's options.
        known: The classes that a model has already.
    """
    inside = collections.defaultdict(set)
    for folder in sorted({row.file.folder for row in rows} & places.keys()):
        inside[places[folder].label].add(places[folder].below)
    inside.pop("", None)
    words = collections.Counter(map(parts.other_words, inside))
    # `valid` beside `invalid`, and `mask` beside `no_mask`, are classes.
    opposites = {
        m[2]
        for n in inside
        if (m := re.fullmatch("(in|non|not|no|un|without)(.+)", naming.plainly(n)))
    }
    doubts = {}
    for label, below in inside.items():
        own, role = parts.other_words(label), parts.role_of(label)
        if label in known or naming.plainly(label) in (*opposites, "train", "training"):
            pass
        elif role and (not own or (role in parts.HELD_OUT and words[own] > 1)):
            doubts[label] = _PART  # Such as `test`, or `heron_test` beside `heron`.
        elif not own or naming.say_masks(own):
            doubts[label] = _MASKS if own else _PILE
        for name in sorted({name for names in below for name in names} - {label}):
            rest = [word for word in parts.other_words(name) if word not in own]
            if naming.say_masks(rest):
                doubts[name] = _MASKS
            elif not rest and parts.role_of(name) in parts.HELD_OUT:
                doubts[name] = _PART
    for kind in (_MASKS, _PART, _PILE):
        if names := [n for n in doubts if doubts[n] == kind and not layout.allows(n)][:20]:
            is_test = kind == _PART and names[0] in inside and not any(row.part for row in rows)
            raise UserError(
                f"The folder {names[0]} looks like {kind}, not like a class; say "
                f"{layout.flag('test_part', names[0]) + ' or ' if is_test else ''}"
                f"{layout.flag('ignore', *names)} or {layout.flag('allow_classes', *names)}; or "
                "give a table of labels, or the path of the folder that holds the classes or parts."
            )
    _check_namesakes((row for row in rows if row.label and not layout.allows(row.label)), layout)
    if any(not (label in known or layout.allows(label)) for label in inside):
        _check_shared_folders(inside, layout)


def _check_shared_folders(inside: Mapping[str, set[tuple[str, ...]]], layout: Layout) -> None:
    """Refuses classes that all hold the same folders: they may be parts, folds or domains."""
    held = [{names[0] for names in below if names} for below in inside.values()]
    shared = sorted(set.intersection(*held))
    if len(held) > 1 and len(shared) > 1 and 2 * len(shared) > min(map(len, held)):
        first, second, *_ = inside
        raise UserError(
            f"{first} and {second} hold the same folders, such as {shared[0]} and {shared[1]}, "
            "which may be the real classes. If so, give the path of one, or say "
            f"{layout.flag('train_part', 'NAME')} and {layout.flag('test_part', 'NAME')}; if not, "
            f"say {layout.flag('allow_classes', *(inside if len(inside) <= 20 else '*'))}."
        )


def _check_namesakes(rows: Iterable[Row], layout: Layout) -> None:
    """Refuses a class whose images mostly come in pairs, as `1.jpg` and `1.png` or `1_mask.png`."""
    groups: dict[str, dict[tuple[str, str], list[str]]] = collections.defaultdict(dict)
    for file, label, _ in rows:
        stem = _MASK_AFFIX.sub("", file.base.rpartition(".")[0])
        groups[label].setdefault((file.folder, stem), []).append(file.base)
    for label, stems in groups.items():
        pairs = [(stem, names) for stem, names in stems.items() if len(names) > 1]
        if 2 * len(pairs) > len(stems):
            (folder, stem), names = pairs[0]
            first, *_, last = sorted(names, key=lambda name: (len(name), name.endswith("png")))
            raise UserError(
                f"Most images of {label} have a namesake, as {folder}{first} has {last}, which may "
                f"be its mask; say {layout.flag('ignore', last.replace(stem, '*', 1))} or "
                f"{layout.flag('allow_classes', label)}."
            )


def check_labels(
    labels: Iterable[str], layout: Layout, known: Collection[str] = (), *, are_cells: bool = False
) -> None:
    """Refuses a label that may mean none, as `NA` may, or a cell that joins or respells others."""
    counts = collections.Counter(labels)
    classes = {*counts, *known}
    new = sorted(name for name in classes.difference(known) if not layout.allows(name))
    cells = sorted(new, key=counts.__getitem__, reverse=True) if are_cells else []
    fractions = [name for name in cells if re.fullmatch(r"-?\d*[.,]\d*[1-9]0*", name[:99])]
    if len(fractions) > _MOST_GRADES:
        raise UserError(
            f"{len(fractions):,} labels are fractions, such as {fractions[0]}, so they may be "
            f"measurements; say {layout.flag('label_column', 'NAME')}, or "
            f"{layout.flag('allow_classes', '*')}."
        )
    for doubt, names in (
        ("mean that an image has none", list(filter(naming.may_mean_no_label, new))),
        ("join several", [name for name in cells if _joins(name, classes)]),
        ("another spelling of one", _respelled(cells)),
    ):
        if names:
            raise UserError(
                f"The label {names[0]!r} may be a class, or {doubt}; correct it, or say "
                f"{layout.flag('allow_classes', *names[:20])}, or "
                f"{layout.flag('no_label', *names[:20])} to leave such images out."
            )


def labeled_only(source: Source, layout: Layout) -> Source:
    """Holds the class names of arrays and shards to the same words, and drops what has no label."""
    names = tuple(name for name in source.class_names if not layout.means_no_label(name))
    check_labels(names, layout)
    if names == source.class_names:
        return source
    numbers = [names.index(name) if name in names else None for name in source.class_names]
    dropped = ", ".join(sorted(set(source.class_names) - set(names)))
    return source.renumbered(names, numbers, f"images labeled {dropped} are left out")


def _respelled(names: Iterable[str]) -> list[str]:
    """Returns the words that are an earlier one typed in another way; no letter or number.

    >>> _respelled(["heron", "Heron.", "a", "A", "007", "7", "stork"])
    ['Heron.']
    """
    is_symbol = re.compile(r"(?a)[a-zA-Z]|[\d.,+-]+").fullmatch
    return [pair[0] for pair in naming.lookalikes(names) if not all(map(is_symbol, pair))]


def _joins(name: str, classes: set[str]) -> bool:
    """Returns whether a name consists of other classes, or lists one beside anything else.

    >>> [_joins(name, {"a", "b c", "d"}) for name in ("a d", "a, b c", "a;x", "a x", "a/x")]
    [True, True, True, False, False]
    """
    listed, *splits = (
        [piece.strip() for piece in re.split(between, name)]
        for between in ("[;|]", "[,/+&]| and | or ", r"[\s,/+&]+")
    )
    are_all_classes = any(len(set(pieces)) > 1 and classes >= set(pieces) for pieces in splits)
    return are_all_classes or (len(listed) > 1 and not classes.isdisjoint(listed))
