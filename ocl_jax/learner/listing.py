"""Finds the image files among what the user names, without holding a list of them."""

import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ocl_jax._files import path_of
from ocl_jax._text import counted, printable
from ocl_jax.data.files import File, walk
from ocl_jax.data.images import is_image_name
from ocl_jax.data.manifest import importers
from ocl_jax.data.manifest.grids import is_table_name
from ocl_jax.data.manifest.layout import Layout
from ocl_jax.data.parts import role_of
from ocl_jax.data.source import Origin
from ocl_jax.errors import UserError

Place = str | os.PathLike[str]
Places = Place | Iterable[Place]


class Flags(Layout):
    """The options for reading folders and tables, as the model folder's commands spell them."""

    prefix = "--"


USUAL = Flags()


def existing(places: Places) -> list[Path]:
    """Returns one path or several as a list, and refuses one that does not exist."""
    is_one = isinstance(places, str) or not isinstance(places, Iterable)
    given: list[Any] = [places] if is_one else list(places)  # type: ignore[arg-type]
    if not all(isinstance(place, str | os.PathLike) for place in given):
        raise UserError("give paths of files or folders; save an image in memory first")
    paths = [path_of(place) for place in given]
    for place, path in zip(given, paths, strict=True):
        if not os.fspath(place) or not os.path.lexists(path):
            raise UserError(f"there is no file or folder {os.fspath(place)!r}")
    return paths


def images(places: Iterable[Path], model: Path, layout: Layout = USUAL) -> Iterator[str]:
    """Yields each named file, whatever its name, and the images below each named folder."""
    for place in places:
        yield from _below(place, model, layout) if place.is_dir() else [str(place)]


def to_train_on(places: Iterable[Path], model: Path, layout: Layout = USUAL) -> Iterator[str]:
    """Yields the named files and folders' images, less the held-out parts of a divided folder."""
    for place in places:
        if place.is_dir():
            yield from _below(place, model, layout, held_out(place, model, layout))
        else:
            yield str(place)


def held_out(folder: Path, model: Path, layout: Layout) -> dict[str, str]:
    """Returns the path and the part of each image that folders or tables keep from training."""

    def files() -> Iterator[File]:
        return (File(name, location) for name, location, _ in walk(folder, model))

    # Most piles have no parts, and need not be held in memory to tell so.
    if (
        not any(role_of(file.name) or is_table_name(file.name) for file in files())
        and not layout.test_part
    ):
        return {}
    found = importers.held_out_among(list(files()), layout)
    return {str(file.location): part for file, part in found.items()}


def _below(
    folder: Path, model: Path, layout: Layout, unused: Mapping[str, str] = {}
) -> Iterator[str]:
    """Yields the path of each image below a folder but outside the model, then logs the count."""
    found, others, example = 0, 0, ""
    for name, location, _ in walk(folder, model):
        if layout.ignores(name):
            continue
        if not is_image_name(name):
            others, example = others + 1, example or location
        elif location not in unused:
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
    """Returns the error for a folder without images, which may hold another file."""
    only = f", only other files such as {printable(other_file)}" if other_file else ""
    return UserError(f"there are no images in {folder}{only}")
