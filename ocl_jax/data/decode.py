"""Turns a source's records into blocks of pixels of one size."""

import concurrent.futures
import dataclasses
import itertools
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator
from pathlib import Path
from typing import TypeVar

import numpy as np
import tqdm

from ocl_jax._text import counted, printable
from ocl_jax.data.images import decode_image, resize
from ocl_jax.data.source import Encoded, OtherDataError, Pixels, Record, Source
from ocl_jax.errors import UserError, describe

MAX_SIDE = 1024
TRAIN, TEST = 0, 1
T = TypeVar("T")
R = TypeVar("R")

_BLOCK_BYTES = 1 << 24
_FILES_AT_ONCE = 32
_THREADS = 4
_WORTH_A_THREAD = 1 << 14  # Smaller files spend their time in Python, holding its lock.
_NAMED_IN_LINE = 20


@dataclasses.dataclass(frozen=True)
class Block:
    """Some consecutive images.

    Attributes:
        part: `TRAIN` or `TEST`.
        images: Contiguous uint8 `[N, H, W, 3]`.
        labels: int32 `[N]`.
    """

    part: int
    images: np.ndarray
    labels: np.ndarray


def decode(
    source: Source, name: str, size: int, native: int, report: Path
) -> Generator[Block, None, None]:
    """Yields the training images and then the test images.

    Args:
        source: What to decode.
        name: The data set's name, for messages.
        size: The side of the square to resize to, or 0 to require images of one size.
        native: The side that the stored images must have, or 0 for any.
        report: The file that lists the damaged images, if they are too many for one line.

    Raises:
        UserError: If the sizes are wrong or there are no training images. Damaged images raise
            it only at the end, so that all of them are named.
    """
    damaged: list[str] = []
    first, has_training_images = None, False
    progress = tqdm.tqdm(
        desc=f"Decoding {name}", unit=" images", leave=False, disable=None, delay=1
    )
    with progress:
        for part, records in ((TRAIN, source.train), (TEST, source.test)):
            for pixels, stored in _decoded(records, size, damaged):
                if native and stored != (native, native):
                    raise OtherDataError(
                        f"{pixels.name} is {_size(stored)}, but the images of {name} are "
                        f"{native}x{native}; other data goes by the name custom."
                    )
                first = first or (pixels.name, pixels.images.shape[1:3])
                _check_size(pixels, *first)
                has_training_images |= part == TRAIN
                progress.update(len(pixels.labels))
                if not damaged:
                    images = np.ascontiguousarray(pixels.images)
                    yield Block(part, images, pixels.labels.astype("<i4"))
    if damaged:
        raise UserError(_damage_message(damaged, report))
    if not has_training_images:
        raise UserError(f"The data for {name} has no training images.")


def decode_each(decoder: Callable[[T], R], files: Iterable[T], length: int) -> Iterator[R | str]:
    """What `decoder` makes of each file of about `length` bytes, or else why it failed."""

    def attempt(file: T) -> R | str:
        try:
            return decoder(file)
        except Exception as error:  # Decoders raise nearly every kind.
            return describe(error)

    with warnings.catch_warnings(), concurrent.futures.ThreadPoolExecutor(_THREADS) as pool:
        warnings.filterwarnings("ignore", module="PIL")  # About metadata, and about large images.
        yield from (pool.map if length > _WORTH_A_THREAD else map)(attempt, files)


def _decoded(
    records: Iterable[Record], size: int, damaged: list[str]
) -> Iterator[tuple[Pixels, tuple[int, ...]]]:
    """Yields resized images with their stored size, and adds the failures to `damaged`."""

    def pixels(record: Encoded) -> tuple[Pixels, tuple[int, ...]]:
        if isinstance(record.content, Exception):
            raise record.content
        image, stored = decode_image(record.content, size)
        return Pixels(record.name, image[None], np.array([record.label])), stored

    records = iter(records)
    for record in records:
        if isinstance(record, Pixels):
            yield from _blocks(record, size)
            continue
        # A reader yields one kind of record.
        batch: list[Encoded] = [record, *itertools.islice(records, _FILES_AT_ONCE - 1)]  # type: ignore[list-item]
        # Without resizing, a batch of photographs would fill the memory before it is refused.
        length = len(record.content) if size and isinstance(record.content, bytes) else 0
        for each, result in zip(batch, decode_each(pixels, batch, length), strict=True):
            if isinstance(result, str):
                damaged.append(f"{printable(each.name)} ({result})")
            else:
                yield result


def _blocks(pixels: Pixels, size: int) -> Iterator[tuple[Pixels, tuple[int, ...]]]:
    count, height, width, _ = pixels.images.shape
    step = max(1, _BLOCK_BYTES // (3 * max(height * width, size * size)))
    for start in range(0, count, step):
        images = pixels.images[start : start + step]
        if size and (height, width) != (size, size):
            images = np.stack([resize(image, size) for image in images])
        yield Pixels(pixels.name, images, pixels.labels[start : start + step]), (height, width)


def _check_size(pixels: Pixels, first_name: str, first_size: tuple[int, ...]) -> None:
    size = pixels.images.shape[1:3]
    if max(size) > MAX_SIDE:
        problem = f"{pixels.name} is {_size(size)}, more than {MAX_SIDE} on a side"
    elif size != first_size:
        problem = f"{first_name} is {_size(first_size)} but {pixels.name} is {_size(size)}"
    else:
        return
    raise UserError(f"{problem}; choose one size with --config.data.image_size.")


def _size(shape: tuple[int, ...]) -> str:
    return f"{shape[1]}x{shape[0]}"


def _damage_message(damaged: list[str], report: Path) -> str:
    count = counted(len(damaged), "image")
    message = f"{count} cannot be read; repair or remove: {', '.join(damaged[:_NAMED_IN_LINE])}"
    if len(damaged) <= _NAMED_IN_LINE:
        return message + "."
    report.write_text("\n".join(damaged) + "\n", encoding="utf-8")
    return f"{message}, and the others listed in {report}."
