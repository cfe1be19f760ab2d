"""The importer of class folders: which folder above an image is its part, and which its class."""

import collections
import contextlib
from collections.abc import Collection, Sequence
from typing import NamedTuple

from ocl_jax.data import naming
from ocl_jax.data.manifest.layout import Layout
from ocl_jax.data.parts import (
    HELD_OUT,
    MIXED,
    TRAIN,
    is_divided,
    other_words,
    role_of,
    shared_folder,
)
from ocl_jax.errors import UserError

# Each folder that holds images, such as "train/heron/", and the names in it with no meaning yet.
_Tree = dict[str, tuple[str, ...]]


class Place(NamedTuple):
    """What a folder says of the images directly in it.

    Attributes:
        part: The name of their part, or "".
        label: The name of their class, or "".
        below: The names of the folders between their class's folder and them.
    """

    part: str
    label: str
    below: tuple[str, ...] = ()


def places(
    folders: Collection[str], layout: Layout, known: Sequence[str] | None = None
) -> dict[str, Place]:
    """Returns the meaning of each folder, but for those that lie outside all parts.

    Args:
        folders: The folders that hold images, each ending in `/`; "" for the root itself.
        layout: The user's options.
        known: For a delivery to a model, the model's classes. Unlike a whole data set, a delivery
            may well have a single class.
    """
    tree, wrapper = {folder: tuple(filter(None, folder.split("/"))) for folder in folders}, ""
    while (lone := _lone_folder(tree)) and not _is_lone_class(lone, tree, layout, known):
        tree, wrapper = _subtrees(tree)[lone], lone
    subtrees = _subtrees(tree)
    if _has_parts_within_classes(subtrees):
        return {
            folder: _place(n[1] if _is_bare(n[1]) else role, (n[0], *n[2:]))
            for folder, n in tree.items()
            if len(n) > 1 and (role := role_of(n[1]))
        }
    parts = _parts(tree, layout)
    if not parts:
        part = wrapper if _is_bare(wrapper) else ""
        return {folder: _place(part, names) for folder, names in tree.items()}
    wrappers = {_wrapper_of_classes(parts[p]) for p in parts if role_of(p) not in HELD_OUT}
    for part, within in parts.items():
        if (lone := _lone_folder(within)) and lone in wrappers:  # As in `train/images/heron`.
            parts[part] = _subtrees(within)[lone]
    return {f: _place(part, names) for part, within in parts.items() for f, names in within.items()}


def parts_of(folders: Collection[str], layout: Layout) -> dict[str, str]:
    """Returns the part of each folder or "", for images whose classes do not come from folders."""
    with contextlib.suppress(UserError):
        found = places(folders, layout)
        if len({place.part for place in found.values()}) > 1:
            return {folder: found[folder].part if folder in found else "" for folder in folders}
    # As in `images/` beside `test/`. Folders that all images are in say nothing.
    root = shared_folder(folders) if folders else ""
    names = {folder: folder.removeprefix(root).split("/") for folder in folders}
    held_out = {n for own in names.values() for n in own if _is_bare(n) and role_of(n) in HELD_OUT}
    parts = {folder: next((n for n in own if n in held_out), "") for folder, own in names.items()}
    return dict.fromkeys(folders, "") if all(parts.values()) else parts


def _place(part: str, names: tuple[str, ...]) -> Place:
    return Place(part, naming.tidy(names[0]) if names else "", names[1:])


def _is_bare(name: str) -> bool:
    """Returns whether a name says a part and nothing else, as `test` and `val_images` do."""
    return bool(role_of(name)) and not other_words(name)


def _subtrees(tree: _Tree) -> dict[str, _Tree]:
    """Returns what is below each top folder."""
    found: dict[str, _Tree] = collections.defaultdict(dict)
    for folder, names in sorted(tree.items()):
        if names:
            found[names[0]][folder] = names[1:]
    return dict(found)


def _lone_folder(tree: _Tree) -> str:
    """Returns the folder that all images are below, such as an archive's own, or ""."""
    tops = {names[:1] for names in tree.values()}
    return "".join(tops.pop()) if len(tops) == 1 else ""


def _wrapper_of_classes(tree: _Tree) -> str:
    """Returns the lone folder if it holds several folders and no image of its own, or ""."""
    within = _subtrees(tree).get(lone := _lone_folder(tree), {})
    return lone if all(within.values()) and len(_subtrees(within)) > 1 else ""


def _is_lone_class(lone: str, tree: _Tree, layout: Layout, known: Sequence[str] | None) -> bool:
    if known is None or (lone in known and not role_of(lone)):
        return known is not None
    within = _subtrees(tree)[lone]
    if _is_bare(lone) and all(within.values()):
        return False
    if inner := _lone_folder(within):
        return inner not in known and _is_lone_class(inner, within, layout, known)
    are_classes = not known or not _subtrees(within).keys().isdisjoint(known)
    return not (_parts(within, layout) or (_wrapper_of_classes(tree) and are_classes))


def _has_parts_within_classes(subtrees: dict[str, _Tree]) -> bool:
    """Returns whether the folders are like `heron/train`, `heron/test` and `stork/train`."""
    inner = [_subtrees(within) for within in subtrees.values()]
    return (
        len(inner) > 1
        and not all(map(role_of, subtrees))
        and is_divided(name for names in inner for name in names)
        and all(TRAIN in map(role_of, n) or (n and all(map(_is_bare, n))) for n in inner)
    )


def _parts(tree: _Tree, layout: Layout) -> dict[str, _Tree]:
    """Returns what is below each part, or nothing if the top folders are classes.

    "train" is also a class, of CIFAR-100 for one. It is a part beside another part, or where it
    holds more folders than lie beside it.
    """
    tops, said = _subtrees(tree), {*layout.train_parts, layout.test_part}
    parts = {
        # Unpacking often doubles a folder: `test/test`.
        name: _subtrees(within)[name] if _lone_folder(within) == name else within
        for name, within in tops.items()
        if name in said or (role_of(name) and not layout.names_class(name))
    }
    sizes = {name: len(_subtrees(within)) for name, within in parts.items()}
    trains = [n for n in parts if n in layout.train_parts or role_of(n) in (TRAIN, MIXED)]
    held_out = [name for name in parts if role_of(name) in HELD_OUT]
    others = [name for name in tops if name not in parts]
    if not trains and layout.test_part in parts and others:
        rest = {folder: names for folder, names in tree.items() if names[:1] != (layout.test_part,)}
        return {"": rest, layout.test_part: parts[layout.test_part]}
    if not trains:
        are_parts = len(parts) > 1 and (all(sizes.values()) or len(set(map(role_of, parts))) > 1)
        return parts if are_parts and not others else {}
    train = max(trains, key=sizes.__getitem__)
    if said & set(parts) or any(_is_bare(name) or sizes[name] * sizes[train] for name in held_out):
        return parts
    if not others:
        is_alone = len(tree) == 1 and not sizes[train]
        return parts if (len(trains) == 1 or sizes[train]) and not is_alone else {}
    if sizes[train] <= len(others) or not all(parts[train].values()):
        return {}
    if len(parts) > len(trains):
        return parts
    raise UserError(
        f"The folder {train} holds {sizes[train]} folders and lies beside {others[0]}, so it may "
        f"be a part or a class; say which with {layout.flag('train_part', train)} or "
        f"{layout.flag('allow_classes', train)}."
    )
