"""Every method at its paper's size, on images of noise, so that no data set is needed."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ocl_jax.configuration import flags
from ocl_jax.configuration.blueprint import Blueprint, build_blueprint
from ocl_jax.data import catalog, load_dataset
from ocl_jax.data.dataset import Dataset, Split
from ocl_jax.methods import METHODS
from ocl_jax.methods.frozen.base import ClosedFormMethod
from ocl_jax.methods.offline.base import OfflineMethod
from ocl_jax.presets import benchmarks

HEADLINE = ("openacl", "openacl_plus", "cil_qud", "rcil_qud")
BACKBONES = {word: fields["model.pretrained"] for word, fields in benchmarks.BACKBONES.items()}
"""Their cases download these from Hugging Face."""

_IMAGES = {"tiny_imagenet": 100_000, "stanford_cars": 8_144, "imagenet32": 1_281_167}


def _spec(name: str) -> str:
    """The config of a method in its paper's main table."""
    if name.startswith("openacl"):
        return "configs/openacl.py:cifar100" + f",{name}" * (name != "openacl")
    if name.endswith("cil_qud_plus"):
        return f"configs/{name.removesuffix('_plus')}.py:{name},cifar10"
    if name.endswith("cil_qud"):
        return f"configs/{name}.py:cifar10,imagenet32"
    if issubclass(METHODS[name], OfflineMethod):
        word = {"offline_er": "er", "offline_der": "der++"}.get(name, name)
        return f"configs/offline.py:{word},cifar10,imagenet32"
    setting = METHODS[name].settings[0]
    return f"configs/online.py:{name.removeprefix('online_')},cifar100,{setting}"


# A method in closed form takes no step, and solves on the host.
METHOD_CASES = {
    name: _spec(name)
    for name in (*HEADLINE, *METHODS)
    if not issubclass(METHODS[name], ClosedFormMethod)
}
CLOSED_FORM_CASES = {
    name: f"configs/frozen.py:{name},cifar100,resnet18"
    for name in METHODS
    if name not in METHOD_CASES
}
# Options that make another program, and the papers' other sizes.
VARIANT_CASES = {
    "openacl-digits": "configs/openacl.py",
    "openacl-literal": "configs/openacl.py:cifar100,literal",
    "openacl_free-once": "configs/openacl.py:cifar100,openacl_free,once",
    "openacl-class_il": "configs/openacl.py:cifar100,class_il",
    "openacl-stanford_cars": "configs/openacl.py:stanford_cars",
    "gem-tiny_imagenet": "configs/online.py:gem,tiny_imagenet",
    "er-fixmatch": "configs/online.py:er,fixmatch,cifar100",
    "er-simclr": "configs/online.py:er,simclr,cifar100",
    "ranpac-adapted": "configs/frozen.py:ranpac,adapted,cifar100,vit_b16",
    "cil_qud-authors": "configs/cil_qud.py:cifar100,imagenet32,authors",
    "rcil_qud-rft": "configs/rcil_qud.py:cifar100,imagenet32,rft,rtc",
}


def experiment(spec: str, fields: Mapping[str, Any] | None = None) -> Blueprint:
    """A config's method and tasks, with some fields changed."""
    config = flags.load(spec)
    config.update_from_flattened_dict(fields or {})
    return build_blueprint(config, load=_noise)


def _noise(name: str, path: str, *, image_size: int = 0, need_labels: bool = True) -> Dataset:
    """As many images as the data set has. They overlap in memory, and take next to none."""
    if name == "digits":
        return load_dataset(name)
    entry = catalog.look_up(name)
    side = image_size or entry.default_size or entry.native_size

    def split(count: int) -> Split:
        pixels = np.random.default_rng(count).integers(256, size=(count + side**2, 3), dtype="u1")
        shape, strides = (count, side, side, 3), (3, 3 * side, 3, 1)
        images = np.lib.stride_tricks.as_strided(pixels, shape, strides, writeable=False)
        return Split(images, np.arange(count, dtype=np.int32) % entry.classes)

    names = tuple(map(str, range(entry.classes)))
    return Dataset(name, names, split(_IMAGES.get(name, 50_000)), split(10_000), "noise")
