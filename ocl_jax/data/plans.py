"""Plans: the rows of every step of an epoch, fixed before the epoch starts."""

import dataclasses

import numpy as np

from ocl_jax.data.tasks import ImageSet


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


def shuffled(rng: np.random.Generator, images: ImageSet, batch_size: int, steps: int) -> Column:
    """Deals out the images in random order, each at most once, and pads if they run out."""
    order = rng.permutation(len(images))[: steps * batch_size]
    indices = np.pad(order, (0, steps * batch_size - len(order)), constant_values=-1)
    return Column(images, indices.reshape(steps, batch_size))
