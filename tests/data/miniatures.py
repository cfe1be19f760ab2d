"""Small data sets in the real layouts, and the checks that the tests share."""

import io
import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.io
from PIL import Image

from ocl_jax.data.load import load_dataset
from ocl_jax.errors import UserError
from ocl_jax.learner import labels as update_labels
from ocl_jax.learner.listing import Flags


def noise(count, side=4, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (count, side, side, 3), np.uint8)


def encode(image, kind="PNG", **options):
    stream = io.BytesIO()
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(
        stream, kind, **options
    )
    return stream.getvalue()


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, np.ndarray):
        content = encode(content)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def pack(folder, kind):
    """Replaces a folder with an archive of it."""
    archive = shutil.make_archive(str(folder), kind, folder.parent, folder.name)
    shutil.rmtree(folder)
    return folder.parent / archive


def load(path, name="custom", **options):
    return load_dataset(name, str(path), **options)


def refusal(path, name="custom", **options):
    """Returns the one line with which loading fails."""
    with pytest.raises(UserError) as caught:
        load(path, name, **options)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def assert_split(split, images, labels):
    assert (split.images.dtype, split.labels.dtype) == (np.uint8, np.int32)
    np.testing.assert_array_equal(split.images, images, strict=True)
    assert split.labels.tolist() == list(labels)


def planes(images):
    return images.transpose(0, 3, 1, 2).reshape(len(images), -1)


def cifar(root, classes=10, binary=True, protocol=2):
    """Writes 10 training and 2 test images; returns the folder, the images and the labels."""
    images, labels = noise(12, 32), np.arange(12) * 7 % classes
    names = [f"class{number}" for number in range(classes)]
    if classes == 10:
        folder = root / ("cifar-10-batches-bin" if binary else "cifar-10-batches-py")
        batches = {f"data_batch_{n + 1}": slice(2 * n, 2 * n + 2) for n in range(5)}
        batches["test_batch"] = slice(10, 12)
        prefix, meta, text = "", "batches.meta", "batches.meta.txt"
    else:
        folder = root / ("cifar-100-binary" if binary else "cifar-100-python")
        batches = {"train": slice(10), "test": slice(10, 12)}
        prefix, meta, text = "fine_", "meta", "fine_label_names.txt"
    for name, rows in batches.items():
        if binary:
            coarse = [labels[rows] // 5] if classes == 100 else []
            records = np.column_stack([*coarse, labels[rows], planes(images[rows])])
            put(folder / f"{name}.bin", records.astype(np.uint8).tobytes())
        else:
            batch = {b"data": planes(images[rows]), f"{prefix}labels".encode(): list(labels[rows])}
            put(folder / name, pickle.dumps(batch, protocol))
    if binary:
        put(folder / text, "\n".join(names) + "\n\n")
    else:
        put(folder / meta, pickle.dumps({f"{prefix}label_names": names}, protocol))
    return folder, images, labels


def svhn(root):
    images, labels = noise(4, 32), np.array([[10], [1], [9], [10]], np.uint8)
    for part, rows in (("train", slice(3)), ("test", slice(3, 4))):
        content = {"X": images[rows].transpose(1, 2, 3, 0), "y": labels[rows]}
        scipy.io.savemat(root / f"{part}_32x32.mat", content)
    return images


def class_folders(root, names=("a", "b"), side=4, seed=0):
    """Writes one image for each class, and returns them."""
    images = noise(len(names), side, seed)
    for name, image in zip(names, images, strict=True):
        put(root / name / "0.png", image)
    return images


def training_labels(path, **options):
    """Each training image's class, in the order of the paths, on which both readers must agree."""
    dataset = load(path, **options)
    names = [dataset.class_names[label] for label in dataset.train.labels]
    rows = sorted(update_labels.read(Path(path), Path("model"), (), Flags(**options)))
    assert [name for _, name in rows] == names
    for (file, _), image in zip(rows, dataset.train.images, strict=True):
        np.testing.assert_array_equal(Image.open(file), image)
    return names


def common_refusal(path, **options):
    """The line with which both a research run and an update refuse a folder or a table."""
    with pytest.raises(UserError) as caught:
        update_labels.read(Path(path), Path("model"), (), Flags(**options))
    assert refusal(path, **options).replace("--config.data.", "--") == str(caught.value)
    return str(caught.value)


def write_images(root, names):
    """Writes a different image under each of the names, which spaces or a list separate."""
    names = names.split() if isinstance(names, str) else names
    for name, image in zip(names, noise(len(names)), strict=True):
        put(root / name, image)


def shard(path, images, names=None, **columns):
    cells = [{"bytes": encode(image), "path": None} for image in images]
    table = pa.table({"img": cells} | columns)
    if names:
        features = {column: {"_type": "ClassLabel", "names": names} for column in columns}
        table = table.replace_schema_metadata(
            {"huggingface": json.dumps({"info": {"features": features}})}
        )
    path.parent.mkdir(exist_ok=True, parents=True)
    pq.write_table(table, path, row_group_size=1)
    return path
