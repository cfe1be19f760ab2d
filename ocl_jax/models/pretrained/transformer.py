"""A vision transformer (Dosovitskiy et al., 2021), as a function of its weights.

The weights of all blocks are stacked on a first axis, so that one block is compiled, not twelve.
"""

import functools
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ocl_jax._arrays import fenced, join
from ocl_jax.models.pretrained.family import Family, Tree

_CUBIC = -0.75  # PyTorch's bicubic kernel. `jax.image.resize` has -0.5.
# With more, a gradient computes each block again, since its attention would not fit on a card.
_MOST_TOKENS_KEPT = 1024


class Transformer(Family):
    """Runs the transformers of any publisher. A subclass reads one's files."""

    finetuning_rate = 5e-6

    def embed(
        self, architecture: Tree, variables: Tree, images: jax.Array, mask: jax.Array, train: bool
    ) -> tuple[jax.Array, Tree]:
        heads, epsilon = architecture["heads"], architecture["epsilon"]
        return embed(variables["params"], images, heads, epsilon, "bfloat16" in architecture), {}

    def activations(self, architecture: Tree, params: Tree, side: int) -> tuple[int, int]:
        tokens = 1 + (side // architecture["smallest_size"]) ** 2
        depth, width = params["blocks"]["norm1"]["scale"].shape
        return 3 * architecture["heads"] * tokens**2 + 24 * tokens * width, depth


def linear_layer(tensors: Mapping[str, np.ndarray], name: str) -> Tree:
    """PyTorch's linear layer or patch convolution of this name, with its outputs last."""
    weight = tensors[f"{name}.weight"]
    return {"kernel": np.moveaxis(weight, (0, 1), (-1, -2)), "bias": tensors[f"{name}.bias"]}


def norm_layer(tensors: Mapping[str, np.ndarray], name: str) -> Tree:
    """PyTorch's layer norm of this name."""
    return {"scale": tensors[f"{name}.weight"], "bias": tensors[f"{name}.bias"]}


def stacked(blocks: Iterable[Tree]) -> Tree:
    """The blocks' weights as `embed` takes them."""
    return jax.tree.map(lambda *layers: np.stack(layers), *blocks)


def embed(
    params: Mapping[str, Any], images: jax.Array, heads: int, epsilon: float, bfloat16: bool = False
) -> jax.Array:
    """The class token after the last norm, `[N, d]`, for normalised images `[N, H, W, 3]`.

    With `bfloat16`, the blocks round the operands of their matrix products, and nothing else.
    """
    product = _narrow_product if bfloat16 else jnp.matmul
    linear = functools.partial(_linear, bfloat16=bfloat16)

    def normalise(x: jax.Array, weights: Mapping[str, jax.Array]) -> jax.Array:
        x = x - x.mean(-1, keepdims=True)
        x = x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + epsilon)
        return x * weights["scale"] + weights["bias"]

    def block(x: jax.Array, weights: Mapping[str, Any], kept: int | None = None) -> jax.Array:
        y = normalise(x, weights["norm1"])
        query, key, value = (
            linear(rows, weights[name]).reshape(*rows.shape[:2], heads, -1).swapaxes(1, 2)
            for name, rows in (("query", y[:, :kept]), ("key", y), ("value", y))
        )
        attention = jax.nn.softmax(product(query, key.swapaxes(2, 3)) * query.shape[-1] ** -0.5)
        x = x[:, :kept]
        y = product(attention, value).swapaxes(1, 2).reshape(x.shape)
        x = x + weights.get("gain1", 1) * linear(y, weights["mix"])
        y = linear(normalise(x, weights["norm2"]), weights["widen"])
        y = y * (1 + jax.lax.erf(y * 0.5**0.5)) / 2
        return x + weights.get("gain2", 1) * linear(y, weights["narrow"])

    def weights_of(index: jax.Array) -> Any:
        return jax.tree.map(lambda stack: jnp.asarray(stack)[index], params["blocks"])

    last = len(params["blocks"]["norm1"]["scale"]) - 1
    x = _tokens(params, images)
    layer = jax.checkpoint(block) if x.shape[1] > _MOST_TOKENS_KEPT else block
    x = jax.lax.fori_loop(0, last, lambda i, x: layer(x, weights_of(i)), x)
    final = jax.tree.map(lambda stack: stack[last], params["blocks"])
    return normalise(block(x, final, kept=1)[:, 0], params["norm"])  # Nothing reads other tokens.


def _linear(x: jax.Array, weights: Mapping[str, jax.Array], bfloat16: bool = False) -> jax.Array:
    operands = x.reshape(-1, x.shape[-1]), weights["kernel"]
    flat = _narrow_product(*operands) if bfloat16 else jnp.matmul(*fenced(operands))
    return fenced(flat + weights["bias"]).reshape(*x.shape[:-1], flat.shape[-1])


def _narrow_product(a: jax.Array, b: jax.Array) -> jax.Array:
    narrow = fenced((a.astype(jnp.bfloat16), b.astype(jnp.bfloat16)))
    return jnp.matmul(*narrow, preferred_element_type=jnp.float32)


def _tokens(params: Mapping[str, Any], images: jax.Array) -> jax.Array:
    """The class token and the patches, each with its position added."""
    patch, _, _, width = params["patches"]["kernel"].shape
    count, rows, columns = images.shape[0], images.shape[1] // patch, images.shape[2] // patch
    tiles = images[:, : rows * patch, : columns * patch].reshape(
        count, rows, patch, columns, patch, 3
    )
    flat = {**params["patches"], "kernel": params["patches"]["kernel"].reshape(-1, width)}
    patches = _linear(tiles.swapaxes(2, 3).reshape(count, rows * columns, -1), flat)
    side = round((len(params["positions"]) - 1) ** 0.5)
    grid = params["positions"][1:].reshape(side, side, width)
    grid = jnp.einsum("ri,cj,ijd->rcd", _bicubic(side, rows), _bicubic(side, columns), grid)
    first = jnp.broadcast_to(params["class_token"] + params["positions"][0], (count, 1, width))
    return join([first, patches + grid.reshape(-1, width)], 1)


def _bicubic(source: int, target: int) -> np.ndarray:
    """The `[target, source]` matrix that resamples one axis as PyTorch does, without antialias."""
    centres = (np.arange(target) + 0.5) * source / target - 0.5
    taps = np.floor(centres)[:, None] + np.arange(-1, 3)
    t = np.abs(taps - centres[:, None])
    near, far = ((_CUBIC + 2) * t - _CUBIC - 3) * t * t + 1, _CUBIC * (((t - 5) * t + 8) * t - 4)
    places = taps.clip(0, source - 1)[..., None] == np.arange(source)
    return (np.where(t <= 1, near, far)[..., None] * places).sum(1).astype(np.float32)
