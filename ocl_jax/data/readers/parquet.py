"""Parquet shards, as Hugging Face stores an image data set."""

import collections
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ocl_jax.data.readers import naming
from ocl_jax.data.readers.files import File
from ocl_jax.data.readers.source import NO_LABEL, Encoded, Source, reading
from ocl_jax.errors import UserError

_IMAGE_COLUMNS = ("image", "img")
_LABEL_COLUMNS = ("label", "fine_label", "labels", "class", "category", "target", "y")
_SHARD = re.compile(r"-\d+-of-(\d+)")


def matches(files: Sequence[File]) -> bool:
    """Returns whether there are Parquet shards."""
    return bool(_shards(files))


def read(files: Sequence[File]) -> Source:
    """Reads the training shards, and the test or else the validation shards that have labels."""
    import pyarrow.parquet as pq

    parts = collections.defaultdict(list)
    for file in _shards(files):
        parts[naming.part_of(file.name) or "train"].append(file)
    train = parts.pop("train" if "train" in parts else min(parts))
    with reading(train[0].name), train[0].open() as stream:
        schema = pq.read_schema(stream)
        image_column = _image_column(schema, train[0])
        label_column, names = _label_column(schema)

    chosen, labels = [train], [_labels(train, label_column)]
    for part in naming.TEST_PARTS:
        if part in parts and naming.has_labels(values := _labels(parts[part], label_column)):
            chosen.append(parts[part])
            labels.append(values)
            break
    names, labels = naming.number_classes(labels, names, train[0].name)
    return Source(
        names, *(_images(*pair, image_column) for pair in zip(chosen, labels, strict=True))
    )


def _shards(files: Sequence[File]) -> list[File]:
    # `metadata.parquet` describes a folder of image files and holds none.
    return [
        f for f in files if f.name.lower().endswith(".parquet") and f.base != "metadata.parquet"
    ]


def _check_complete(shards: Sequence[File]) -> None:
    folders = sorted({file.folder or "./" for file in shards})
    if len(folders) > 1:
        raise UserError(
            f"Both {folders[0]} and {folders[1]} hold Parquet shards of the same part; give the "
            "path of one."
        )
    counted = _SHARD.search(shards[0].base)
    if counted and int(counted[1]) != len(shards):
        raise UserError(
            f"{shards[0].name} is one of {int(counted[1])} shards; found {len(shards)}."
        )


def _image_column(schema: Any, file: File) -> str:
    import pyarrow as pa

    def holds_bytes(kind: Any) -> bool:
        if pa.types.is_struct(kind):
            return kind.get_field_index("bytes") >= 0
        return pa.types.is_binary(kind) or pa.types.is_large_binary(kind)

    columns = [field.name for field in schema if holds_bytes(field.type)]
    if not columns:
        raise UserError(f"{file.name} has no column of encoded images among {schema.names[:10]}.")
    return next((name for name in _IMAGE_COLUMNS if name in columns), columns[0])


def _label_column(schema: Any) -> tuple[str | None, tuple[str, ...] | None]:
    """Returns the column of labels and the class names that the metadata gives for it."""
    metadata = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    declared = {
        column: tuple(map(str, feature["names"]))
        for column, feature in metadata.get("info", {}).get("features", {}).items()
        if isinstance(feature, dict) and feature.get("names")
    }
    column = next((name for name in (*_LABEL_COLUMNS, *declared) if name in schema.names), None)
    return column, declared.get(column)


def _labels(shards: Sequence[File], column: str | None) -> np.ndarray:
    import pyarrow.parquet as pq

    _check_complete(shards)
    values = []
    for file in shards:
        with reading(file.name), file.open() as stream:
            shard = pq.ParquetFile(stream)
            if column in shard.schema_arrow.names:
                values += shard.read([column], use_threads=False)[column].to_pylist()
            else:
                values += [None] * shard.metadata.num_rows
    blank = "" if any(isinstance(value, str) for value in values) else NO_LABEL
    where = f"The column {column!r} of {shards[0].name}"
    with reading(where):
        return naming.flatten_labels(np.array([blank if v is None else v for v in values]), where)


def _images(shards: Sequence[File], labels: np.ndarray, column: str) -> Iterator[Encoded]:
    import pyarrow.parquet as pq

    remaining = iter(labels.tolist())
    for file in shards:
        with reading(file.name), file.open() as stream:
            shard = pq.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
            batches = shard.iter_batches(64, columns=[column], use_threads=False)
            cells = (cell for batch in batches for cell in batch[column].to_pylist())
            for row, cell in enumerate(cells):
                content = cell["bytes"] if isinstance(cell, dict) else cell
                if content is None:
                    content = ValueError("no image is stored in the row")
                yield Encoded(f"{file.name} row {row}", content, next(remaining))
