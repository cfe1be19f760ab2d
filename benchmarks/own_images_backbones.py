"""Chooses the default backbone and image size, on CIFAR-100's 40 tuning classes.

    python benchmarks/own_images_backbones.py [--data CIFAR100]

Each of 400 images is classified by the nearest class mean of the other 399. The time is that of
the CPU, for an image, without compilation.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
from own_images_data import write_bank

from ocl_jax.cli.process import keep_freed_memory
from ocl_jax.learner.features import Embedder, read
from ocl_jax.models.pretrained import load_pretrained

SIZES = {"timm/resnet18.a1_in1k": (224,), "facebook/dinov2-small": (112, 168, 224)}
EACH = 10


def leave_one_out(features: np.ndarray) -> float:
    """The accuracy, in percent, for features `[classes, images, d]`."""
    features = features / np.linalg.norm(features, axis=-1, keepdims=True)
    sums = features.sum(1)
    scores = features @ (sums / np.linalg.norm(sums, axis=-1, keepdims=True)).T
    others, classes = sums[:, None] - features, np.arange(len(features))
    scores[classes, :, classes] = (features * others).sum(-1) / np.linalg.norm(others, axis=-1)
    return 100 * float(np.mean(scores.argmax(-1) == classes[:, None]))


def main() -> None:
    """Prints a row for each backbone and size."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="CIFAR-100, if it is not to be downloaded")
    keep_freed_memory()
    with tempfile.TemporaryDirectory() as folder:
        bank = write_bank(parser.parse_args().data, Path(folder), "tuning")["train"]
        paths = [str(path) for files in bank.values() for path in files[:EACH]]
        for name, sizes in SIZES.items():
            for size in sizes:
                embedder = Embedder(load_pretrained(name, image_size=size))
                images = np.stack([image for _, image in read(paths, size)])
                embedder.pixels(images[:1])
                started = time.process_time()
                features = embedder.pixels(images).reshape(len(bank), EACH, -1)
                cost = 1000 * (time.process_time() - started) / len(paths)
                accuracy = leave_one_out(features)
                print(f"| `{name}` | {size} | {accuracy:.1f} | {cost:.0f} ms |", flush=True)


if __name__ == "__main__":
    main()
