"""Folders and archives as one flat list of files. Nothing is extracted under its own name."""

import bz2
import contextlib
import dataclasses
import functools
import gzip
import hashlib
import logging
import lzma
import os
import re
import shutil
import stat
import tarfile
import tempfile
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from ocl_jax.data.images import is_image_name
from ocl_jax.data.parts import is_divided, role_of
from ocl_jax.data.source import Encoded, reading
from ocl_jax.errors import UserError

UTF8 = ("ascii", "utf-8", "utf-8-sig")

_ARCHIVE = re.compile(r"\.(zip|tar|tgz|tar\.gz|tar\.bz2|tar\.xz)$", re.IGNORECASE)
_DECOMPRESSORS: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"BZ": bz2.open, b"\xfd7": lzma.open}
# What operating systems and network drives add to a folder, in lower case.
_DEBRIS = (
    *("__macosx", "@eadir", "#recycle", "@recycle", "$recycle.bin", "thumbs.db", "desktop.ini"),
    *("#snapshot", "~snapshot", "@recently-snapshot", "lost+found", "system volume information"),
)
# The first is the usual one. With more, short Western texts are taken for one of those.
_ENCODINGS = (
    *("cp1252", "ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"),
    *("cp1251", "cp932", "gb18030", "big5hkscs", "cp949"),
)
_ZIP_ENCODINGS = ("cp437", "ascii", "utf-8", "gb18030", "cp949")
_ZIP_UTF8_FLAG = 1 << 11


@dataclasses.dataclass(frozen=True, slots=True)
class File:
    """A file on disk or in an archive.

    Attributes:
        name: Its path below the data set's root, with `/` between the parts.
        location: Its path on disk, or the function that opens it in its archive.
    """

    name: str
    location: str | Callable[[], Any]

    @classmethod
    def at(cls, path: Path) -> "File":
        """Returns a file on disk, under the name that the user gave."""
        return cls(str(path), str(path))

    @property
    def folder(self) -> str:
        """The file's name up to and including its last `/`."""
        return self.name[: self.name.rfind("/") + 1]

    @property
    def base(self) -> str:
        """The file's name after its last `/`."""
        return self.name.rpartition("/")[2]

    def open(self) -> IO[bytes]:
        """Opens the file for reading, as bytes."""
        return Path(self.location).open("rb") if isinstance(self.location, str) else self.location()

    def read(self) -> bytes:
        """Returns all of the file's bytes."""
        with reading(self.name), self.open() as stream:
            return stream.read()

    def lines(self) -> list[str]:
        """Returns the lines of a text file that are not blank, stripped."""
        lines = self.read().decode("utf-8-sig", errors="replace").splitlines()
        return [line.strip() for line in lines if line.strip()]

    def as_image(self, label: int) -> Encoded:
        """Returns the file's bytes as an image to decode."""
        try:
            with self.open() as stream:
                return Encoded(self.name, stream.read(), label)
        except Exception as error:  # Reported together with the other damaged images.
            return Encoded(self.name, error, label)


def encoding_of(content: bytes, candidates: Sequence[str] = _ENCODINGS) -> str:
    """Returns the likeliest encoding of text that declares none.

    >>> encoding_of("héron".encode()), encoding_of("héron cendré".encode("cp1252"))
    ('utf-8', 'cp1252')
    """
    import chardet

    limits: dict[str, Any] = {"include_encodings": candidates, "no_match_encoding": candidates[0]}
    found = chardet.detect(content, max_bytes=len(content) + 1, compat_names=False, **limits)
    return found["encoding"] or "utf-8"  # Control characters make it answer "no text".


def find_one(files: Sequence[File], base: str) -> File | None:
    """Returns the least deeply nested file called `base`, if there is one."""
    found = [file for file in files if file.base == base]
    return min(found, key=lambda file: file.name.count("/"), default=None)


def list_files(path: Path, exclude: Path) -> tuple[list[File], str]:
    """Lists the files at `path`, following links and leaving out hidden ones.

    Args:
        path: A file or a folder.
        exclude: A folder not to enter.

    Returns:
        The files, sorted by name, and a stamp that changes when any of them does.
    """
    files, stamp = [], hashlib.sha256()
    for name, location, status in walk(path, exclude):
        files.append(File(name, location))
        stamp.update(_state(name, status))
    return sorted(files, key=lambda file: file.name), stamp.hexdigest()


def stamp_of(files: Iterable[File]) -> str:
    """Returns a stamp that changes when any of these files on disk does, or appears."""
    stamp = hashlib.sha256()
    for file in files:
        with contextlib.suppress(OSError, ValueError):
            stamp.update(_state(str(file.location), Path(str(file.location)).stat()))
    return stamp.hexdigest()


def is_archive_name(name: str) -> bool:
    """Returns whether a file's name ends as that of a zip or tar archive does."""
    return bool(_ARCHIVE.search(name))


def walk(
    path: Path, exclude: Path, skip_closed: bool = False
) -> Iterator[tuple[str, str, os.stat_result]]:
    """Yields the name, location and status of each file of `list_files`, without holding all.

    With `skip_closed`, a folder that may not be read is passed over instead of refused.
    """
    skipped = frozenset([_identity(exclude.stat())] if os.access(exclude, os.F_OK) else [])
    return _walk(str(path), "" if path.is_dir() else path.name, skipped, skip_closed)


