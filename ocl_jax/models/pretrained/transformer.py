"""A vision transformer (Dosovitskiy et al., 2021), as a function of its weights.

The weights of all blocks are stacked on a first axis, so that one block is compiled, not twelve.
"""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ocl_jax._arrays import fenced, join
from ocl_jax.models.pretrained.family import CPU_IMAGES, Family, Tree

_CUBIC = -0.75  # PyTorch's bicubic kernel. `jax.image.resize` has -0.5.
# With more, a gradient computes each block again, since its attention would not fit on a card.
_MOST_TOKENS_KEPT = 1024
_CPU_PATCHES = 512  # Enough for fast matrix products, and few enough to stay in the cache.


class Transformer(Family):
    """Runs the transformers of any publisher. A subclass reads one's files."""

    adapted_arrays = r"blocks/(query|key|value|mix)/kernel"

    def embed(
        self, architecture: Tree, variables: Tree, images: jax.Array, mask: jax.Array, train: bool
    ) -> tuple[jax.Array, Tree]:
        return embed(architecture, variables["params"], images), {}

    def activations(self, architecture: Tree, params: Tree, side: int) -> tuple[int, int]:
        tokens = 1 + (side // architecture["smallest_size"]) ** 2
        depth, width = depth_and_width(params)
        return 3 * architecture["heads"] * tokens**2 + 24 * tokens * width, depth

    def cpu_batch(self, architecture: Tree, side: int) -> int:
        patches = (side // architecture["smallest_size"]) ** 2
        return min(-(-_CPU_PATCHES // patches), CPU_IMAGES)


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


def depth_and_width(params: Mapping[str, Any]) -> tuple[int, int]:
    """The number of blocks, and the length of a token."""
    return params["blocks"]["norm1"]["scale"].shape


def embed(
    architecture: Tree,
    params: Mapping[str, Any],
    images: jax.Array,
    prompt: Callable[[jax.Array], jax.Array] | None = None,
    change: Callable[[Any, str, jax.Array, jax.Array], jax.Array] | None = None,
) -> jax.Array:
    """The class token after the last norm, `[N, d]`, for normalised images `[N, H, W, 3]`.

    `prompt` and `change` are an `Adapter`'s. If the architecture has `bfloat16`, the blocks round
    the operands of their matrix products, and nothing else. If it has `patches`, the token is
    followed by `_patch_features` from halfway through the blocks, as `[N, 3 * d]`.
    """
    heads, bfloat16 = architecture["heads"], "bfloat16" in architecture
    product = _narrow_product if bfloat16 else jnp.matmul
    linear = functools.partial(_linear, bfloat16=bfloat16)

    def normalise(x: jax.Array, weights: Mapping[str, Any]) -> jax.Array:
        x = x - x.mean(-1, keepdims=True)
        x = x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + architecture["epsilon"])
        return x * weights["scale"] + weights["bias"]

    def block(index: Any, x: jax.Array, kept: int | None = None) -> jax.Array:
        def changed(part: str, inputs: jax.Array, outputs: jax.Array) -> jax.Array:
            return change(jnp.asarray(index), part, inputs, outputs) if change else outputs

        def by_head(name: str, rows: jax.Array) -> jax.Array:
            rows = changed(name, rows, linear(rows, weights[name]))
            return rows.reshape(*rows.shape[:2], heads, -1).swapaxes(1, 2)

        weights = jax.tree.map(lambda stack: jnp.asarray(stack)[index], params["blocks"])
        y = normalise(x, weights["norm1"])
        query, key, value = by_head("query", y[:, :kept]), by_head("key", y), by_head("value", y)
        attention = jax.nn.softmax(product(query, key.swapaxes(2, 3)) * query.shape[-1] ** -0.5)
        x = x[:, :kept]
        y = product(attention, value).swapaxes(1, 2).reshape(x.shape)
        x = x + changed("attention", x, weights.get("gain1", 1) * linear(y, weights["mix"]))
        y = linear(normalise(x, weights["norm2"]), weights["widen"])
        y = y * (1 + jax.lax.erf(y * 0.5**0.5)) / 2
        return x + changed("mlp", x, weights.get("gain2", 1) * linear(y, weights["narrow"]))

    depth, x = depth_and_width(params)[0], _tokens(params, images)
    x = prompt(x) if prompt else x
    layer = jax.checkpoint(block) if x.shape[1] > _MOST_TOKENS_KEPT else block

    def advance(index: jax.Array, carried: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        x = layer(index, carried[0])  # Two loops would compile the block twice.
        return x, *(jnp.where(index < depth // 2, x, middle) for middle in carried[1:])

    x, *middle = jax.lax.fori_loop(0, depth - 1, advance, (x,) * (1 + ("patches" in architecture)))
    # Only the class token is read of the last block, but an adapter expects all tokens.
    token = normalise(block(depth - 1, x, None if change else 1)[:, 0], params["norm"])
    if not middle:
        return token
    return join([token, *_patch_features(normalise(middle[0][:, 1:], {"scale": 1, "bias": 0}))], 1)


def _patch_features(patches: jax.Array) -> list[jax.Array]:
    """Two summaries `[N, d]` of a square of patch tokens, `[N, P, d]`, which leave out the margin.

    The first is their mean around the centre. The second keeps their layout: it adds up the cells
    of a grid on the central half, with a random sign for each channel of each cell.
    """
    side, width = round(patches.shape[1] ** 0.5), patches.shape[2]

    def windows(middles: np.ndarray, spread: float) -> np.ndarray:
        offsets = (np.arange(side) + 0.5) / side - middles[:, None]
        lines = np.exp(-0.5 * (offsets / spread) ** 2)
        return np.kron(*[lines / lines.sum(1, keepdims=True)] * 2)

    centre, cells = windows(np.array([0.5]), 0.15), windows(np.linspace(5 / 16, 11 / 16, 4), 0.06)
    # Stored models rest on these signs, and only this generator keeps its values for ever.
    signs = np.random.RandomState(0).choice([-1, 1], (len(cells), width))
    return [(patches * mask.astype(np.float32)).sum(1) for mask in (centre.T, cells.T @ signs)]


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
