"""How well a linear discriminant on the untrained fast backbone tells a pool from the data.

    python -m benchmarks.methods.pool_likeness cifar10 cifar100 tiny_imagenet

The first name is the data set, and the others are pools. Write `NAME=PATH` for a copy of your own.
An accuracy of 50% means that a pool looks like the data.
"""

import argparse

import jax
import numpy as np

from ocl_jax.data import ImageSet, load_dataset
from ocl_jax.methods import OpenACLFree
from ocl_jax.methods.gaussians import Gaussians
from ocl_jax.methods.inference import features_of
from ocl_jax.models.fast import FastNet

_SIDE, _MOST_IMAGES = 32, 3000


def main() -> None:
    """Prints each pool's accuracy, on a third of the images that the discriminant has not seen."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data")
    parser.add_argument("pools", nargs="+")
    arguments = parser.parse_args()
    method = OpenACLFree(num_classes=2, num_tasks=1, backbone=FastNet(), flip=False)
    state = jax.jit(method.init, static_argnums=1)(jax.random.key(0), (_SIDE, _SIDE, 3))

    def features(source: str) -> np.ndarray:
        name, _, path = source.partition("=")
        images = ImageSet.of(load_dataset(name, path, image_size=_SIDE).train.images)
        chosen = np.random.default_rng(0).permutation(len(images))[:_MOST_IMAGES]
        return features_of(method, state, images.select(chosen))

    own = features(arguments.data)
    for pool in arguments.pools:
        other = features(pool)
        points, labels = np.vstack([own, other]), np.repeat([0, 1], [len(own), len(other)])
        held = np.arange(len(points)) % 3 == 0
        fitted = Gaussians.empty(2, own.shape[1]).with_classes(points[~held], labels[~held], True)
        weights = fitted.discriminant(0.1, 1e-6)
        scores = points[held] @ weights - (fitted.means.T * weights).sum(0) / 2
        print(f"{pool.partition('=')[0]}: {np.mean(scores.argmax(1) == labels[held]):.0%}")


if __name__ == "__main__":
    main()
