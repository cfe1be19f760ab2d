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
    """Reads and runs one kind of network from a `config.json` and a `model.safetensors`."""

    description: ClassVar[str] = ""
    """Which networks it reads, for the message about one that no family knows."""
    adapted_arrays: ClassVar[str] = r".*(kernel|weight)"
    """A regular expression for the matrices among `params` that low-rank adapters change."""
    spare_tensors: ClassVar[str] = r"(.*\.)?(classifier|head|fc|pooler)\..*"
    """A regular expression for the tensors that `read` may leave out. Any other is refused."""

    code: str = ""
    """A digest of the code that registered a user's family, which `register` fills in."""

    def recognises(self, config: Tree) -> bool:
        """Whether the content of a `config.json` describes a network of this family."""
        raise NotImplementedError

    def unsupported(self, config: Tree) -> list[str]:
        """The settings of a recognised config that this family would not follow, for a refusal."""
        return []

    def read(self, config: Tree, tensors: Mapping[str, np.ndarray]) -> tuple[Tree, Tree]:
        """Returns the architecture, and the variables: `params` and any `batch_stats`.

        The architecture is plain JSON values: `pixel_mean`, `pixel_std`, `image_size`,
        `smallest_size`, of which each size must be a multiple, and what `embed` needs.
        """
        raise NotImplementedError

    def embed(
        self, architecture: Tree, variables: Tree, images: jax.Array, mask: jax.Array, train: bool
    ) -> tuple[jax.Array, Tree]:
        """The features `[N, d]` of resized and standardised images, and the new `batch_stats`."""
        raise NotImplementedError

    def activations(self, architecture: Tree, params: Tree, side: int) -> tuple[int, int]:
        """For one image: the values in the largest layer, and how many such a gradient keeps."""
        return 64 * side**2, 12

    def cpu_batch(self, architecture: Tree, side: int) -> int:
        """How many images a CPU should embed in one pass."""
        return CPU_IMAGES
