"""Finds the image files among what the user names, without holding a list of them."""

import logging
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from ocl_jax._text import shown
from ocl_jax.data.images import is_image_name
from ocl_jax.data.readers.files import walk
from ocl_jax.errors import UserError

Place = str | os.PathLike[str]
Places = Place | Iterable[Place]

_log = logging.getLogger(__name__)


def existing(places: Places) -> list[Path]:
    """One path or several, as a list, once each is known to exist."""
    given = [places] if isinstance(places, str | os.PathLike) else list(places)
    paths = [Path(place).expanduser() for place in given]
    for place, path in zip(given, paths, strict=True):
        if not os.fspath(place) or not os.path.lexists(path):
            raise UserError(f"there is no file or folder {os.fspath(place)!r}")
    return paths


def images(places: Iterable[Path], model: Path) -> Iterator[str]:
    """Each named file, whatever its name, and the images below each named folder."""
    for place in places:
        if place.is_dir():
            yield from (location for _, location in below(place, model))
        else:
            yield str(place)


def below(folder: Path, model: Path) -> Iterator[tuple[str, str]]:
    """The name below `folder` and the path of each image. The model's own images are left out."""
    found, others, example = 0, 0, ""
    for name, location, _ in walk(folder, model):
        if is_image_name(name):
            found += 1
            yield name, location
        else:
            others, example = others + 1, example or location
    if not found:
        only = f", only other files such as {shown(example)}" if others else ""
        raise UserError(f"there are no images in {folder}{only}")
    if others:
        _log.warning("Files not named as images, left out: %d, such as %s", others, shown(example))
