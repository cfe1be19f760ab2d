"""Loads a data set by name or from a path."""

import hashlib
import io
import json
import os
from pathlib import Path

import numpy as np

from ocl_jax.data.cache import cache_dir
from ocl_jax.data.dataset import Dataset, Split

__all__ = ["load_dataset"]


def load_dataset(
    name: str, path: str = "", *, image_size: int = 0, need_labels: bool = True
) -> Dataset:
    """Returns a decoded data set."""
    if name == "digits":
        from sklearn.datasets import load_digits

        digits = load_digits()
        images = np.repeat(np.rint(digits.images * 255 / 16).astype(np.uint8)[..., None], 3, -1)
        labels = digits.target.astype(np.int32)
        test = np.zeros(len(labels), bool)
        for label in range(10):
            test[np.flatnonzero(labels == label)[4::5]] = True
        splits = [Split(images[rows], labels[rows]) for rows in (~test, test)]
        return Dataset(name, tuple("0123456789"), splits[0], splits[1], "digits")

    import pyarrow.parquet as pq
    from PIL import Image

    key = hashlib.sha256(str(Path(path).resolve()).encode()).hexdigest()[:16]
    splits = []
    for part in ("train", "test"):
        table = pq.read_table(sorted(Path(path).glob(f"{part}-*.parquet")))
        file = cache_dir() / f"{key}-{part}.npy"
        if not file.exists():
            file.parent.mkdir(parents=True, exist_ok=True)
            rows = table["img"].to_pylist()
            pixels = [np.asarray(Image.open(io.BytesIO(r["bytes"])).convert("RGB")) for r in rows]
            temporary = file.with_suffix(f".{os.getpid()}.npy")
            np.save(temporary, np.stack(pixels))
            temporary.replace(file)
        labels = table["label"].to_numpy().astype(np.int32)
        splits.append(Split(np.load(file, mmap_mode="r"), labels))
    names = json.loads(table.schema.metadata[b"huggingface"])["info"]["features"]["label"]["names"]
    return Dataset(name, tuple(names), splits[0], splits[1], key)
