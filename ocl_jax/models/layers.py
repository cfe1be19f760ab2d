"""Convolution, masked batch normalisation and linear layers, with PyTorch's defaults.

Inside a backbone, activations are `[H, W, N, C]`. The CPU's convolution needs that order, and for
an accelerator the compiler chooses the order in memory by itself. Parameters and norm statistics
are float32 even where the activations are bfloat16.
"""

import functools
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from ocl_jax.models import cpu_convolution, sharding

# Uniform within 1 / sqrt(fan_in).
kernel_init = nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")

BATCH_AXIS, SPATIAL_AXES = 2, (0, 1)
MAPS = "intermediates"
"""The collection in which a backbone shows its feature maps. Flax fills it only on request."""


class Conv(nn.Module):
    """A square convolution without bias, padded by `size // 2` on every side."""

    features: int
    size: int = 3
    stride: int = 1
    kernel_init: Callable[..., jax.Array] = kernel_init

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        """Convolves a backbone's activations."""
        shape = (self.size, self.size, x.shape[-1], self.features)
        kernel = self.param("kernel", self.kernel_init, shape)
        if x.dtype == jnp.bfloat16:
            kernel = kernel.astype(x.dtype)
        return _convolve(x, kernel, self.stride)


@functools.partial(jax.jit, static_argnames="stride")
def _convolve(x: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    """The platform that the program is lowered for decides, not the one that traces it."""
    return jax.lax.platform_dependent(
        x,
        kernel,
        cpu=lambda x, kernel: _convolve_on_cpu(x, kernel, stride),
        default=lambda x, kernel: _convolve_with_xla(x, kernel, stride),
    )


def _convolve_with_xla(x: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    padding, layout = [(len(kernel) // 2, len(kernel) // 2)] * 2, ("HWNC", "HWIO", "HWNC")
    return jax.lax.conv_general_dilated(x, kernel, (stride,) * 2, padding, dimension_numbers=layout)


def _convolve_on_cpu(x: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    if x.dtype == jnp.bfloat16:  # Winograd's transforms would magnify its rounding.
        return _convolve_on_cpu(widen(x), widen(kernel), stride).astype(x.dtype)
    convolve = functools.partial(cpu_convolution.convolve, stride=stride)
    if sharding.device_count() == 1 or x.shape[BATCH_AXIS] % sharding.device_count():
        return convolve(x, kernel)
    # The compiler cannot follow the rows through its reshapes, and would gather them.
    rows = PartitionSpec(None, None, sharding.AXIS)
    return jax.shard_map(convolve, in_specs=(rows, PartitionSpec()), out_specs=rows)(x, kernel)


def widen(x: jax.Array) -> jax.Array:
    """Makes an array at least float32."""
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


class BatchNorm(nn.Module):
    """Batch normalisation whose statistics leave out padded images.

    Unlike Flax's, it stores the unbiased variance, as PyTorch does, and a batch with no real
    image stays finite and leaves the running statistics alone.
    """

    momentum: float = 0.9
    epsilon: float = 1e-5

    @nn.compact
    def __call__(self, x: jax.Array, mask: jax.Array, train: bool) -> jax.Array:
        """Normalises a backbone's activations; `mask` is `[N]`, true for real images."""
        channels, narrow, x = x.shape[-1], x.dtype == jnp.bfloat16, widen(x)
        scale = self.param("scale", nn.initializers.ones, (channels,))
        bias = self.param("bias", nn.initializers.zeros, (channels,))
        running_mean = self.variable("batch_stats", "mean", jnp.zeros, (channels,))
        running_var = self.variable("batch_stats", "var", jnp.ones, (channels,))
        mean, var = running_mean.value, running_var.value
        if train:
            count = mask.sum() * (x.size // (channels * len(mask)))
            weight = mask[:, None] / jnp.maximum(count, 1)
            mean = (x.sum(SPATIAL_AXES) * weight).sum(0)
            var = jnp.maximum(((x * x).sum(SPATIAL_AXES) * weight).sum(0) - mean * mean, 0)
            # A variance of 0 would magnify the padding in every layer, until it overflows.
            var = jnp.where(count > 0, var, 1)
            rate = (1 - self.momentum) * (count > 0)
            running_mean.value += rate * (mean - running_mean.value)
            running_var.value += rate * (
                var * count / jnp.maximum(count - 1, 1) - running_var.value
            )
        scale = scale * jax.lax.rsqrt(var + self.epsilon)
        bias = bias - mean * scale
        if not train:
            scale, bias = ForEachImage()(jnp.stack([scale, bias]), x.shape[BATCH_AXIS])
        y = x * scale + bias
        return y.astype(jnp.bfloat16) if narrow else y


class ForEachImage(nn.Module):
    """Copies what would otherwise be broadcast, so that a CPU vectorises a loop over `N * C`."""

    def __call__(self, rows: jax.Array, count: int) -> jax.Array:
        """`[k, C]` as `[k, count, C]`."""
        copies = jnp.broadcast_to(rows[:, None], (len(rows), count, rows.shape[1]))
        return _kept_on_cpu(copies)


@jax.jit
def _kept_on_cpu(x: jax.Array) -> jax.Array:
    return jax.lax.platform_dependent(x, cpu=jax.lax.optimization_barrier, default=lambda x: x)


class MaxPool(nn.Module):
    """Takes the maximum of 3x3 windows at stride 2, as ImageNet stems do."""

    def __call__(self, x: jax.Array) -> jax.Array:
        """Pools a backbone's activations."""
        padding = [(1, 1), (1, 1), (0, 0), (0, 0)]
        return jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, (3, 3, 1, 1), (2, 2, 1, 1), padding)
