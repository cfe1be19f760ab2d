"""What the library must know of one kind of pretrained network."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import numpy as np

Tree = dict[str, Any]

CPU_IMAGES = 16
"""How many images a CPU has in work at once, in one pass or in several."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Family:
    """A kind of pretrained network: how to read its files, and how to run it.

    To add a kind, override `recognises`, `read` and `embed`, and `register` the class.
    """

    description: ClassVar[str] = ""
    """The networks that the family reads, for the message about one that no family knows."""
    adapted_arrays: ClassVar[str] = r".*(kernel|weight)"
    """A regular expression for the matrices among `params` that low-rank adapters change."""
    spare_tensors: ClassVar[str] = r"(.*\.)?(classifier|head|fc|pooler)\..*"
    """A regular expression for the tensors that `read` may leave out. Any other is refused."""

    code: str = ""
    """A digest of the code that registered a user's family, which `register` fills in."""

    def recognises(self, config: Tree) -> bool:
        """Says whether the content of a `config.json` describes a network of this family."""
        raise NotImplementedError

    def unsupported(self, config: Tree) -> list[str]:
        """Lists the settings of a `config.json` that `embed` would ignore, which are refused."""
        return []

    def read(self, config: Tree, tensors: Mapping[str, np.ndarray]) -> tuple[Tree, Tree]:
        """Turns a network's files into its architecture and its variables.

        Args:
            config: The content of `config.json`.
            tensors: The arrays of `model.safetensors`, by name.

        Returns:
            The architecture, as plain JSON values: `pixel_mean`, `pixel_std`, `image_size`,
            `smallest_size`, of which each image size must be a multiple, and what `embed` needs.
            Then the variables: `params` and any `batch_stats`.
        """
        raise NotImplementedError

    def embed(
        self, architecture: Tree, variables: Tree, images: jax.Array, mask: jax.Array, train: bool
    ) -> tuple[jax.Array, Tree]:
        """Runs the network, and returns the features `[N, d]` and the new `batch_stats`.

        Args:
            architecture: The first result of `read`.
            variables: The second result of `read`, as training has changed it.
            images: `[N, H, W, 3]`, resized and standardised.
            mask: `[N]`, false for padding.
            train: Normalise with the batch's statistics.
        """
        raise NotImplementedError

    def activations(self, architecture: Tree, params: Tree, side: int) -> tuple[int, int]:
        """Estimates the memory that an image of `side` pixels needs, which limits a batch.

        Returns:
            The number of values in the largest layer, and how many times as many a gradient keeps.
        """
        return 64 * side**2, 12

    def cpu_batch(self, architecture: Tree, side: int) -> int:
        """Returns how many images of `side` pixels a CPU should embed in one pass."""
        return CPU_IMAGES
