"""Which of the folders above an image is its part, and which its class.

Only the set of folders matters, so a pile of any size can be divided without holding its files.
"""

import contextlib
import dataclasses
from collections.abc import Collection, Sequence

from ocl_jax.data.parts import (
    HELD_OUT,
    ROLE_OF_WORD,
    TRAIN,
    is_divided,
    role_of,
    shared_folder,
)
from ocl_jax.errors import UserError

# Each folder that holds images, such as "train/heron/", and the names in it with no meaning yet.
_Tree = dict[str, tuple[str, ...]]
_HELD_OUT_WORDS = {word for word, role in ROLE_OF_WORD.items() if role in HELD_OUT}


class AmbiguousFolders(UserError):
    """The folders could be parts as well as classes."""


@dataclasses.dataclass(frozen=True)
class Place:
    """What a folder says of the images directly in it.

    Attributes:
        part: The name of their part; "" if there are no parts, and None outside all of them.
        name: The name of their class's folder, or "".
    """

    part: str | None
    name: str


def places(folders: Collection[str], known: Sequence[str] | None = None) -> dict[str, Place]:
    """Returns the meaning of each folder that holds images.

    Args:
        folders: Their names below the root, each ending in `/`; "" for the root itself.
        known: For a delivery to a model, the model's classes. Unlike a whole data set, a delivery
            may well have a single class.
    """
    tree = {folder: tuple(filter(None, folder.split("/"))) for folder in folders}
    wrapper = ""
    while (lone := _lone_folder(tree)) and not _is_lone_class(lone, tree, known):
        tree, wrapper = _below(tree, lone), lone
    if _has_parts_within_classes(tree):
        return {folder: _part_within_class(names) for folder, names in tree.items()}
    if not _has_parts(tree):
        _refuse_parts_within_some(tree)
        part = wrapper if wrapper.lower() in ROLE_OF_WORD else ""
        return {folder: Place(part, names[0] if names else "") for folder, names in tree.items()}
    found = {folder: Place(None, "") for folder, names in tree.items() if not names}
    parts = {part: _within_part(tree, part) for part in _children(tree)}
    wrappers = [_wrapper_of_classes(parts[part]) for part in parts if role_of(part) == TRAIN]
    for part, within in parts.items():
        if (lone := _lone_folder(within)) and lone in wrappers:  # As in `train/images/heron`.
            within = _below(within, lone)
        found |= {
            folder: Place(part if role_of(part) else None, names[0] if names else "")
            for folder, names in within.items()
        }
    return found


def parts_of(folders: Collection[str]) -> dict[str, str]:
    """Returns the part of each folder or "", for images whose classes do not come from folders."""
    with contextlib.suppress(AmbiguousFolders):
        found = {folder: place.part or "" for folder, place in places(folders).items()}
        if TRAIN in map(role_of, found.values()):
            return found
    # As in `images/` beside `test/`. Folders that all images are in say nothing.
    root = shared_folder(folders) if folders else ""
    names = {folder: folder.removeprefix(root).split("/") for folder in folders}
    found = {f: next((n for n in names[f] if n.lower() in _HELD_OUT_WORDS), "") for f in folders}
    return found if not all(found.values()) else dict.fromkeys(folders, "")


def _children(tree: _Tree) -> set[str]:
    return {names[0] for names in tree.values() if names}


def _grandchildren(tree: _Tree) -> dict[str, set[str]]:
    found: dict[str, set[str]] = {child: set() for child in _children(tree)}
    for names in filter(None, tree.values()):
        found[names[0]].update(names[1:2])
    return found


def _below(tree: _Tree, child: str) -> _Tree:
    return {folder: names[1:] for folder, names in tree.items() if names[:1] == (child,)}


def _lone_folder(tree: _Tree) -> str:
    """Returns the folder that all images are below, such as an archive's own, or ""."""
    children = _children(tree)
    return children.pop() if len(children) == 1 and all(tree.values()) else ""


def _within_part(tree: _Tree, part: str) -> _Tree:
    """Returns what is below a part's folder, which unpacking often doubles: `test/test`."""
    within = _below(tree, part)
    return _below(within, part) if _lone_folder(within) == part else within