def open_archives(files: Sequence[File], stack: contextlib.ExitStack, scratch: Path) -> list[File]:
    """Replaces each archive at the top of `files` with its members.

    Args:
        files: Files on disk.
        stack: Keeps the archives open.
        scratch: The folder for temporary files.

    Returns:
        The files, sorted by name. One that is there both packed and unpacked is listed once.
    """
    archives = [file for file in files if not file.folder and is_archive_name(file.name)]
    has_parts = is_divided({file.name.partition("/")[0] for file in files})
    found: dict[str, File] = {}
    for archive in archives:
        with reading(archive.name):
            members = {file.name: file for file in _members(archive, stack, scratch)}
        # Without a folder of its own, `train.zip` would mix with `test.zip`.
        has_folder = len({name.partition("/")[0] for name in members}) == 1 and all(
            "/" in name for name in members
        )
        if has_folder and has_parts and (role := role_of(archive.name)):
            has_folder = role == role_of(min(members).partition("/")[0])
        prefix = "" if has_folder else _ARCHIVE.sub("/", archive.name)
        for name, member in members.items():
            file = dataclasses.replace(member, name=prefix + name)
            if (
                is_image_name(name)
                and file.name in found
                and found[file.name].read() != file.read()
            ):
                raise UserError(
                    f"{archive.name} and another archive hold different images as {name}; "
                    "unpack them into folders of their own."
                )
            found[file.name] = file
    found |= {file.name: file for file in files if file not in archives}
    return [found[name] for name in sorted(found)]


def _is_hidden(part: str) -> bool:
    # Excel keeps `~$labels.xlsx` beside a workbook that is open.
    is_lock = part.startswith("~$") and part.endswith(".xlsx")
    return is_lock or part.startswith(".") or part.lower() in _DEBRIS


def _state(name: str, status: os.stat_result) -> bytes:
    # The change time catches a replacement that kept the size and the modification time.
    return ascii((name, status.st_size, status.st_mtime_ns, status.st_ctime_ns)).encode()


def _identity(status: os.stat_result) -> tuple[int, int]:
    return status.st_dev, status.st_ino


def _walk(
    location: str, name: str, skipped: frozenset[tuple[int, int]], skip_closed: bool
) -> Iterator[tuple[str, str, os.stat_result]]:
    # Strings, because `Path` objects triple the time that a million files take.
    with reading(location):
        try:
            status = os.stat(location)  # noqa: PTH116
        except OSError:  # A broken link stays listed, to be named if it is needed.
            yield name, location, os.lstat(location)
            return
        if stat.S_ISREG(status.st_mode):
            yield name, location, status
        elif stat.S_ISDIR(status.st_mode) and _identity(status) not in skipped:
            if skip_closed and not os.access(location, os.R_OK | os.X_OK):
                return
            skipped |= {_identity(status)}  # A link may lead back to a folder above.
            for child in sorted(os.listdir(location)):  # noqa: PTH208
                if not _is_hidden(child):
                    below = f"{name}/{child}" if name else child
                    yield from _walk(location + os.sep + child, below, skipped, skip_closed)


def _members(archive: File, stack: contextlib.ExitStack, scratch: Path) -> Iterator[File]:
    stream = stack.enter_context(archive.open())
    encodings: Sequence[str]
    members: list[tuple[str | bytes, Callable[[], Any]]]
    if archive.name.lower().endswith(".zip"):
        zipped, encodings = stack.enter_context(zipfile.ZipFile(stream)), _ZIP_ENCODINGS
        members = [
            (_zip_name(info), functools.partial(zipped.open, info))
            for info in zipped.infolist()
            if not info.is_dir()
        ]
    else:
        tar, encodings = _open_tar(stream, stack, scratch), _ENCODINGS
        members = [
            (os.fsencode(info.name), functools.partial(tar.extractfile, info))
            for info in tar
            if info.isfile() or info.islnk() or info.issym()
        ]
    undeclared = b"\n".join(name for name, _ in members if isinstance(name, bytes))
    encoding = encoding_of(undeclared, encodings)
    if encoding not in UTF8:
        logging.getLogger(__name__).warning(
            "Warning: the names in an archive were read as %s.", encoding
        )
    for stored, opener in members:
        name = stored if isinstance(stored, str) else stored.decode(encoding, "surrogateescape")
        parts = [part for part in re.split(r"[/\\]", name) if part not in ("", ".")]
        if ".." in parts:
            raise UserError(f"{archive.name} holds a path that leaves the archive: {name!r}.")
        if parts and not any(map(_is_hidden, parts)):
            yield File("/".join(parts), opener)


def _zip_name(info: zipfile.ZipInfo) -> str | bytes:
    """Returns a member's name, as bytes if the archive does not declare their encoding."""
    is_declared = info.flag_bits & _ZIP_UTF8_FLAG or info.filename != info.orig_filename
    return info.filename if is_declared else info.filename.encode("cp437")


def _open_tar(stream: IO[bytes], stack: contextlib.ExitStack, scratch: Path) -> tarfile.TarFile:
    magic = stream.read(2)
    stream.seek(0)
    if magic in _DECOMPRESSORS:
        # Every backward seek would decompress from the start, so decompress once.
        plain = stack.enter_context(tempfile.TemporaryFile(dir=scratch))  # noqa: SIM115
        with _DECOMPRESSORS[magic](stream) as compressed:
            shutil.copyfileobj(compressed, plain, 1 << 20)
        plain.seek(0)
        stream = plain
    tar = stack.enter_context(tarfile.TarFile(fileobj=stream))
    tar.getmembers()
    # `tarfile` takes a cut or a bad header for the end, which is really marked by zeros.
    stream.seek(tar.offset)
    if stream.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
        raise EOFError("it ends early")
    return tar
