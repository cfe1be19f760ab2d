"""Plans: the rows of every step of an epoch, fixed before the epoch starts."""

import dataclasses

import numpy as np

from ocl_jax.data.tasks import Batch, ImageSet


@dataclasses.dataclass(frozen=True)
class Column:
    """One of the batches that each step receives.

    Attributes:
        images: What the batch is taken from.
        indices: `[steps, batch size]`, positions in `images`; -1 is padding.
    """

    images: ImageSet
    indices: np.ndarray


Plan = dict[str, Column]


def first_batches(plan: Plan) -> dict[str, Batch]:
    """Reads the batches of a plan's first step."""
    return {name: column.images.take(column.indices[0]) for name, column in plan.items()}


def shuffled(rng: np.random.Generator, images: ImageSet, batch_size: int, steps: int) -> Column:
    """Deals out the images in random order, each at most once, and pads if they run out."""
    order = rng.permutation(len(images))[: steps * batch_size]
    indices = np.pad(order, (0, steps * batch_size - len(order)), constant_values=-1)
    return Column(images, indices.reshape(steps, batch_size))


def cycled(rng: np.random.Generator, images: ImageSet, batch_size: int, steps: int) -> Column:
    """Deals out the images in random order, and shuffles again whenever they run out."""
    return Column(images, _deal(rng, len(images), steps * batch_size).reshape(steps, batch_size))


def balanced(rng: np.random.Generator, images: ImageSet, batch_size: int, steps: int) -> Column:
    """Gives the classes equal turns, and cycles through the images of each."""
    classes = np.unique(images.labels)
    turns = classes[_deal(rng, len(classes), steps * batch_size)]
    indices = np.empty(len(turns), np.int64)
    for label in classes:
        own, places = np.flatnonzero(images.labels == label), np.flatnonzero(turns == label)
        indices[places] = own[_deal(rng, len(own), len(places))]
    return Column(images, indices.reshape(steps, batch_size))


def _deal(rng: np.random.Generator, size: int, count: int) -> np.ndarray:
    """Returns the first `count` numbers of one permutation of `range(size)` after another."""
    rounds = np.tile(np.arange(size), (-(-count // size), 1))
    return rng.permuted(rounds, axis=1).ravel()[:count]