def _wrapper_of_classes(tree: _Tree) -> str:
    """Returns the lone folder if it holds several folders and no image of its own, or ""."""
    lone = _lone_folder(tree)
    within = _below(tree, lone)
    return lone if all(within.values()) and len(_children(within)) > 1 else ""


def _is_lone_class(lone: str, tree: _Tree, known: Sequence[str] | None) -> bool:
    if known is None:
        return False
    if lone in known and not role_of(lone):
        return True
    within = _below(tree, lone)
    if lone.lower() in ROLE_OF_WORD and all(within.values()):
        return False
    if inner := _lone_folder(within):
        return inner not in known and _is_lone_class(inner, within, known)
    if _has_parts(within):
        return False
    are_classes = not known or not _children(within).isdisjoint(known)
    return not (_wrapper_of_classes(tree) and are_classes)


def _has_parts_within_classes(tree: _Tree) -> bool:
    """Returns whether the tree is like `heron/train`, `heron/test`, `stork/train`."""
    roles = [
        {role_of(_part_within_class((child, name)).part or "") for name in names}
        for child, names in _grandchildren(tree).items()
    ]
    found = set().union(*roles) - {None}
    are_all_parts = all(len(n) > 1 and n[1].lower() in ROLE_OF_WORD for n in tree.values())
    are_all_trained = len(roles) > 1 and all(TRAIN in own for own in roles)
    has_classes = not all(map(role_of, _children(tree)))
    return has_classes and TRAIN in found and len(found) > 1 and (are_all_parts or are_all_trained)


def _part_within_class(names: tuple[str, ...]) -> Place:
    if len(names) < 2:
        return Place(None, "")
    is_word = names[1].lower() in ROLE_OF_WORD
    return Place(names[1] if is_word else role_of(names[1]), names[0])


def _refuse_parts_within_some(tree: _Tree) -> None:
    """Refuses `download/train` and `download/test` beside other images."""
    for child, names in sorted(_grandchildren(tree).items()):
        if is_divided(names):
            raise AmbiguousFolders(
                f"The folder {child} holds a training and a test part, but there are images "
                f"beside it; give the path of {child}, or divide every class alike."
            )


def _has_parts(tree: _Tree) -> bool:
    """Returns whether the top folders are parts. "train" is also a class, of CIFAR-100 for one."""
    roles = {child: role_of(child) for child in sorted(_children(tree))}
    inside = {child: _within_part(tree, child) for child, role in roles.items() if role}
    classes = {child: len(_children(within)) for child, within in inside.items()}
    others = [child for child, role in roles.items() if not role]
    trains = [child for child, role in roles.items() if role == TRAIN]
    if not others:
        if len(trains) == 1 or any(classes[child] for child in trains):
            return len(roles) > 1 or not all(tree.values()) or bool(classes[trains[0]])
        kinds = set(roles.values())
        is_held_out = len(kinds) > 1 and kinds <= set(HELD_OUT)
        return len(roles) > 1 and (is_held_out or all(classes.values()))
    if not trains:
        _refuse_hidden_test_part(tree, others)
        return False
    train = max(trains, key=classes.__getitem__)
    if classes[train] > 1 and any(classes[child] for child in classes if roles[child] in HELD_OUT):
        return True
    if classes[train] <= len(others) or not all(inside[train].values()):
        return False
    if len(classes) == len(trains):
        raise AmbiguousFolders(
            f"The folder {train} holds {classes[train]} folders and lies beside {others[0]}, so "
            f"it may be a part or a class; give the path of {train} to learn the classes in it, "
            "or rename it."
        )
    return True


def _refuse_hidden_test_part(tree: _Tree, others: list[str]) -> None:
    """Refuses `test/heron` beside `heron`, or beside `photos/heron`."""
    below = _grandchildren(tree)
    elsewhere = {name for other in others for name in (other, *below[other])}
    for child in sorted(below):
        if child.lower() in _HELD_OUT_WORDS and len(below[child] & elsewhere) > 1:
            raise AmbiguousFolders(
                f"The folder {child} looks like a test part, but there is no training part; move "
                "the other classes' folders into a folder called train."
            )
