"""Configs for the offline protocol of CIL-QUD."""

from collections.abc import Mapping

from ml_collections import ConfigDict

from ocl_jax.configuration.config import method_class
from ocl_jax.configuration.options import optimizer_group
from ocl_jax.configuration.words import Fields, assemble, choose, choose_data, split
from ocl_jax.errors import UserError
from ocl_jax.methods.offline.adversarial import AdversarialMethod
from ocl_jax.methods.offline.base import OfflineMethod
from ocl_jax.methods.offline.lwf_mc import LwFMC
from ocl_jax.methods.qud.heads import TwoHeads
from ocl_jax.methods.qud.plus import CILQUDPlus
from ocl_jax.presets import benchmarks

# The paper's 5.1 and S2. A method takes the fields that it has.
_PROTOCOL: Fields = {
    "data.all_classes": True,
    "data.label_fraction": 1.0,
    "data.validation_fraction": 0.1,
    "data.unlabeled": "whole_external",
    "model.width": 64,
}
_OWN_IMAGES: Fields = {
    "data.external_name": "custom",
    "method.memory_per_class": 10,
    "method.queried_per_class": 50,
}
# With the other CIFAR as the pool, the last query takes a tenth of it.
_DATA: dict[str, Fields] = {
    "digits": {
        "preset": "digits",
        "data.label_fraction": 0.35,
        "data.unlabeled": "all",
        "model.width": 12,
        "model.blocks": (1, 1),
        "method.epochs": 8,
        "method.consolidation_epochs": 20,
        "method.learning_rate": 0.02,
        "method.batch_size": 8,
        "method.distilled_batch_size": 16,
        "method.regularizer_weight": 0.5,
        "method.crop_padding": 0,
        "method.flip": False,
        "method.pick_model": False,
        "method.memory_per_class": 3,
        "method.memory_size": 30,
        "method.replay_size": 8,
        "method.queried_per_class": 9,
        "method.neighbors": 5,
        "method.svp_width": 8,
        "method.svp_blocks": 1,
        "method.svp_epochs": 10,
        "method.epsilon": 0.1,
        "method.attack_steps": 3,
        "attack.epsilon": 0.1,
        "attack.apgd_steps": 20,
    },
    "cifar10": {
        "data.class_order": "9,8,7,1,5,0,3,4,6,2",  # That of the authors' code.
        "data.external_name": "cifar100",
        "method.memory_size": 1000,
        "method.queried_per_class": 500,
    },
    "cifar100": {
        "data.class_order": "random",
        "data.external_name": "cifar10",
        "method.memory_per_class": 10,
        "method.memory_size": 1000,
        "method.queried_per_class": 50,
    },
    "custom": _OWN_IMAGES,
}
_CIFAR100_SCHEDULE: Fields = {"method.epochs": 40, "method.drops": (0.5, 0.75)}
_WORDS: dict[str, Fields] = {
    "class_il": {},
    "tasks5": {"data.num_tasks": 5},
    "tasks10": {"data.num_tasks": 10},
    "tasks20": {"data.num_tasks": 20},
    "resnet32": {"model.width": 16, "model.blocks": (5, 5, 5)},
    "imagenet32": {"data.external_name": "imagenet32"},
    # The batches are not of 64, since a CPU took a fifth longer for each of 128 images than of 125.
    "fast": {
        "preset": "fast",
        "model.name": "fast",
        "optimizer.name": "muon",
        "optimizer.momentum": 0.0,
        "optimizer.weight_decay": 0.0,
        "method.epochs": 3,
        "method.consolidation_epochs": 10,
        "method.learning_rate": 0.04,
        "method.consolidation_rate": 0.04,
        "method.drops": (),
        "method.annealing": 1.0,
        "method.batch_size": 60,
        "method.distilled_batch_size": 65,
        "method.replay_size": 65,
        "method.crop_padding": 2,
        "method.future_outputs": False,
        "method.pick_model": False,
        "method.svp_width": 8,
        "method.svp_blocks": 1,
        "method.svp_epochs": 3,
        "attack.images": 1000,
    },
}
_ROBUST: Fields = {"attack.attacks": "pgd"}
_FAST_ROBUST: Fields = {
    "method.epochs": 1,
    "method.batch_size": 30,
    "method.distilled_batch_size": 30,
    "method.attack_steps": 2,
    "attack.images": 500,
    "attack.apgd_steps": 20,
}
ROBUST_WHITENING: Fields = {"model.noise": 0.01}
"""The fast backbone would otherwise magnify the fine detail in which an attack lies."""


def offline_config(
    method: str, words: str, variants: Mapping[str, Fields] | None = None
) -> ConfigDict:
    """Makes a Class-IL config with many epochs a task, from a method's name and config words.

    `words` are joined by commas. `variants` has the dotted fields that each further word sets.

    The word `fast` is on CIFAR-10 unless the words name other data.
    """
    variants = variants or {}
    is_fast = choose(words, ["", "fast", "resnet32"]) == "fast"
    data = choose_data(words, _DATA, [*_WORDS, *benchmarks.OFFLINE, *variants])
    benchmark = choose(words, ["", *benchmarks.OFFLINE])
    is_named, data = data in split(words) or benchmark, benchmarks.data_for(benchmark, data, words)
    data = "cifar10" if is_fast and not is_named else data
    choose(words, ["tasks5", "tasks10", "tasks20", benchmark])
    cls = method_class(method)
    protocol = {**_PROTOCOL, **_DATA.get(data, _OWN_IMAGES)}
    if not optimizer_group(cls):  # A method that brings no optimiser takes the protocol's.
        protocol |= {f"optimizer.{k}": v for k, v in optimizer_group(OfflineMethod).items()}
    if data == "cifar100" and not issubclass(cls, LwFMC):  # It keeps iCaRL's longer schedule.
        protocol |= _CIFAR100_SCHEDULE
    if benchmark:
        protocol |= benchmarks.fields(benchmark, data)
    if benchmark and data == "cifar100" and not issubclass(cls, LwFMC | CILQUDPlus):
        protocol |= benchmarks.OFFLINE_SCHEDULE
    for word in split(words):
        protocol |= _WORDS.get(word, {})
    if is_fast and issubclass(cls, TwoHeads):
        protocol["method.epochs"] = 2  # Their steps have a second batch of labeled images.
    if issubclass(cls, AdversarialMethod):
        protocol |= {**_ROBUST, **(_FAST_ROBUST if is_fast else {})}
        if is_fast:  # As a variant, since a protocol's `model` fields are the ResNet's.
            variants = {"fast": ROBUST_WHITENING, **variants}
    if is_fast and data == "digits":  # A schedule for 9,000 images would give them four steps.
        protocol |= {k: v for k, v in _DATA["digits"].items() if k in _WORDS["fast"]}
    if "imagenet32" in split(words):
        if data == "digits":
            raise UserError("the word imagenet32 names the pool; add a data set, such as cifar10")
        protocol["method.queried_per_class"] *= 10  # The paper's numbers.
    protocol["method.unlabeled_per_class"] = protocol["method.queried_per_class"]  # DMC's.
    if not cls.uses_unlabeled:
        protocol |= {"data.unlabeled": "none", "data.external_name": ""}
    return assemble(method, data, "class_il", protocol, words, variants)
