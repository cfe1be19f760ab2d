"""DINOv2's vision transformer (Oquab et al., 2024), as a function of its weights.

The weights of all blocks are stacked on a first axis, so that one block is compiled, not twelve.
"""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ocl_jax._arrays import fenced, join
from ocl_jax.models.pretrained.family import Family, Tree

_LINEAR = {
    "query": "attention.attention.query",
    "key": "attention.attention.key",
    "value": "attention.attention.value",
    "mix": "attention.output.dense",
    "widen": "mlp.fc1",
    "narrow": "mlp.fc2",
}
_PLAIN = {"hidden_act": "gelu", "use_swiglu_ffn": False, "num_channels": 3, "qkv_bias": True}
_PIXELS = {"pixel_mean": [0.485, 0.456, 0.406], "pixel_std": [0.229, 0.224, 0.225]}  # ImageNet's.
_CUBIC = -0.75  # PyTorch's bicubic kernel. `jax.image.resize` has -0.5.
# With more, a gradient computes each block again, since its attention would not fit on a card.
_MOST_TOKENS_KEPT = 1024


class DinoV2(Family):
    """Hugging Face's `Dinov2Model`."""

    description = "dinov2 with a GELU MLP, three channels and biased attention"
    finetuning_rate = 5e-6

    def recognises(self, config: Tree) -> bool:
        is_plain = all(config.get(key) in (value, None) for key, value in _PLAIN.items())
        return config.get("model_type") == "dinov2" and is_plain

    def read(self, config: Tree, tensors: Mapping[str, np.ndarray]) -> tuple[Tree, Tree]:
        side, patch = min(224, config["image_size"]), config["patch_size"]
        shape = {"heads": config["num_attention_heads"], "epsilon": config["layer_norm_eps"]}
        params = convert(tensors, config["num_hidden_layers"])
        return {"image_size": side, "smallest_size": patch, **_PIXELS, **shape}, {"params": params}

    def embed(
        self, architecture: Tree, variables: Tree, images: jax.Array, mask: jax.Array, train: bool
    ) -> tuple[jax.Array, Tree]:
        heads, epsilon = architecture["heads"], architecture["epsilon"]
        return embed(variables["params"], images, heads, epsilon), {}

    def activations(self, architecture: Tree, params: Tree, side: int) -> tuple[int, int]:
        tokens = 1 + (side // architecture["smallest_size"]) ** 2
        depth, width = params["blocks"]["gain1"].shape
        return 3 * architecture["heads"] * tokens**2 + 24 * tokens * width, depth


def convert(tensors: Mapping[str, np.ndarray], depth: int) -> dict[str, Any]:
    """Arranges the tensors of a Hugging Face `Dinov2Model` for `embed`."""

    def linear(name: str) -> dict[str, np.ndarray]:
        return {"kernel": tensors[f"{name}.weight"].T, "bias": tensors[f"{name}.bias"]}

    def norm(name: str) -> dict[str, np.ndarray]:
        return {"scale": tensors[f"{name}.weight"], "bias": tensors[f"{name}.bias"]}

    def block(prefix: str) -> dict[str, Any]:
        parts: dict[str, Any] = {ours: linear(prefix + theirs) for ours, theirs in _LINEAR.items()}
        for i in (1, 2):
            parts[f"norm{i}"] = norm(f"{prefix}norm{i}")
            parts[f"gain{i}"] = tensors[f"{prefix}layer_scale{i}.lambda1"]
        return parts

    blocks = [block(f"encoder.layer.{i}.") for i in range(depth)]
    patches = "embeddings.patch_embeddings.projection"
    return {
        "patches": {
            "kernel": tensors[f"{patches}.weight"].transpose(2, 3, 1, 0),
            "bias": tensors[f"{patches}.bias"],
        },
        "class_token": tensors["embeddings.cls_token"][0, 0],
        "positions": tensors["embeddings.position_embeddings"][0],
        "blocks": jax.tree.map(lambda *layers: np.stack(layers), *blocks),
        "norm": norm("layernorm"),
    }


def embed(params: Mapping[str, Any], images: jax.Array, heads: int, epsilon: float) -> jax.Array:
    """The class token after the last norm, `[N, d]`, for normalised images `[N, H, W, 3]`."""

    def normalise(x: jax.Array, weights: Mapping[str, jax.Array]) -> jax.Array:
        x = x - x.mean(-1, keepdims=True)
        x = x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + epsilon)
        return x * weights["scale"] + weights["bias"]

    def block(x: jax.Array, weights: Mapping[str, Any], kept: int | None = None) -> jax.Array:
        y = normalise(x, weights["norm1"])
        query, key, value = (
            _linear(rows, weights[name]).reshape(*rows.shape[:2], heads, -1).swapaxes(1, 2)
            for name, rows in (("query", y[:, :kept]), ("key", y), ("value", y))
        )
        attention = jax.nn.softmax(query @ key.swapaxes(2, 3) * query.shape[-1] ** -0.5)
        x = x[:, :kept]
        y = (attention @ value).swapaxes(1, 2).reshape(x.shape)
        x = x + weights["gain1"] * _linear(y, weights["mix"])
        y = _linear(normalise(x, weights["norm2"]), weights["widen"])
        y = y * (1 + jax.lax.erf(y * 0.5**0.5)) / 2
        return x + weights["gain2"] * _linear(y, weights["narrow"])

    def weights_of(index: jax.Array | int) -> Any:
        return jax.tree.map(lambda stacked: jnp.asarray(stacked)[index], params["blocks"])

    last = len(params["blocks"]["gain1"]) - 1
    x = _tokens(params, images)
    layer = jax.checkpoint(block) if x.shape[1] > _MOST_TOKENS_KEPT else block
    x = jax.lax.fori_loop(0, last, lambda i, x: layer(x, weights_of(i)), x)
    # Nothing reads the last block's other tokens.
    return normalise(block(x, weights_of(last), kept=1)[:, 0], params["norm"])


def _linear(x: jax.Array, weights: Mapping[str, jax.Array]) -> jax.Array:
    rows, kernel = fenced((x.reshape(-1, x.shape[-1]), weights["kernel"]))
    flat = rows @ kernel + weights["bias"]
    return fenced(flat).reshape(*x.shape[:-1], flat.shape[-1])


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
