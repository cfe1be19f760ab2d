"""Optimisers that need more than a rate from Optax."""

import collections
import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax

from ocl_jax._arrays import stack

_MOMENTUM = 0.9
_ADAM_SHARE = 0.3
_QUINTIC, _ROUNDS = (3.4445, -4.775, 2.0315), 5


def muon(learning_rate: Any) -> optax.GradientTransformation:
    """Muon (Jordan et al., 2024) for the convolutions, and Adam at a lower rate for the rest.

    Its updates and its state are those of `optax.contrib.muon`. That orthogonalises each kernel in
    a loop of its own, which costs a GPU hundreds of small launches. Here Optax stops before that
    part, and kernels are orthogonalised in a few stacks.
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
        leaves = jax.lax.platform_dependent(
            leaves,
            cpu=functools.partial(_orthogonalised, padding=False),
            default=functools.partial(_orthogonalised, padding=True),
        )
        return optax.tree.scale(learning_rate, jax.tree.unflatten(structure, leaves)), state

    return optax.GradientTransformation(normalised.init, update)


def _orthogonalised(leaves: list[jax.Array], padding: bool) -> list[jax.Array]:
    """Orthogonalises the kernels among the leaves, which have norm 1 before Optax's scale by shape.

    Rows of zeros change nothing, so with `padding` all kernels with as many outputs share a stack.
    That trades arithmetic for launches.
    """
    stacks: dict[Any, dict[int, jax.Array]] = collections.defaultdict(dict)
    results = list(leaves)
    for place, leaf in enumerate(leaves):
        if leaf.ndim == 4:
            matrix = leaf.reshape(-1, leaf.shape[-1])
            stacks[matrix.shape[1] if padding else matrix.shape][place] = matrix
    for matrices in stacks.values():
        rows = max(map(len, matrices.values()))
        padded = [jnp.pad(x / _scale(x), [(0, rows - len(x)), (0, 0)]) for x in matrices.values()]
        for (place, old), new in zip(matrices.items(), _newton_schulz(stack(padded)), strict=True):
            results[place] = _scale(old) * new[: len(old)].reshape(leaves[place].shape)
    return results


def _scale(matrix: jax.Array) -> float:
    return max(1, matrix.shape[1] / len(matrix)) ** 0.5


def _newton_schulz(matrices: jax.Array) -> jax.Array:
    is_tall = matrices.shape[1] > matrices.shape[2]
    x, (linear, cubic, quintic) = matrices.mT if is_tall else matrices, _QUINTIC
    for _ in range(_ROUNDS):
        gram = x @ x.mT
        x = linear * x + (cubic * gram + quintic * gram @ gram) @ x
    return x.mT if is_tall else x
