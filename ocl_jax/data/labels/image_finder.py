"""Finds the image that a table's cell means, by its path, its id or Label Studio's address."""

import collections
import functools
import os
import posixpath
import re
import unicodedata
import urllib.parse
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from ocl_jax.data.files import File, walk
from ocl_jax.data.images import is_image_name
from ocl_jax.data.labels.table_files import TableError
from ocl_jax.data.parts import HELD_OUT, TRAIN, role_of, shared_folder

# Label Studio puts eight random digits before an uploaded file's name.
_UPLOAD = re.compile(r"(?:^|/)upload/\d+/[0-9a-f]{8}-([^/]+)$")
_LOCAL_FILES = re.compile(r"/data/local-files/?\?d=")
_URL = re.compile(r"\w{2,}://")
_ABSOLUTE = re.compile(r"/|[A-Za-z]:/|~/")


class ImageFinder:
    """Looks for a table's images among the files of a data set."""

    def __init__(self, list_files: Callable[[], Iterable[File]]) -> None:
        """`list_files` is called only when it is needed."""
        self._list_files = list_files

    def find(self, cell: str, folder: str, role: str | None, anywhere: bool) -> File | None:
        """Returns the one image that a cell means, if there is any.

        Args:
            cell: A path, the end of one, an id or an address.
            folder: The table's folder among the files.
            role: The role of the row's part. An id may recur in the folders of several parts.
            anywhere: Whether a relative path may start in any folder, not only in the table's.

        Raises:
            TableError: If several images fit equally.
        """
        if exact := self.exactly(cell, folder):
            return exact
        found = self._candidates(cell)
        path, is_address = _as_path(cell)
        if not (anywhere or is_address or _ABSOLUTE.match(path)):
            depth = posixpath.normpath(folder + path).count("/")
            found = [f for f in found if f.name.startswith(folder) and f.name.count("/") == depth]
        found = [file for file in found if file.name.startswith(folder)] or found
        roles = {file: _role_seen_from(folder, file) for file in found}
        if role == TRAIN:
            found = [file for file in found if roles[file] not in HELD_OUT]
        found = [file for file in found if roles[file] == (role or TRAIN)] or found
        if len(found) > 1:
            raise TableError(
                f"{cell!r} may mean {found[0].name} or {found[1].name}; write its folder and its "
                "extension into the table"
            )
        return found[0] if found else None

    def names_image(self, cell: str) -> bool:
        """Returns whether a cell could mean an image."""
        return bool(cell and (self.exactly(cell, "") or self._candidates(cell)))

    def missing(self, cell: str, folder: str) -> File:
        """Returns a stand-in for an image that is not there, to be named with the damaged ones."""

        def fail() -> None:
            raise FileNotFoundError("no such file")

        return File(folder + cell.replace("\\", "/"), fail)

    def exactly(self, cell: str, folder: str) -> File | None:
        """Returns the file at a path from the table's folder, if there is one."""
        return self._by_name.get(_nfc(posixpath.normpath(folder + cell.replace("\\", "/"))))

    def _candidates(self, cell: str) -> list[File]:
        path, is_address = _as_path(cell)
        *folders, base = posixpath.normpath(_nfc(path)).split("/")
        if upload := _UPLOAD.search(_nfc(path)):  # The stored copy, or else the original.
            return self._by_key.get(base) or self._by_key.get(_as_uploaded(upload[1]), [])
        for key in (base, _loosely(base)):
            found = self._by_key.get(key, [])
            if is_address or _ABSOLUTE.match(path):  # Of another machine, so only its end counts.
                fitting = _longest_ends(found, folders, is_address)
            else:
                fitting = [f for f in found if _shared_end(f, folders) == len(folders)]
            if fitting:
                return fitting
        return []

    @functools.cached_property
    def _by_name(self) -> dict[str, File]:
        return {_nfc(file.name): file for file in self._list_files() if is_image_name(file.name)}

    @functools.cached_property
    def _by_key(self) -> dict[str, list[File]]:
        found = collections.defaultdict(list)
        for name, file in self._by_name.items():
            base = name.rpartition("/")[2]
            stem = base.rpartition(".")[0]
            for key in {base, stem, _loosely(base), _loosely(stem), _as_uploaded(base)}:
                found[key].append(file)
        return dict(found)


