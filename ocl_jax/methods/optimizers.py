"""The optimisers that a config can name."""

import collections
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from ocl_jax import _options
from ocl_jax._arrays import stack
from ocl_jax._options import option
from ocl_jax.errors import UserError

OPTIMIZERS = ("sgd", "adam", "muon", "own")

_MOMENTUM = 0.9
_ADAM_SHARE = 0.3
_QUINTIC, _ROUNDS = (3.4445, -4.775, 2.0315), 5


@dataclasses.dataclass(frozen=True, kw_only=True)
class Optimizer:
    """The optimiser. A config that names none gets the method's usual one.

    Attributes:
        name: `muon` is Muon with momentum 0.9 for the convolutions and Adam at 0.3 of the learning
            rate for the other weights; it suits a rate near 0.01. `own` is the `optimizer` of the
            method's class. The name of a registered optimiser works too.
        momentum: The momentum of SGD.
        weight_decay: This multiple of each parameter is added to its gradient, as in PyTorch.
        own: The optimiser that the name `own` stands for.
    """

    name: str = option("sgd", choices=OPTIMIZERS)
    momentum: float = option(0.0, low=0, high=1)
    weight_decay: float = option(0.0, low=0)
    own: Callable[[Any], optax.GradientTransformation] | None = None

    def __post_init__(self) -> None:
        _options.check(self)
        if self.momentum and self.name != "sgd":
            raise UserError(f"momentum applies to sgd, not to {self.name}")

    def __call__(self, learning_rate: Any) -> optax.GradientTransformation:
        """Returns the Optax optimiser at a learning rate, which may be traced."""
        decay = optax.add_decayed_weights(self.weight_decay)
        if self.name == "own":
            assert self.own is not None
            own = self.own(learning_rate)
            return optax.chain(decay, own) if self.weight_decay else own
        if self.name == "muon":
            return optax.chain(decay, muon(learning_rate))
        if self.name == "adam":
            return optax.chain(decay, optax.adam(learning_rate))
        return optax.chain(decay, optax.sgd(learning_rate, self.momentum or None))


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
