"""Chooses the default backbone and image size, on CIFAR-100's 40 tuning classes.

    python -m benchmarks.learner.own_images_backbones [--data CIFAR100]

Each of 400 images is classified by the nearest class mean of the other 399. The time is that of
the CPU, for an image, without compilation. With `--finetune`, it instead compares a frozen model
with a fine-tuned one, on ten of those classes with 20 labels each.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.learner.banks import write_bank
from ocl_jax._heap import keep_freed_memory
from ocl_jax.learner import Learner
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


def compare_finetuning(bank: dict[str, dict[str, list[Path]]], folder: Path) -> None:
    """Prints a row for each backbone."""
    names = list(bank["train"])[:10]
    table = folder / "labels.csv"
    rows = [f"{path},{name}" for name in names for path in bank["train"][name][:20]]
    table.write_text("\n".join(["path,label", *rows]))
    test = [path for name in names for path in bank["test"][name]]
    for number, backbone in enumerate(SIZES):
        learner, cells = Learner(folder / str(number)), []
        for epochs in (0, 3):
            started = time.process_time()
            learner.update(table, backbone=backbone, finetune_epochs=epochs)
            seconds = time.process_time() - started
            right = [p.label == Path(p.path).parent.name for p in learner.predict(test)]
            cells.append(f"{100 * np.mean(right):.1f}")
        print(f"| `{backbone}` | {' | '.join(cells)} | {seconds:.0f} s |", flush=True)


def main() -> None:
    """Prints a row for each backbone and size."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="CIFAR-100, if it is not to be downloaded")
    parser.add_argument("--finetune", action="store_true")
    given = parser.parse_args()
    keep_freed_memory()
    with tempfile.TemporaryDirectory() as folder:
        parts = write_bank(given.data, Path(folder), "tuning")
        if given.finetune:
            compare_finetuning(parts, Path(folder))
            return
        bank = parts["train"]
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
