"""The time and the peak memory of `update` and `predict`, each with an empty cache.

python -m benchmarks.learner.own_images_cost [--data CIFAR100] [update] [camera] [predict]
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import sklearn.datasets
from PIL import Image

from ocl_jax.data import load_dataset
from tests.tiny_backbones import write_dinov2

BACKBONES = "facebook/dinov2-small", "timm/resnet18.a1_in1k"
PILE, PHOTOGRAPHS, PREDICTED = 920, 100, 100_000


def timed(name: str, folder: Path, *arguments: object) -> None:
    """Runs a verb in `folder`, and prints a row."""
    command = [Path(sys.executable).with_name("ocl-jax"), *map(str, arguments)]
    with tempfile.TemporaryDirectory(dir=folder) as cache:
        environment, started, peak = os.environ | {"OCL_JAX_CACHE": cache}, time.monotonic(), 0
        with subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.DEVNULL) as p:
            while p.poll() is None:
                lines = Path(f"/proc/{p.pid}/status").read_text().splitlines()
                peak = max([peak, *(int(x.split()[1]) for x in lines if x.startswith("VmHWM"))])
                time.sleep(0.1)
        if p.returncode:
            sys.exit(p.returncode)
        print(
            f"| {name} | {time.monotonic() - started:.0f} s | {peak * 1024 / 1e9:.2f} GB |",
            flush=True,
        )


def write(images: np.ndarray, names: list[str], folder: Path) -> None:
    """Saves each image under its name."""
    for image, name in zip(images, names, strict=True):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / name)


def update(data: str, folder: Path) -> None:
    """80 labeled images and a pile, with each backbone."""
    cifar = load_dataset("cifar100", data).train
    rows = np.concatenate([np.flatnonzero(cifar.labels == c)[-10:] for c in range(8)])
    write(cifar.images[rows], [f"labeled/{cifar.labels[i]}/{i}.png" for i in rows], folder)
    write(cifar.images[:PILE], [f"pile/{i}.png" for i in range(PILE)], folder)
    for number, backbone in enumerate(BACKBONES):
        sources = "--labeled=labeled", "--unlabeled=pile", f"--backbone={backbone}"
        timed(
            f"An update of {len(rows) + PILE:,} images, `{backbone}`",
            folder,
            "update",
            number,
            *sources,
        )


def camera(_: str, folder: Path) -> None:
    """Crops of scikit-learn's two photographs, enlarged and given a sensor's noise."""
    rng = np.random.default_rng(0)
    noise = rng.integers(0, 12, (3000, 4000, 3), np.uint8)
    for i in range(PHOTOGRAPHS):
        photograph = sklearn.datasets.load_sample_images().images[i % 2]
        crop = Image.fromarray(photograph[i:, i:] - photograph[i:, i:] // 16).resize((4000, 3000))
        name = f"labeled/{i % 2}/{i}.JPG" if i < PHOTOGRAPHS // 5 else f"pile/{i}.JPG"
        write((np.asarray(crop) + noise)[None], [name], folder)
    sources = "--labeled=labeled", "--unlabeled=pile", f"--backbone={BACKBONES[0]}"
    timed(f"An update of {PHOTOGRAPHS} JPEGs of 12 megapixels", folder, "update", "model", *sources)


def predict(_: str, folder: Path) -> None:
    """Distinct random images in one folder, with a tiny backbone."""
    images = np.random.default_rng(0).integers(0, 256, (PREDICTED, 8, 8, 3), np.uint8)
    write(images[:20], [f"labeled/{i % 2}/{i}.png" for i in range(20)], folder)
    backbone = f"--backbone={write_dinov2(folder / 'tiny')}"
    timed("A tiny model", folder, "update", "model", "--labeled=labeled", backbone)
    for start, end in ((0, PREDICTED // 10), (PREDICTED // 10, PREDICTED)):
        write(images[start:end], [f"pile/{i}.png" for i in range(start, end)], folder)
        timed(f"`predict` over {end:,} images", folder, "predict", "model", "pile", "--out=p.csv")


def main() -> None:
    """Runs the cases that are named, or all."""
    cases = {case.__name__: case for case in (update, camera, predict)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", default=list(cases))
    parser.add_argument("--data", default="", help="CIFAR-100, if it is not to be downloaded")
    given = parser.parse_args()
    for name in given.cases:
        with tempfile.TemporaryDirectory() as folder:
            cases[name](given.data, Path(folder))


if __name__ == "__main__":
    main()
