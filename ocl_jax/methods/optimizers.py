"""Optimisers that need more than a rate from Optax."""

import collections
from typing import Any

import jax
import jax.numpy as jnp
import optax

_MOMENTUM = 0.9
_ADAM_SHARE = 0.3
_QUINTIC, _ROUNDS = (3.4445, -4.775, 2.0315), 5


def muon(learning_rate: Any) -> optax.GradientTransformation:
    """Muon (Jordan et al., 2024) for the convolutions, and Adam at a lower rate for the rest.

    Its updates and its state are those of `optax.contrib.muon`. That orthogonalises each kernel in
    a loop of its own, which costs a GPU hundreds of small launches. Here Optax stops before that
    part, and kernels of one shape are orthogonalised together.
    """
    as_matrix = optax.contrib.MuonDimensionNumbers(reduction_axis=(0, 1, 2), output_axis=3)
    normalised = optax.contrib.muon(
        1.0,
        ns_steps=0,
        beta=_MOMENTUM,
        adam_learning_rate=_ADAM_SHARE,
        muon_weight_dimension_numbers=lambda params: jax.tree.map(
            lambda x: as_matrix if x.ndim == 4 else None, params
        ),
    )

    def update(grads: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        directions, state = normalised.update(grads, state, params)
        leaves, structure = jax.tree.flatten(directions)
        kernels = collections.defaultdict(list)
        for place, leaf in enumerate(leaves):
            if leaf.ndim == 4:
                kernels[leaf.shape].append(place)
        for places in kernels.values():
            stack = _orthogonalised(jnp.stack([leaves[place] for place in places]))
            for place, kernel in zip(places, stack, strict=True):
                leaves[place] = kernel
        return optax.tree.scale(learning_rate, jax.tree.unflatten(structure, leaves)), state

    return optax.GradientTransformation(normalised.init, update)


def _orthogonalised(kernels: jax.Array) -> jax.Array:
    """Newton-Schulz rounds on `[K, H, W, I, O]`, which has norm 1 before Optax's scale by shape."""
    x = kernels.reshape(len(kernels), -1, kernels.shape[-1])
    inputs, outputs = x.shape[1:]
    scale = max(1, outputs / inputs) ** 0.5
    x = (x.mT if inputs > outputs else x) / scale
    linear, cubic, quintic = _QUINTIC
    for _ in range(_ROUNDS):
        gram = x @ x.mT
        x = linear * x + (cubic * gram + quintic * gram @ gram) @ x
    return scale * (x.mT if inputs > outputs else x).reshape(kernels.shape)
