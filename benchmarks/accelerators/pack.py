"""Writes a part of CIFAR-100 that is small enough to carry to a machine without a network.

    python -m benchmarks.accelerators.pack carried [--data CIFAR100]

`carried/cifar100_part` gets each class's first 200 training images and all test images, losslessly.
"""

import argparse
import io
import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from benchmarks.accelerators.agenda import PART
from ocl_jax.data import load_dataset

TRAINING_IMAGES_A_CLASS = 200


def _encoded(image: np.ndarray) -> bytes:
    """WebP takes three quarters of the room that PNG does."""
    Image.fromarray(image).save(stream := io.BytesIO(), "WEBP", lossless=True)
    return stream.getvalue()


def main() -> None:
    """Writes two Parquet files, and prints their size."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("out", type=Path, help="the folder that will be --data on the machine")
    parser.add_argument("--data", default="", help="your CIFAR-100, in place of a download")
    arguments = parser.parse_args()
    data, folder = load_dataset("cifar100", arguments.data), arguments.out / PART
    folder.mkdir(parents=True, exist_ok=True)
    names = json.dumps({"info": {"features": {"label": {"names": data.class_names}}}})
    for part, split, most in (
        ("train", data.train, TRAINING_IMAGES_A_CLASS),
        ("test", data.test, None),
    ):
        classes = [np.flatnonzero(split.labels == c)[:most] for c in np.unique(split.labels)]
        rows = np.sort(np.concatenate(classes))
        columns = {"img": [_encoded(split.images[i]) for i in rows], "label": split.labels[rows]}
        table = pa.table(columns, metadata={"huggingface": names})
        pq.write_table(table, folder / f"{part}.parquet")
    print(f"{folder}: {sum(file.stat().st_size for file in folder.iterdir()) / 2**20:.1f} MiB")


if __name__ == "__main__":
    main()
