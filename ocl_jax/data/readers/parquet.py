"""Parquet shards, as Hugging Face stores an image data set.

A shard's file or folder name gives its part. The images are a column of encoded files, as bytes or
`{bytes, path}`. The labels are the first present of `_LABEL_COLUMNS`, or else any `ClassLabel`
column, and the class names come from each shard's `huggingface` metadata. A missing shard is
refused, and so is one whose column `split` mixes training and test rows.
"""

import collections
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ocl_jax.data import naming, parts
from ocl_jax.data.files import File
from ocl_jax.data.source import NO_LABEL, Encoded, Source, reading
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

    shards = _by_part(_shards(files))
    train = parts.training_part(shards)
    first = shards[train][0]
    with reading(first.name), first.open() as stream:
        schema = pq.read_schema(stream)
        image_column = _image_column(schema, first)
        declared = _declared_names(schema)
    label_column = next((c for c in (*_LABEL_COLUMNS, *declared) if c in schema.names), None)
    names = declared.get(label_column)

    if "split" in schema.names:
        _refuse_mixed_parts(shards[train])
    labels = {train: _labels(shards[train], label_column, names)}
    test, by_name = None, bool(names) or labels[train].dtype.kind == "U"
    for part in parts.held_out_parts(shards, train):
        if naming.has_labels(values := _labels(shards[part], label_column, names, by_name)):
            test, labels[part] = part, values
            break
    names, numbers = naming.number_classes(list(labels.values()), names, first.name)
    images = (_images(shards[p], n, image_column) for p, n in zip(labels, numbers, strict=True))
    origin = parts.origin("Parquet shards", shards, train, test)
    return Source(names, next(images), next(images, ()), origin)


def _shards(files: Sequence[File]) -> list[File]:
    # `metadata.parquet` describes a folder of image files and holds none.
    return [
        f for f in files if f.name.lower().endswith(".parquet") and f.base != "metadata.parquet"
    ]


def _by_part(shards: Sequence[File]) -> dict[str, list[File]]:
    """Groups shards as the Hub does: by the name before `-00000-of-00001`, or by a keyword."""
    root = parts.shared_folder([file.name for file in shards])
    found = collections.defaultdict(list)
    for file in shards:
        role = parts.role_of(file.name.removeprefix(root))
        stem = _SHARD.split(file.base)[0]
        is_named = (stem != file.base or role == parts.MIXED) and parts.role_of(stem) == role
        found[stem if is_named else role or ""].append(file)
    return found


def _refuse_mixed_parts(shards: Sequence[File]) -> None:
    if parts.is_divided(set(map(str, _labels(shards, "split", None, by_name=False)))):
        raise UserError(
            f"The column split of {shards[0].name} marks training and test rows; save each part "
            "in a file of its own, such as train.parquet and test.parquet."
        )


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


def _declared_names(schema: Any) -> dict[str | None, tuple[str, ...]]:
    """Returns the class names that the metadata gives for each column of labels."""
    metadata = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    return {
        column: tuple(map(str, feature["names"]))
        for column, feature in metadata.get("info", {}).get("features", {}).items()
        if isinstance(feature, dict) and feature.get("names")
    }


def _labels(
    shards: Sequence[File], column: str | None, names: tuple[str, ...] | None, by_name: bool = True
) -> np.ndarray:
    """Returns the labels of a part. Each shard may number the classes in its own way."""
    import pyarrow.parquet as pq

    _check_complete(shards)
    values = []
    for file in shards:
        with reading(file.name), file.open() as stream:
            shard = pq.ParquetFile(stream)
            if column not in shard.schema_arrow.names:
                values += [None] * shard.metadata.num_rows
                continue
            cells = shard.read([column], use_threads=False)[column].to_pylist()
            own = _declared_names(shard.schema_arrow).get(column) if by_name else None
        labels = naming.match_by_name(_flattened(cells, column, file), own, names, file.name)
        values += [None if label in (NO_LABEL, "") else label for label in labels.tolist()]
    return _flattened(values, column, shards[0])


def _flattened(values: list[Any], column: str | None, file: File) -> np.ndarray:
    blank = "" if any(isinstance(value, str) for value in values) else NO_LABEL
    where = f"The column {column!r} of {file.name}"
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