class DiskImageFinder(ImageFinder):
    """For a table that is named by itself, whose paths may lead anywhere on the disk."""

    def __init__(self, table: Path, exclude: Path) -> None:
        """Ids are looked for below the table's folder, though not in `exclude`."""
        self._folder = table.parent
        super().__init__(functools.partial(_readable_files, self._folder, exclude))

    def missing(self, cell: str, folder: str) -> File:
        """Returns the file where it would be beside the table."""
        path = cell.replace("\\", "/")
        return File(path, str(self._folder / path))

    def exactly(self, cell: str, folder: str) -> File | None:
        """Returns the file at a path from the table's folder, or else from the working folder."""
        slashed = cell.replace("\\", "/")
        for base in (self._folder, Path()):
            for path in (base / cell, _as_stored(base, slashed)):
                if os.path.lexists(path) and not os.path.isdir(path):  # noqa: PTH112
                    return File(posixpath.normpath(slashed), str(path))
        return None


def _readable_files(folder: Path, exclude: Path) -> Iterator[File]:
    return (File(name, at) for name, at, _ in walk(folder, exclude, skip_closed=True))


def _nfc(text: str) -> str:
    return unicodedata.normalize("NFC", text)


def _as_stored(base: Path, path: str) -> Path:
    """Returns a path with each part's accents composed or not, as the disk has them."""
    for part in Path(path).parts:
        spellings = (base / unicodedata.normalize(form, part) for form in ("NFC", "NFD"))
        base = next(filter(os.path.lexists, spellings), base / part)
    return base


def _as_path(cell: str) -> tuple[str, bool]:
    """Returns the path in a cell, and whether it came from a server's address."""
    if local := _LOCAL_FILES.search(cell):
        return urllib.parse.unquote(cell[local.end() :]).replace("\\", "/"), True
    if _URL.match(cell) or cell.startswith("/data/upload/"):
        return urllib.parse.unquote(cell.partition("?")[0]), True
    return cell.replace("\\", "/"), False


def _loosely(name: str) -> str:
    """Returns a key that survives Windows and a spreadsheet. No name has the `/` that marks it.

    >>> _loosely("Cat.JPG"), _loosely("007"), _loosely("7.0")
    ('/cat.jpg', '/7', '/7')
    """
    number = re.fullmatch(r"(\d+)([.,]0+)?", name)
    return "/" + ((number[1].lstrip("0") or "0") if number else name.casefold())


def _as_uploaded(name: str) -> str:
    """Returns a key for a name as Label Studio stores it.

    >>> _as_uploaded("my cat (1).jpg")
    '//my_cat_1.jpg'
    """
    return "//" + re.sub(r"[^-\w.]", "", name.replace(" ", "_"))


def _role_seen_from(folder: str, file: File) -> str | None:
    return role_of(file.folder.removeprefix(shared_folder([folder, file.folder])))


def _shared_end(file: File, folders: list[str]) -> int:
    """Returns how many of the folders just above a file are the last of these."""
    own = _nfc(file.name).casefold().split("/")[:-1]
    pairs = enumerate(zip(reversed(own), reversed(folders), strict=False))
    return next((i for i, (a, b) in pairs if a != b.casefold()), min(len(own), len(folders)))


def _longest_ends(found: list[File], folders: list[str], is_address: bool) -> list[File]:
    ends = {file: _shared_end(file, folders) for file in found}
    longest = max(ends.values(), default=0)
    # A name alone, in another folder, is too often another image: every camera has a 0001.jpg.
    return [f for f in found if ends[f] == longest and (longest or is_address or not f.folder)]
