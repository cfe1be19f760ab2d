"""Folders that TensorFlow Datasets has prepared, read without TensorFlow.

The newest version of the set is read, in the `array_record` or the TFRecord format, with the set's
own labels. TFDS's Google Cloud mirror and its community sets are switched off.
"""

import contextlib
import importlib.util
import itertools
import re
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ocl_jax.data import parts
from ocl_jax.data.files import File
from ocl_jax.data.source import NO_LABEL, Encoded, Source, reading
from ocl_jax.errors import UserError

_INFO = "dataset_info.json"
_MOST_CLASSES = 10**6
_SHARD = re.compile(r"\.(tfrecord|array_record|riegeli|parquet)-\d+-of-\d+$")


@contextlib.contextmanager
def library() -> Iterator[Any]:
    """Yields `tensorflow_datasets`, kept from Google's buckets and from retrying for minutes."""
    if not importlib.util.find_spec("tensorflow_datasets"):
        raise UserError(
            "TFDS sets need the package tensorflow-datasets, which is installed with ocl-jax on "
            "Python 3.11 to 3.14."
        )
    import tensorflow_datasets as tfds
    from tensorflow_datasets.core import visibility
    from tensorflow_datasets.core.download import downloader
    from tensorflow_datasets.core.utils import gcs_utils

    before = gcs_utils._is_gcs_disabled, downloader.MAX_RETRIES
    gcs_utils._is_gcs_disabled, downloader.MAX_RETRIES = True, 0
    try:
        with visibility.set_availables_tmp([visibility.DatasetType.TFDS_PUBLIC]):
            yield tfds
    finally:
        gcs_utils._is_gcs_disabled, downloader.MAX_RETRIES = before


def matches(files: Sequence[File]) -> bool:
    """Returns whether there is a prepared folder."""
    return bool(_prepared(files))


def narrow(files: Sequence[File], name: str) -> Sequence[File]:
    """Returns the files of the prepared set `name[/config][:version]`, or all if it is absent."""
    wanted = set(re.split("[/:]", name))
    folders = tuple(f.folder for f in _prepared(files) if wanted <= set(f.folder.split("/")))
    return [file for file in files if file.folder in folders] or files


def read(files: Sequence[File]) -> Source:
    """Reads the newest version of the one prepared set among `files`."""
    prepared = _prepared(files)
    sets = sorted({file.folder.rstrip("/").rpartition("/")[0] for file in prepared})
    if len(sets) > 1:
        raise UserError(f"Found several TFDS sets ({', '.join(sets)}); give the path of one.")
    file = max(prepared, key=lambda file: list(map(int, re.findall(r"\d+", file.folder))))
    if not isinstance(file.location, str):
        raise UserError("A TFDS folder cannot be read from an archive; unpack it first.")
    folder = Path(file.location).parent
    with library() as tfds, reading(file.name):
        info = tfds.builder_from_directory(folder).info
        image, label = choose_features(tfds, info)
        if label and (info.features[label].num_classes or 0) > _MOST_CLASSES:
            raise ValueError(f"it declares more than {_MOST_CLASSES:,} classes")
        names = tuple(info.features[label].names) if label else ()
        splits = {
            name: list(zip(split.filenames, split.shard_lengths, strict=True))
            for name, split in info.splits.items()
        }
        if not splits:
            raise ValueError("it lists no split")
    train = parts.training_part(splits)

    def part(name: str) -> Iterator[Encoded]:
        for shard, length in splits[name]:
            yield from _examples(folder / shard, length, image, label, len(names))

    def has_labels(name: str) -> bool:  # A competition's test part has -1 throughout.
        return any(first.label != NO_LABEL for first in itertools.islice(part(name), 1))

    test = next(filter(has_labels, parts.held_out_parts(splits, train)), None)
    origin = parts.origin("a TFDS folder", splits, train, test)
    return Source(names, part(train), part(test) if test else (), origin)


def choose_features(tfds: Any, info: Any) -> tuple[str, str | None]:
    """Returns the names of a set's image feature and, if it has one, its label feature."""
    features = dict(info.features.items()) if hasattr(info.features, "items") else {}
    preferred = [key for key in info.supervised_keys or () if isinstance(key, str)]
    keys = [key for key in (*preferred, "image", "label", *sorted(features)) if key in features]
    image, label = (
        next((key for key in keys if isinstance(features[key], kind)), None)
        for kind in (tfds.features.Image, tfds.features.ClassLabel)
    )
    if image is None:
        raise UserError(f"The TFDS set {info.name} has no image among {sorted(features)}.")
    return image, label


def _prepared(files: Sequence[File]) -> list[File]:
    folders = {f.folder for f in files if f.base == "features.json" or _SHARD.search(f.name)}
    return [
        f for f in files if f.base == _INFO and f.folder in folders and "incomplete" not in f.folder
    ]


def _examples(
    shard: Path, length: int, image: str, label: str | None, classes: int
) -> Iterator[Encoded]:
    from tensorflow_datasets.proto import tf_example_pb2

    readers = {"tfrecord": _tfrecords, "array_record": _array_records}
    found = _SHARD.search(shard.name)
    if not found or found[1] not in readers:
        raise UserError(f"{shard.name} is neither TFRecord nor array_record; prepare it as one.")
    if not shard.exists():
        raise UserError(f"The TFDS folder is incomplete: {shard.name} not found.")
    count = 0
    with reading(shard.name):
        for record in readers[found[1]](shard):
            features = tf_example_pb2.Example.FromString(record).features.feature
            number = features[label].int64_list.value[0] if label else NO_LABEL
            if not NO_LABEL <= number < classes:
                raise ValueError(f"it has the label {number} but {classes} classes")
            yield Encoded(f"{shard.name} row {count}", features[image].bytes_list.value[0], number)
            count += 1
        if count != length:
            raise ValueError(f"it has {count} records, not {length}")


def _tfrecords(shard: Path) -> Iterator[bytes]:
    most = shard.stat().st_size
    with shard.open("rb") as stream:

        def checked(size: int) -> bytes:
            content, checksum = stream.read(min(size, most)), stream.read(4)
            if checksum != _masked_crc(content):
                raise ValueError("a record is cut short or fails its checksum")
            return content

        while stream.peek(1):
            yield checked(int.from_bytes(checked(8), "little"))


def _masked_crc(content: bytes) -> bytes:
    import google_crc32c

    crc = google_crc32c.value(content)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def _array_records(shard: Path) -> Iterator[bytes]:
    try:
        from array_record.python.array_record_module import ArrayRecordReader
    except ImportError:
        raise UserError(f"Reading {shard.name} needs `pip install array-record`.") from None

    reader = ArrayRecordReader(str(shard))
    try:
        for _ in range(reader.num_records()):
            yield reader.read()
    finally:
        reader.close()
