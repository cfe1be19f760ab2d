"""Finds the image files among what the user names, without holding a list of them."""

import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from ocl_jax._files import path_of
from ocl_jax._text import counted, printable
from ocl_jax.data.files import File, walk
from ocl_jax.data.images import is_image_name
from ocl_jax.data.labels import folder_tree
from ocl_jax.data.origin import Origin
from ocl_jax.data.parts import HELD_OUT, role_of
from ocl_jax.errors import UserError

Place = str | os.PathLike[str]
Places = Place | Iterable[Place]


def existing(places: Places) -> list[Path]:
    """One path or several, as a list, once each is known to exist."""
    given = [places] if isinstance(places, str | os.PathLike) else list(places)
    paths = [path_of(place) for place in given]
    for place, path in zip(given, paths, strict=True):
        if not os.fspath(place) or not os.path.lexists(path):
            raise UserError(f"there is no file or folder {os.fspath(place)!r}")
    return paths


def images(places: Iterable[Path], model: Path) -> Iterator[str]:
    """Each named file, whatever its name, and the images below each named folder."""
    for place in places:
        yield from _below(place, model) if place.is_dir() else [str(place)]


def to_train_on(places: Iterable[Path], model: Path) -> Iterator[str]:
    """As `images`, but without a folder's held-out parts, unless it has no other."""
    for place in places:
        yield from _below(place, model, _held_out(place, model)) if place.is_dir() else [str(place)]


def _held_out(folder: Path, model: Path) -> dict[str, str]:
    """The part of each folder below this one that must not be trained on."""
    folders = {File(name, "").folder for name, _, _ in walk(folder, model) if is_image_name(name)}
    found = folder_tree.parts_of(folders)
    return {name: part for name, part in found.items() if role_of(part) in HELD_OUT}


def _below(folder: Path, model: Path, unused: Mapping[str, str] = {}) -> Iterator[str]:
    """The path of each image outside the model's own folder, and then a line on what was found."""
    found, others, example = 0, 0, ""
    for name, location, _ in walk(folder, model):
        if not is_image_name(name):
            others, example = others + 1, example or location
        elif File(name, location).folder not in unused:
            found += 1
            yield location
    if not found:
        raise no_images(folder, example)
    warnings = [f"files not named as images, left out: {others:,}, such as {example}"]
    origin = Origin(
        "a folder", unused=sorted(set(unused.values())), warnings=warnings if others else ()
    )
    origin.log(str(folder), counted(found, "image"))


def no_images(folder: Path, other_file: str) -> UserError:
    """The error for a folder without images, which may hold another file."""
    only = f", only other files such as {printable(other_file)}" if other_file else ""
    return UserError(f"there are no images in {folder}{only}")
