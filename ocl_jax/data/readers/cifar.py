"""The official CIFAR-10 and CIFAR-100 files, in their binary and their Python versions.

Every batch must be there. The labels are the official ones, and for CIFAR-100 the fine ones.
"""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np

from ocl_jax.data.files import File
from ocl_jax.data.naming import numerals
from ocl_jax.data.readers.pickles import as_text, read_pickle
from ocl_jax.data.readers.planar import from_planes
from ocl_jax.data.source import Pixels, Source, reading
from ocl_jax.errors import UserError

_IMAGE_BYTES = 3 * 32 * 32


@dataclasses.dataclass(frozen=True)
class Cifar:
    """The reader of one of the two sets.

    Attributes:
        classes: The number of classes.
        train: The training files of the Python version. The binary version's end in `.bin`.
        test: The test file, likewise.
        meta: The Python version's file of class names.
        names: The binary version's file of class names.
        key_prefix: What comes before `labels` and `label_names` in the pickles' keys.
        label_bytes: The bytes before each binary image. The last is the label.
    """

    classes: int
    train: tuple[str, ...]
    test: str
    meta: str
    names: str
    key_prefix: str
    label_bytes: int

    def matches(self, files: Sequence[File]) -> bool:
        """Returns whether any of the set's image files is there."""
        return bool(self._batches(files))

    def read(self, files: Sequence[File]) -> Source:
        """Reads the set, from the most complete copy if there are several."""
        copies = [
            (f.folder, ".bin" if f.name.endswith(".bin") else "") for f in self._batches(files)
        ]
        folder, suffix = max(sorted(set(copies)), key=copies.count)
        beside = {file.base: file for file in files if file.folder == folder}
        wanted = [name + suffix for name in (*self.train, self.test)]
        if missing := [folder + name for name in wanted if name not in beside]:
            raise UserError(f"CIFAR-{self.classes} is incomplete: {', '.join(missing)} not found.")
        *train, test = (beside[name] for name in wanted)
        return Source(self._class_names(beside), self._images(train), self._images([test]))

    def _batches(self, files: Sequence[File]) -> list[File]:
        return [
            file for file in files if file.base.removesuffix(".bin") in (*self.train, self.test)
        ]

    def _class_names(self, beside: dict[str, File]) -> tuple[str, ...]:
        file = beside.get(self.names) or beside.get(self.meta)
        if file is None:
            return numerals(self.classes)
        with reading(file.name):
            is_text = file.base == self.names
            names = file.lines() if is_text else read_pickle(file)[self.key_prefix + "label_names"]
            if len(names) != self.classes:
                raise ValueError(f"it names {len(names)} classes, not {self.classes}")
            if not all(isinstance(name, str | bytes) for name in names):
                raise ValueError("a class name is not text")
            return tuple(map(as_text, names))

    def _images(self, files: Sequence[File]) -> Iterator[Pixels]:
        for file in files:
            with reading(file.name):
                if file.name.endswith(".bin"):
                    content, width = file.read(), self.label_bytes + _IMAGE_BYTES
                    if not content or len(content) % width:
                        raise ValueError(f"its size is not a multiple of {width} bytes")
                    records = np.frombuffer(content, np.uint8).reshape(-1, width)
                    rows, labels = records[:, self.label_bytes :], records[:, self.label_bytes - 1]
                else:
                    batch = read_pickle(file)
                    rows, labels = batch["data"], batch[self.key_prefix + "labels"]
                yield from_planes(file.name, rows, labels, range(self.classes))


CIFAR10 = Cifar(
    classes=10,
    train=tuple(f"data_batch_{number}" for number in range(1, 6)),
    test="test_batch",
    meta="batches.meta",
    names="batches.meta.txt",
    key_prefix="",
    label_bytes=1,
)
CIFAR100 = Cifar(
    classes=100,
    train=("train",),
    test="test",
    meta="meta",
    names="fine_label_names.txt",
    key_prefix="fine_",
    label_bytes=2,
)
