"""The data sets that have a name: their shape, their official files and their class numbers."""

import dataclasses
import difflib
import re
from collections.abc import Callable

from ocl_jax.data.naming import numerals, sort_names
from ocl_jax.data.readers import stanford_cars
from ocl_jax.data.source import OtherDataError, Source
from ocl_jax.errors import UserError

TFDS_PREFIX = "tfds:"

_Names = tuple[str, ...]
# The official class names, and for each of them the name that a copy uses.
_Order = tuple[_Names, _Names]


@dataclasses.dataclass(frozen=True)
class Download:
    """An official file.

    Attributes:
        url: Where it is served.
        sha256: Its digest.
        other_copy: A Hugging Face data set to suggest if the download fails. It is never taken
            unasked, since its images are not known to be in the official order.
    """

    url: str
    sha256: str
    other_copy: str = ""


def _as_stored(names: _Names) -> _Order:
    return names, names


@dataclasses.dataclass(frozen=True)
class Entry:
    """What is known of a data set. Zero stands for "any".

    Attributes:
        classes: The number of classes.
        native_size: The side of the stored images.
        default_size: The side to resize to when the user names none.
        downloads: The official files, if they are openly served.
        order: Puts a copy's class names in the order of their official numbers.
    """

    classes: int = 0
    native_size: int = 0
    default_size: int = 0
    downloads: tuple[Download, ...] = ()
    order: Callable[[_Names], _Order] = _as_stored


def _by_wnid(names: _Names) -> _Order:
    are_wnids = all(re.fullmatch(r"n\d{8}", name) for name in names)
    return _as_stored(tuple(sorted(names)) if are_wnids else names)


def _by_digit(names: _Names) -> _Order:
    if not all(map(str.isdecimal, names)):
        return _as_stored(names)
    return numerals(10), tuple(sorted(names, key=lambda name: int(name) % 10))  # 10 is digit 0.


def _by_car(names: _Names) -> _Order:
    official = stanford_cars.official_names()
    if all(map(str.isdecimal, names)):
        return official, sort_names(names)

    def letters(name: str) -> str:  # Folders cannot spell the "/" in "Ram C/V".
        return re.sub("[^a-z0-9]", "", name.lower())

    stored = {letters(name): name for name in names}
    if missing := [name for name in official if letters(name) not in stored]:
        raise OtherDataError(
            f"This copy of stanford_cars has no class {missing[0]!r}, so its official class "
            "numbers are unknown; other data goes by the name custom."
        )
    return official, tuple(stored[letters(name)] for name in official)


_CIFAR = "https://www.cs.toronto.edu/~kriz/"
_SVHN = "http://ufldl.stanford.edu/housenumbers/"

CATALOG = {
    "digits": Entry(classes=10, native_size=8),
    "cifar10": Entry(
        classes=10,
        native_size=32,
        downloads=(
            Download(
                _CIFAR + "cifar-10-binary.tar.gz",
                "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd",
                other_copy="uoft-cs/cifar10",
            ),
        ),
    ),
    "cifar100": Entry(
        classes=100,
        native_size=32,
        downloads=(
            Download(
                _CIFAR + "cifar-100-binary.tar.gz",
                "58a81ae192c23a4be8b1804d68e518ed807d710a4eb253b1f2a199162a40d8ec",
                other_copy="uoft-cs/cifar100",
            ),
        ),
    ),
    "tiny_imagenet": Entry(
        classes=200,
        native_size=64,
        downloads=(
            Download(
                "https://cs231n.stanford.edu/tiny-imagenet-200.zip",
                "6198c8ae015e2b3e007c7841da39ec069199b9aa3bfa943a462022fe5e43c821",
            ),
        ),
        order=_by_wnid,
    ),
    "svhn": Entry(
        classes=10,
        native_size=32,
        downloads=(
            Download(
                _SVHN + "train_32x32.mat",
                "435e94d69a87fde4fd4d7f3dd208dfc32cb6ae8af2240d066de1df7508d083b8",
            ),
            Download(
                _SVHN + "test_32x32.mat",
                "cdce80dfb2a2c4c6160906d0bd7c68ec5a99d7ca4831afa54f09182025b6a75b",
            ),
        ),
        order=_by_digit,
    ),
    "stanford_cars": Entry(classes=196, default_size=224, order=_by_car),
    "imagenet32": Entry(classes=1000, native_size=32),
    "custom": Entry(),
    "features": Entry(),
}


def look_up(name: str) -> Entry:
    """Returns the entry for `name`. Nothing is known in advance of a `tfds:` set."""
    if name.startswith(TFDS_PREFIX):
        # TFDS would look up `namespace:name` in a remote index.
        if not re.fullmatch(r"tfds:\w+(/[\w.-]+)?(:\d+(\.(\d+|\*)){2})?", name):
            raise UserError(f"{name!r} is not of the form tfds:name[/config][:version].")
        return Entry()
    if name not in CATALOG:
        close = difflib.get_close_matches(name.lower(), CATALOG, n=1)
        hint = f" Did you mean {close[0]}?" if close else ""
        raise UserError(
            f"Unknown data set {name!r}; choose {', '.join(CATALOG)} or tfds:NAME.{hint}"
        )
    return CATALOG[name]


def conform(name: str, source: Source) -> Source:
    """Checks the classes of `source` against those of `name`, and numbers them officially."""
    entry, stored = look_up(name), source.class_names
    if not entry.classes or not stored:
        return source
    if len(stored) != entry.classes:
        raise OtherDataError(
            f"The data has {len(stored)} classes, but {name} has {entry.classes}; other data goes "
            "by the name custom."
        )
    if len(set(stored)) < len(stored):  # ImageNet has two classes called "crane".
        return source
    official, ordered = entry.order(stored)
    return source.renumbered(official, [*map(ordered.index, stored)])
