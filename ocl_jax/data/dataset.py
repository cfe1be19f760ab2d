"""Decoded images and their labels, as every reader returns them."""

import dataclasses

import numpy as np


@dataclasses.dataclass(frozen=True)
class Split:
    """The training or the test part of a data set.

    Attributes:
        images: uint8 RGB, `[N, H, W, 3]`. May be a read-only memory map. Or float32 features,
            `[N, d]`.
        labels: int32 `[N]`, indexing the data set's `class_names`; -1 where there is no label.
    """

    images: np.ndarray
    labels: np.ndarray


@dataclasses.dataclass(frozen=True)
class Dataset:
    """A decoded data set.

    Attributes:
        name: What results call it. Never a local path.
        class_names: One name for each label.
        train: The training images.
        test: The test images, without any copy of a training image unless the set is a published
            one. Has no rows when the source has no test part.
        fingerprint: A digest of the pixels and labels, in their order, as the files have them.
    """

    name: str
    class_names: tuple[str, ...]
    train: Split
    test: Split
    fingerprint: str
