"""The Linen module that starts from pretrained weights."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from ocl_jax._arrays import exact_product, fenced
from ocl_jax.errors import UserError
from ocl_jax.models.pretrained.adapters import Adapter
from ocl_jax.models.pretrained.preprocessing import LARGEST_SIZE
from ocl_jax.models.pretrained.transformer import Transformer
from ocl_jax.models.pretrained.weights import Weights, read

# The rest of a card is for the weights, the optimiser's state, and a second batch in flight.
_BUDGET_BYTES = 5 * 2**30


class Pretrained(nn.Module):
    """A backbone whose `init` gives pretrained weights, whatever the key.

    Under `jit`, `init` compiles them in as constants, so it is quicker without.

    Attributes:
        weights: What `init` gives.
        frozen: Keep the weights among the `batch_stats`, where no optimiser reaches them, and
            always normalise with the stored statistics. Gradients still reach the images.
        image_size: The side of the square that images are resized to.
        adapter: Trains inside a frozen backbone, whose only `params` are then the adapter's.
    """

    weights: Weights
    frozen: bool
    image_size: int
    adapter: Adapter | None = None

    @property
    def digest(self) -> str:
        """The SHA-256 of the pretrained weights."""
        return self.weights.digest

    @nn.nowrap
    def pretrained_variables(self) -> dict[str, Any]:
        """What `init` gives, less any adapter, as NumPy arrays and without running the network."""
        variables = self.weights.variables
        tree: dict[str, Any] = {"batch_stats": {"statistics": variables["batch_stats"]}}
        tree.setdefault(self._collection, {})["network"] = variables["params"]
        return tree

    @nn.nowrap
    def with_adapter(self, adapter: Adapter) -> "Pretrained":
        """The same backbone, frozen, with an adapter that trains."""
        return self.clone(frozen=True, adapter=adapter)

    @nn.nowrap
    def with_patches(self, wanted: bool = True) -> "Pretrained":
        """The same backbone, which gives or leaves out patch features if it is one of our ViTs."""
        family, arrays = self.weights.family, self.weights.arrays
        if type(family).embed is not Transformer.embed:
            return self
        architecture = {k: v for k, v in self.weights.architecture.items() if k != "patches"}
        return self.clone(
            weights=Weights(architecture | ({"patches": True} if wanted else {}), arrays)
        )

    @property
    def feature_kinds(self) -> int:
        """How many kinds of feature, all of one width, it gives side by side."""
        return 3 if "patches" in self.weights.architecture else 1

    @nn.nowrap
    def in_bfloat16(self) -> "Pretrained":
        """The same backbone with bfloat16 products. Its digest, and so its cache, is another."""
        weights = Weights(self.weights.architecture | {"bfloat16": True}, self.weights.arrays)
        return self.clone(weights=weights)

    @nn.nowrap
    def images_at_once(self, most: int, *, gradients: bool = False) -> int:
        """How many images one pass may take on a card of 16 GB: `most`, halved until they fit."""
        weights, params = self.weights, self.weights.variables["params"]
        values, depth = weights.family.activations(weights.architecture, params, self.image_size)
        while most > 1 and most * 4 * values * (depth if gradients else 1) > _BUDGET_BYTES:
            most //= 2
        return most

    @property
    def _collection(self) -> str:
        return "batch_stats" if self.frozen else "params"

    @nn.compact
    def __call__(self, images: jax.Array, mask: jax.Array, train: bool) -> jax.Array:
        """Embeds floats in [0, 1], `[N, H, W, 3]` of any size, as `[N, d]`; see `ResNet`."""

        def variable(collection: str, name: str) -> Any:
            def initial() -> Any:  # A copy, because the training loop donates its state.
                return jax.tree.map(jnp.array, self.pretrained_variables()[collection][name])

            return self.variable(collection, name, initial)

        params = variable(self._collection, "network").value
        stats = variable("batch_stats", "statistics")
        train, variables = train and not self.frozen, {"params": params, "batch_stats": stats.value}
        if adapter := self.adapter:
            variables["adapter"] = self.variable(
                "params", "adapter", lambda: adapter._initial(self.make_rng("params"), self.weights)
            ).value
        features, changed = self.embedded(variables, images, mask, train)
        if train and not self.is_initializing():
            stats.value = changed
        return features

    @nn.nowrap
    def embedded(self, variables: Any, images: jax.Array, mask: jax.Array, train: bool) -> Any:
        """The features and the new statistics, for variables as the weights' family has them."""
        architecture = self.weights.architecture
        images = _resized(_resized(images, 1, self.image_size), 2, self.image_size)
        mean, std = (jnp.array(architecture[name]) for name in ("pixel_mean", "pixel_std"))
        images = (images - mean) / std
        if self.adapter:
            own = variables["adapter"]
            return self.adapter._embed(own, self.weights, variables, images, mask), {}
        return self.weights.family.embed(architecture, variables, images, mask, train)


def _resized(images: jax.Array, axis: int, size: int) -> jax.Array:
    """A bicubic `jax.image.resize` of one axis, as a matrix product that is `fenced`."""
    if (old := images.shape[axis]) == size:
        return images
    lines = jnp.moveaxis(images, axis, -1)
    weights = jax.image.resize(jnp.eye(old), (old, size), "bicubic")
    resized = fenced(exact_product(lines.reshape(-1, old), weights))
    return jnp.moveaxis(resized.reshape(*lines.shape[:-1], size), -1, axis)


def load_pretrained(name: str, *, frozen: bool = True, image_size: int = 0) -> Pretrained:
    """Reads a backbone: timm's ResNet-18, ResNet-34, ResNet-50 or ViT, or a DINOv2.

    Args:
        name: A folder with `config.json` and `model.safetensors`, or a Hugging Face name such as
            `timm/resnet18.a1_in1k` or `facebook/dinov2-small`, which is downloaded once.
            `NAME@REVISION` chooses a branch, a tag or a commit.
        frozen: Whether training leaves it as it is.
        image_size: The side that it resizes images to; 0 for the one it was trained at.

    Raises:
        UserError: It cannot be found or read whole, or the size does not suit it.
    """
    return checked_backbone(name, read(name), frozen=frozen, image_size=image_size)


def checked_backbone(name: str, weights: Weights, *, frozen: bool, image_size: int) -> Pretrained:
    """The backbone of weights that were read from `name`. See `load_pretrained`."""
    size, smallest = (
        image_size or weights.architecture["image_size"],
        weights.architecture["smallest_size"],
    )
    if not smallest <= size <= LARGEST_SIZE or size % smallest:
        multiple = f" and a multiple of {smallest}" if smallest > 1 else ""
        raise UserError(
            f"the image size for {name} must be from {smallest} to {LARGEST_SIZE}{multiple}, "
            f"not {size}"
        )
    backbone = Pretrained(weights, frozen, size)
    try:
        jax.eval_shape(
            lambda key: backbone.init(key, jnp.zeros((1, size, size, 3)), jnp.ones(1, bool), False),
            jax.ShapeDtypeStruct((2,), jnp.uint32),
        )
    except Exception as error:  # Flax and JAX have many kinds of shape error.
        raise UserError(f"the backbone {name} has weights that do not fit its config") from error
    return backbone
