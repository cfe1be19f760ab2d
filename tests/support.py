"""Small models and tasks that compile and learn in seconds."""

import functools
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from ocl_jax.data import load_dataset
from ocl_jax.data.benchmark import DataOptions, make_benchmark
from ocl_jax.methods import OpenACL, ReplayMethod
from ocl_jax.models import layers
from ocl_jax.training.evaluation import evaluate
from ocl_jax.training.loop import Purpose, key_for

ROOT = Path(__file__).parent.parent
# A run of two tasks, four steps each.
TINY_RUN = {
    "data": {"first_tasks": 2, "label_fraction": 0.125},
    "model": {"width": 4, "blocks": (1,)},
    "method": {"name": "openacl", "num_proxies": 10, "memory_size": 40, "kmeans_images": 100},
}


class Mlp(nn.Module):
    @nn.compact
    def __call__(self, images, mask, train):
        x = nn.Dense(48, kernel_init=layers.kernel_init)(images.reshape(len(images), -1))
        return nn.relu(layers.BatchNorm()(x[None, None], mask, train)[0, 0])


def small(cls, **fields):
    sizes = {"num_classes": 8, "num_tasks": 4, "backbone": Mlp(), "epochs": 2}
    if issubclass(cls, ReplayMethod):
        sizes["memory_size"] = 80
    if issubclass(cls, OpenACL):
        sizes |= {"num_proxies": 10, "flip": False, "kmeans_images": 200}
    return cls(**sizes | fields)


@functools.cache
def digits():
    return make_benchmark(load_dataset("digits"), DataOptions(), seed=0)


def key(number=0):
    return key_for(number, Purpose.INIT)


@functools.cache
def _initial(method):
    return jax.jit(method.init, static_argnums=1)(key(), (8, 8, 3))


def initial(method):
    return jax.tree.map(jnp.copy, _initial(method))


def batches_of(data, padding=0):
    def first(images, count):
        return images.take(np.r_[np.arange(count - padding) * 7, [-1] * padding].astype(int))

    return {
        "labeled": first(data.labeled.select(slice(40, None)), 10),
        "unlabeled": first(data.pool, 12),
    }


def accuracies(method, state):
    benchmark = digits()
    return [
        evaluate(method, state, images, data.task, benchmark.tasks[-1].task).accuracy
        for images, data in zip(benchmark.evaluation, benchmark.tasks, strict=True)
    ]


def same(a, b):
    return jax.tree.all(jax.tree.map(np.array_equal, a, b))
