"""Finds the image that a table's cell means, by its path, the end of one, an id or an address.

An id, or the end of a path, must fit one image below the table's folder. Masks and ignored files
count only if no other image fits.
"""

import collections
import functools
import os
import posixpath
import re
import unicodedata
import urllib.parse
from collections.abc import Callable, Iterable
from pathlib import Path

from ocl_jax.data.files import File
from ocl_jax.data.images import is_image_name
from ocl_jax.data.manifest.layout import Layout
from ocl_jax.data.naming import say_masks
from ocl_jax.data.parts import HELD_OUT, TRAIN, other_words, role_of, shared_folder
from ocl_jax.errors import UserError

# A URL, or where Label Studio serves files. It puts eight random digits before an upload's name.
_ADDRESS = re.compile(r".*/data/local-files/?\?d=|\w{2,}://|/data/upload/")
_UPLOAD = re.compile(r"/upload/\d+/[0-9a-f]{8}-([^/]+)$")
ABSOLUTE = re.compile(r"/|[A-Za-z]:/|~/")


class Finder:
    """Looks for a table's images among the files of a data set."""

    def __init__(
        self, list_files: Callable[[], Iterable[File]], layout: Layout, on_disk: Path | None = None
    ) -> None:
        """Makes a finder.

        Args:
            list_files: Lists the files to look among, and is called only when that is needed.
            layout: The user's options.
            on_disk: The folder of a table that the user has named. Its paths may lead anywhere,
                from there or from the working folder.
        """
        self._list_files, self._layout, self._on_disk = list_files, layout, on_disk

    def exactly(self, cell: str, folder: str) -> File | None:
        """Returns the file at a path from the table's folder, if there is one."""
        path = cell.replace("\\", "/")
        if path.startswith("file:///"):
            path = urllib.parse.unquote(path.removeprefix("file://"), errors="surrogateescape")
        if self._on_disk is None:
            return self._by_name.get(_nfc(posixpath.normpath(folder + path)))
        for base in (self._on_disk, Path()):
            for spelling in (cell, path, _nfc(path), unicodedata.normalize("NFD", path)):
                if os.path.lexists(base / spelling) and not os.path.isdir(base / spelling):  # noqa: PTH112
                    return File(posixpath.normpath(path), str(base / spelling))
        return None

    def names_image(self, cell: str, folder: str) -> bool:
        """Returns whether a cell could mean an image."""
        return bool(cell and (self.exactly(cell, folder) or self._candidates(cell)))

    def find(self, cell: str, folder: str, role: str | None, anywhere: bool) -> File | None:
        """Returns the one image that a cell means, if there is any.

        Args:
            cell: A path, the end of one, an id or an address.
            folder: The table's folder among the files.
            role: The role of the row's part. An id may recur in the folders of several parts.
            anywhere: Whether a relative path may start in any folder, not only in the table's.

        Raises:
            UserError: If several images fit equally.
        """
        if exact := self.exactly(cell, folder):
            return exact
        found, path = self._candidates(cell), cell.replace("\\", "/")
        if not (anywhere or _ADDRESS.match(path) or ABSOLUTE.match(path)):
            depth = posixpath.normpath(folder + path).count("/")
            found = [f for f in found if f.name.startswith(folder) and f.name.count("/") == depth]
        if len(found) > 1:  # A mask has the id of its photograph, and may lie nearer the table.
            found = [file for file in found if not self._layout.ignores(file.name)] or found
            found = [file for file in found if not _is_among_masks(file)] or found
        found = [file for file in found if file.name.startswith(folder)] or found
        roles = {
            f: role_of(f.folder.removeprefix(shared_folder([folder, f.folder]))) for f in found
        }
        found = [file for file in found if role != TRAIN or roles[file] not in HELD_OUT]
        found = [file for file in found if roles[file] == (role or TRAIN)] or found
        if len(found) > 1:
            raise UserError(
                f"{cell!r} may mean {found[0].name} or {found[1].name}; write its folder and its "
                "extension into the table, or leave one kind out with "
                + self._layout.flag("ignore", "NAME")
            )
        return found[0] if found else None

    def missing(self, cell: str, folder: str) -> File:
        """Returns a stand-in for an image that is not there, to be named with the damaged ones."""
        name = folder + cell.replace("\\", "/")
        return File(name, _no_such_file if self._on_disk is None else str(self._on_disk / name))

    def _candidates(self, cell: str) -> list[File]:
        """Returns the images whose paths end as the cell's does."""
        path = _nfc(cell.replace("\\", "/"))
        if address := _ADDRESS.match(path):
            upload = _UPLOAD.search(urllib.parse.unquote(path))
            path = _nfc(urllib.parse.unquote(path[address.end() :].partition("?")[0]))
        names = posixpath.normpath(path).split("/")[-40:]
        ends = ["/".join(names[start:]) for start in range(len(names))]
        for end in [*ends, upload[1]] if address and upload else ends:
            found = self._by_end.get(_loosely(end), [])
            found = [f for f in found if f"/{end}." in f"/{_nfc(f.name)}."] or found
            # The start of a path may be another machine's. But a name alone, in another folder, is
            # too often another image: every camera has a 0001.jpg.
            if not (address or end == ends[0] or (ABSOLUTE.match(path) and "/" in end)):
                is_whole = "/" in end or ABSOLUTE.match(path)
                found = [f for f in found if is_whole and f.name.count("/") == end.count("/")]
            if found:
                return found
        return []

    @functools.cached_property
    def _by_name(self) -> dict[str, File]:
        return {_nfc(file.name): file for file in self._list_files() if is_image_name(file.name)}

    @functools.cached_property
    def _by_end(self) -> dict[str, list[File]]:
        found = collections.defaultdict(list)
        for name, file in self._by_name.items():
            for names in (_loosely(name).split("/"), _loosely(name.rpartition(".")[0]).split("/")):
                for start in range(len(names)):
                    found["/".join(names[start:])].append(file)
        return dict(found)


def _is_among_masks(file: File) -> bool:
    return say_masks(other_words(posixpath.basename(file.folder[:-1])))


def _no_such_file() -> None:
    raise FileNotFoundError("no such file")


def _nfc(text: str) -> str:
    return unicodedata.normalize("NFC", text)


def _loosely(path: str) -> str:
    """Returns a key for a path that survives Windows, a spreadsheet and an upload to Label Studio.

    >>> _loosely("A/My Cat (1).JPG"), _loosely("a/007"), _loosely("7.0")
    ('a/my_cat_1.jpg', 'a/7', '7')
    """
    folder, slash, base = path.casefold().rpartition("/")
    if number := re.fullmatch(r"(\d+)([.,]0+)?", base):
        return folder + slash + (number[1].lstrip("0") or "0")
    return folder + slash + re.sub(r"[()\[\]'&+#!]", "", base.replace(" ", "_"))
