"""Small models and tasks that compile and learn in seconds."""

import dataclasses
import functools
import re
import shlex
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from ocl_jax._keys import Purpose, key_for
from ocl_jax.configuration.config import complete
from ocl_jax.data import load_dataset
from ocl_jax.data.scenarios import scenario as scenarios
from ocl_jax.data.scenarios.options import DataOptions
from ocl_jax.data.scenarios.splitting import by_class
from ocl_jax.evaluation.clean import evaluate
from ocl_jax.methods import METHODS, AddOn
from ocl_jax.methods.frozen.base import ClosedFormMethod
from ocl_jax.methods.inference import features_of
from ocl_jax.methods.moving_means import directions
from ocl_jax.methods.offline.base import OfflineMethod
from ocl_jax.models import layers
from ocl_jax.testing import Trial
from ocl_jax.training import loop

ROOT = Path(__file__).parent.parent
STEPPING = {name: cls for name, cls in METHODS.items() if not issubclass(cls, ClosedFormMethod)}
# A run of two tasks, four steps each.
TINY_RUN = {
    "data": {"first_tasks": 2, "label_fraction": 0.125},
    "model": {"width": 4, "blocks": (1,)},
    "method": {"name": "openacl", "num_proxies": 10, "memory_size": 40, "kmeans_images": 100},
}
# For a command that a test starts several times.
QUICK_COMPILER = {
    "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",
    "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
}
# Every method takes those of these that it has.
ONLINE = {
    "memory_size": 80,
    "num_proxies": 10,
    "novel_classes": 2,
    "flip": False,
    "kmeans_images": 200,
    "pretraining_crop_area": 0.7,
    "all_layers": False,  # The small backbone has one.
    "view_shrink": 1,
    "view_crop_area": 0.7,
    "random_features": 200,
    "largest_margin": 0.1,  # ORCA's own leaves so short a run underfitted.
}
# An offline method takes those of these that it has.
OFFLINE = {
    "learning_rate": 0.03,
    "epochs": 10,
    "consolidation_epochs": 12,
    "batch_size": 16,
    "distilled_batch_size": 16,
    "stored_batch_size": 17,
    "replay_size": 16,
    "crop_padding": 0,
    "flip": False,
    "memory_per_class": 6,
    "queried_per_class": 14,
    "neighbors": 5,
    "epsilon": 0.05,
    "attack_steps": 2,
}


class Mlp(nn.Module):
    @nn.compact
    def __call__(self, images, mask, train):
        x = nn.Dense(48, kernel_init=layers.kernel_init)(images.reshape(len(images), -1))
        return nn.relu(layers.BatchNorm()(x[None, None], mask, train)[0, 0])


class Transparent(nn.Module):
    def __call__(self, images, mask, train):
        return images.reshape(len(images), -1)


def small(cls, **fields):
    sizes = {"num_classes": 8, "num_tasks": 4, "backbone": Mlp(), "epochs": 2}
    if issubclass(cls, OfflineMethod):
        sizes |= {f.name: OFFLINE[f.name] for f in dataclasses.fields(cls) if f.name in OFFLINE}
    own = {f.name for f in dataclasses.fields(cls)}
    sizes |= {name: value for name, value in ONLINE.items() if name in own}
    return cls(**sizes | fields)


def digit_add_on(name, **fields):
    return AddOn(name=name, flip=False, crop_area=0.7, **fields)


def digits():
    return split_digits()


def validated_digits():
    return split_digits(validation_fraction=0.2)


@functools.cache
def split_digits(**options):
    return by_class(load_dataset("digits"), DataOptions(**options), seed=0)


def quick(config, **fields):
    """A config with the backbone that the fixture `own_code` registers, and some fields changed."""
    config = complete(config) | {"model": {"name": "quick"}}
    for name, value in fields.items():
        group, _, field = name.rpartition("__")
        (config[group] if group else config)[field] = value
    return config


def stages(method):
    offline = isinstance(method, OfflineMethod)
    scenario = validated_digits() if offline else digits()
    return scenarios.stages(scenario, merged=method.merges_tasks, oracle=method.uses_oracle)


@functools.cache
def trial(method):
    return Trial(method, stages(method))


def history(method):
    """The state before and after each task."""
    return trial(method).states


def begun(method, index=-1):
    return trial(method).begun(index)


def first_batches(method, state, data, phase=-1):
    plan = method.phases(state, data)[phase].plan(np.random.default_rng(0))
    return {name: column.images.take(column.indices[0]) for name, column in plan.items()}


def step_once(method, state, data, batches=None):
    """Goes through the loop's program, which `history` has compiled."""
    phase = method.phases(state, data)[-1]
    plan, batches = (
        phase.plan(np.random.default_rng(0)),
        batches or first_batches(method, state, data),
    )
    return loop.take_step(phase.step, state, plan, data.task, batches)


def key(number=0):
    return key_for(number, Purpose.INIT)


@functools.cache
def _initial(method):
    return jax.jit(method.init, static_argnums=1)(key(), (8, 8, 3))


def initial(method):
    return jax.tree.map(jnp.copy, _initial(method))


def batches_of(data):
    def first(images, count):
        return images.take(np.arange(count) * 7)

    return {
        "labeled": first(data.labeled.select(slice(40, None)), 10),
        "unlabeled": first(data.pool, 12),
    }


def accuracies(method, state):
    scenario = digits()
    return [
        evaluate(method, state, images, data.task, scenario.tasks[-1].task).accuracy
        for images, data in zip(scenario.test, scenario.tasks, strict=True)
    ]


def mean_directions(method, state, images):
    """Each class's true mean in the space of the moving means, `[2, d]`, for a first task."""
    points = np.asarray(directions(features_of(method, state, images)))
    return np.stack([points[images.labels == label].mean(0) for label in (0, 1)])


def checkpoints_in(workdir):
    """Oldest first."""
    paths = [path for path in workdir.glob("checkpoints/*") if path.name.isdecimal()]
    paths = [path for path in paths if not path.with_suffix(".unfinished").exists()]
    return sorted(paths, key=lambda path: int(path.name))


def documented_commands(page):
    """The verb and the arguments of each of our commands in a page's shell blocks."""
    script = "".join(re.findall(r"```sh\n(.*?)```", (ROOT / page).read_text(), re.DOTALL))
    script = script.replace("python -m ocl_jax.main", "ocl-jax train").replace("\\\n", " ")
    return [shlex.split(line, comments=True) for line in re.findall(r"ocl-jax ([^&\n]*)", script)]


def same(a, b):
    return jax.tree.all(jax.tree.map(np.array_equal, a, b))


def lowered_for(platform, function, *arguments):
    """The program that this platform would be given, in a form that the CPU can call."""
    anywhere = [jax.export.DisabledSafetyCheck.platform()]
    export = jax.export.export(jax.jit(function), platforms=[platform], disabled_checks=anywhere)
    return export(*arguments)
