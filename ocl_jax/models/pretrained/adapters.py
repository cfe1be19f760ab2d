"""Adapters: a few trained arrays inside a frozen backbone.

Their arrays are the backbone's only `params`. So training and testing share them, and a method's
optimiser, average and teachers need to know nothing of them.
"""

import dataclasses
import functools
import re
from typing import Any

import jax
import jax.numpy as jnp
from flax import traverse_util

from ocl_jax._arrays import exact_product, fenced
from ocl_jax._options import option
from ocl_jax.errors import UserError
from ocl_jax.models.pretrained import transformer
from ocl_jax.models.pretrained.family import Tree
from ocl_jax.models.pretrained.weights import Weights


@dataclasses.dataclass(frozen=True, kw_only=True)
class Adapter:
    """Changes the tokens inside a frozen ViT. Override `init`, and `prompt`, `change` or both."""

    def init(self, key: jax.Array, depth: int, width: int) -> Any:
        """Makes the tree of trained arrays, for `depth` blocks and tokens of `width` numbers."""
        raise UserError(f"the adapter {type(self).__name__} needs an init(key, depth, width)")

    def prompt(self, params: Any, tokens: jax.Array) -> jax.Array:
        """Returns the tokens that enter the first block, of which the first gives the features.

        Args:
            params: The arrays that `init` made.
            tokens: `[N, T, width]`: the class token and the patches, with their positions added.
        """
        return tokens

    def change(
        self, params: Any, block: jax.Array, part: str, inputs: jax.Array, outputs: jax.Array
    ) -> jax.Array:
        """Returns what stands for the outputs of one part of a block.

        Args:
            params: The arrays that `init` made.
            block: The block's number from 0. It is traced, so use it as an index.
            part: The linear layer `query`, `key` or `value`, or the residual branch `attention` or
                `mlp`. Keys and values may both gain tokens, as in prefix tuning.
            inputs: `[N, T, width]`; those of a branch are not yet normalised.
            outputs: `[N, T, width]`, as the frozen network has them.
        """
        return outputs

    def _initial(self, key: jax.Array, weights: Weights) -> Any:
        if not isinstance(weights.family, transformer.Transformer):
            raise UserError(
                f"the adapter {type(self).__name__} needs a DINOv2 or one of timm's ViTs; only "
                "low_rank fits other backbones"
            )
        return self.init(key, *transformer.depth_and_width(weights.variables["params"]))

    def _embed(
        self, params: Any, weights: Weights, variables: Tree, images: jax.Array, mask: jax.Array
    ) -> jax.Array:
        prompt, change = (functools.partial(hook, params) for hook in (self.prompt, self.change))
        return transformer.embed(weights.architecture, variables["params"], images, prompt, change)


@dataclasses.dataclass(frozen=True, kw_only=True)
class LowRank(Adapter):
    """LoRA (Hu et al., 2022): adds a product of two thin matrices, at first zero, to some weights.

    Those are a ViT's attention layers, and a ResNet's convolutions.

    Attributes:
        rank: The thin matrices' shorter side.
    """

    rank: int = option(8, low=1, high=1024)

    def _initial(self, key: jax.Array, weights: Weights) -> Tree:
        params, pattern = {}, re.compile(f"params/({weights.family.adapted_arrays})")
        for number, (name, array) in enumerate(sorted(weights.arrays.items())):
            if array.ndim > 1 and (match := pattern.fullmatch(name)):
                *stack, inputs, outputs = array.shape
                down = jax.random.normal(
                    jax.random.fold_in(key, number), (*stack, inputs, self.rank)
                )
                up = jnp.zeros((*stack, self.rank, outputs))
                params[match[1].replace("/", ":")] = {"down": down * inputs**-0.5, "up": up}
        if not params:
            raise UserError("no matrix of the backbone matches its family's adapted_arrays")
        return params

    def _embed(
        self, params: Any, weights: Weights, variables: Tree, images: jax.Array, mask: jax.Array
    ) -> jax.Array:
        variables = merged(params, variables)
        return weights.family.embed(weights.architecture, variables, images, mask, False)[0]


def merged(params: Tree, variables: Tree) -> Tree:
    """Returns a backbone's variables with the products of a `LowRank`'s `params` added."""
    network = traverse_util.flatten_dict(variables["params"], sep=":")
    for name, pair in params.items():
        network[name] = network[name] + fenced(exact_product(pair["down"], pair["up"]))
    return variables | {"params": traverse_util.unflatten_dict(network, sep=":")}
