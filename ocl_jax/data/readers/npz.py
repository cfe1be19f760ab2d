"""NumPy archives of images and labels. Arrays are read a block at a time, and never unpickled.

A data set is one archive, one for each part (`train.npz`, `test.npz`), or an `.npz` or `.npy` file
for each array, named as its key would be (`train_images.npz`, `y_test.npy`).

- Keys: `_ROLES` lists those of the images, the labels and the optional class names. A part's name
  may come before or after, in any case: `x_train`, `trainX`, `val_images`.
- Images: `(N, H, W)`, `(N, H, W, C)` or `(N, C, H, W)`, with 1, 3 or 4 channels. uint8 stays as it
  is. Other types take the first range that holds all parts: 0 to 1, -1 to 1 or 0 to 255 for floats,
  and 0 to 1, 0 to 255 or 0 to 65,535 for integers. Object arrays are refused.
- Labels: `(N,)`, `(N, 1)` or one-hot; text or whole numbers. Integers index any class names.
  Without names, the values that occur are numbered from 0 and become the names.
"""

import contextlib
import dataclasses
import math
import re
import zipfile
from collections.abc import Callable, Iterator, Sequence
from typing import IO

import numpy as np

from ocl_jax.data import naming, parts
from ocl_jax.data.files import File
from ocl_jax.data.images import is_image_name, over_white
from ocl_jax.data.source import NO_LABEL, Origin, Pixels, Source, reading
from ocl_jax.errors import UserError

# The words for each role, the most telling first.
_ROLES = {
    "images": (
        "images",
        "image",
        "imgs",
        "img",
        "x",
        "data",
        "inputs",
        "features",
        "embeddings",
        "arr0",
    ),
    "labels": ("labels", "label", "y", "targets", "target", "arr1"),
    "names": ("classnames", "labelnames", "targetnames", "classes"),
}
_ROLE_OF_WORD = {word: role for role, words in _ROLES.items() for word in words}
_PART = "|".join(parts.ROLE_OF_WORD)
_KEY = re.compile(f"({_PART})?({'|'.join(_ROLE_OF_WORD)})({_PART})?")
_CHANNELS = (1, 3, 4)
_BLOCK_BYTES = 1 << 24


def matches(files: Sequence[File]) -> bool:
    """Returns whether there are NumPy files, other than a stray one among many images."""
    count, images = len(_numpy_files(files)), sum(is_image_name(file.name) for file in files)
    return count > 0 and count >= images


def read(files: Sequence[File]) -> Source:
    """Reads one archive, one for each part, or one for each array."""
    names, images, numbers, origin = labeled_arrays(files, _count_images)
    black, white = _value_range(images)
    pixels = (_pixels(*pair, black, white) for pair in zip(images, numbers, strict=True))
    return Source(names, next(pixels), next(pixels, ()), origin)


def labeled_arrays(
    files: Sequence[File], count: Callable[["Array"], int]
) -> tuple[tuple[str, ...], list["Array"], Sequence[np.ndarray], Origin]:
    """Returns the class names, the training and any test array, their labels, and the origin.

    `count` refuses an array of the wrong kind, and otherwise gives its length.
    """
    arrays = _find_arrays(_numpy_files(files))
    found = [part for part, role in arrays if role == "images"]
    train = parts.training_part(found)
    declared = {part: _names(array) for (part, role), array in arrays.items() if role == "names"}
    names = declared.get(train) or next(iter(declared.values()), None)
    labels, test = {train: _labels(arrays, train, count)}, None
    for part in parts.held_out_parts(found, train):
        if naming.has_labels(values := _labels(arrays, part, count)):
            test, labels[part] = part, values
            break
    images = [arrays[part, "images"] for part in labels]
    matched = [
        naming.match_by_name(values, declared.get(part), names, arrays[part, "images"].file.name)
        for part, values in labels.items()
    ]
    names, numbers = naming.number_classes(matched, names, images[0].file.name)
    return names, images, numbers, parts.origin("NumPy arrays", found, train, test)


@dataclasses.dataclass(frozen=True)
class Array:
    """An array in a file, which is read only when it is asked for."""

    file: File
    key: str  # Empty for an `.npy` file.

    @property
    def name(self) -> str:
        """What messages call the array."""
        return f"{self.key!r} in {self.file.name}" if self.key else self.file.name

    @contextlib.contextmanager
    def _open(self) -> Iterator[tuple[IO[bytes], tuple[int, ...], bool, np.dtype]]:
        with reading(self.file.name), contextlib.ExitStack() as stack:
            stream = stack.enter_context(self.file.open())
            if self.key:
                archive = stack.enter_context(zipfile.ZipFile(stream))
                stream = stack.enter_context(archive.open(self.key + ".npy"))
            if np.lib.format.read_magic(stream) == (1, 0):
                shape, fortran, dtype = np.lib.format.read_array_header_1_0(stream)
            else:
                shape, fortran, dtype = np.lib.format.read_array_header_2_0(stream)
            if dtype.hasobject:
                raise UserError(
                    f"{self.name} holds pickled objects, which are never loaded; save it as "
                    "numbers or text."
                )
            yield stream, shape, fortran, dtype

    def header(self) -> tuple[tuple[int, ...], np.dtype]:
        """The array's shape and type."""
        with self._open() as (_, shape, _, dtype):
            return shape, dtype

    def load(self) -> np.ndarray:
        """Returns the whole array."""
        with self._open() as (stream, shape, fortran, dtype):
            return np.frombuffer(stream.read(), dtype).reshape(shape, order="F" if fortran else "C")

    def blocks(self) -> Iterator[np.ndarray]:
        """Yields the array's rows, some at a time."""
        with self._open() as (stream, shape, fortran, dtype):
            if fortran:  # No row is complete before the end of the file.
                yield self.load()
                return
            row_bytes = math.prod(shape[1:]) * dtype.itemsize
            step = max(1, _BLOCK_BYTES // row_bytes)
            for start in range(0, shape[0], step):
                rows = min(step, shape[0] - start)
                yield np.frombuffer(stream.read(rows * row_bytes), dtype).reshape(rows, *shape[1:])


# Arrays by part and role.
_Arrays = dict[tuple[str, str], Array]


def _numpy_files(files: Sequence[File]) -> list[File]:
    """Returns the `.npz` files, or else the `.npy` files where there is no image."""
    archives = [file for file in files if file.name.lower().endswith(".npz")]
    if archives or any(is_image_name(file.name) for file in files):
        return archives
    return [file for file in files if file.name.lower().endswith(".npy")]


def _keys(file: File) -> list[str]:
    if file.name.lower().endswith(".npy"):
        return [""]
    with reading(file.name), file.open() as stream, zipfile.ZipFile(stream) as archive:
        return [name[:-4] for name in archive.namelist() if name.endswith(".npy")]


def _find_arrays(files: Sequence[File]) -> _Arrays:
    found: _Arrays = {}
    keys = {file: _keys(file) for file in files}
    root = parts.shared_folder([file.name for file in files])
    for file in files:
        for (part, role), key in _meanings(file.name.removeprefix(root), keys[file]).items():
            if (part, role) in found and role != "names":
                raise UserError(
                    f"Both {found[part, role].file.name} and {file.name} hold {part} {role}; "
                    "give the path of one."
                )
            found[part, role] = Array(file, key)
    if not any(role == "images" for _, role in found):
        raise UserError(
            f"{files[0].name} has the keys {keys[files[0]][:10]}; expected images and labels, or "
            "x_train, y_train, x_test and y_test."
        )
    return found


def _meanings(name: str, keys: list[str]) -> dict[tuple[str, str], str]:
    """Returns the key of each part and role in the file with this name."""
    own_part = parts.role_of(name) or parts.TRAIN
    spellings = {re.sub("[^a-z0-9]", "", key.lower()): key for key in keys}
    if len(keys) == 1 and spellings.keys() <= {"", "arr0", "data"}:  # The file's name tells more.
        stem = name.lower().rpartition("/")[2].rpartition(".")[0]
        words = [re.sub("[^a-z]", "", stem), *reversed(re.findall("[a-z]+", stem))]
        spellings = {next(filter(_KEY.fullmatch, words), "arr0"): keys[0]}
    matches = filter(None, map(_KEY.fullmatch, spellings))
    least_telling_first = sorted(matches, key=lambda m: -list(_ROLE_OF_WORD).index(m[2]))
    return {
        (parts.role_of(m[1] or m[3] or own_part) or "", _ROLE_OF_WORD[m[2]]): spellings[m[0]]
        for m in least_telling_first
    }


def _names(array: Array) -> tuple[str, ...]:
    return tuple(map(str, naming.flatten_labels(array.load(), array.name).tolist()))


def _count_images(images: Array) -> int:
    shape, dtype = images.header()
    has_channels = len(shape) == 4 and (shape[3] in _CHANNELS or shape[1] in _CHANNELS)
    if not (len(shape) == 3 or has_channels) or 0 in shape[1:] or dtype.kind not in "biuf":
        raise UserError(
            f"{images.name} is {dtype} of shape {shape}; expected numbers of shape (N, H, W), "
            "(N, H, W, C) or (N, C, H, W) with 1, 3 or 4 channels."
            + " A run reads features under the config word features."
            * (len(shape) == 2)
        )
    return shape[0]


def _labels(arrays: _Arrays, part: str, count: Callable[[Array], int]) -> np.ndarray:
    """Returns a label for each image of a part."""
    length, array = count(arrays[part, "images"]), arrays.get((part, "labels"))
    if array is None:
        return np.full(length, NO_LABEL)
    labels = naming.flatten_labels(array.load(), array.name)
    if len(labels) != length:
        raise UserError(f"{array.name} has {len(labels)} labels for {length} images.")
    return labels


def _value_range(arrays: Sequence[Array]) -> tuple[int, int]:
    """Returns the values of black and white for the arrays that are not uint8, judged together."""
    low, high, kinds = 0.0, 0.0, set()
    for array in arrays:
        if array.header()[1] == np.uint8:
            continue
        for block in array.blocks():
            if not np.isfinite(block).all():
                raise UserError(f"{array.name} holds NaN or infinite values.")
            low, high = min(low, float(block.min())), max(high, float(block.max()))
            kinds.add(block.dtype.kind)
    ranges = [(0, 1), (-1, 1), (0, 255)] if kinds & set("bf") else [(0, 1), (0, 255), (0, 65535)]
    for black, white in ranges:
        slack = 1e-3  # Resampling and rounding overshoot a little.
        if black - slack <= low and high <= white + slack:
            return black, white
    raise UserError(
        f"The images in {arrays[0].file.name} run from {low:g} to {high:g}; expected 0 to 255, "
        "0 to 1 or -1 to 1, without standardisation."
    )


def _pixels(array: Array, labels: np.ndarray, black: int, white: int) -> Iterator[Pixels]:
    start = 0
    for block in array.blocks():
        if block.dtype != np.uint8:
            scaled = (block.astype(np.float32) - black) * (255 / (white - black))
            block = np.rint(scaled).clip(0, 255).astype(np.uint8)
        if block.ndim == 3:
            block = block[..., None]
        elif block.shape[3] not in _CHANNELS:
            block = block.transpose(0, 2, 3, 1)
        if block.shape[3] == 4:
            block = over_white(block)
        images = np.broadcast_to(block, (*block.shape[:3], 3))
        yield Pixels(array.name, images, labels[start : start + len(block)])
        start += len(block)
