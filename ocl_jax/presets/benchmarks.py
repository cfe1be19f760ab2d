"""The words for the field's own protocols, and for pretrained backbones."""

from ocl_jax.configuration.words import Fields, split
from ocl_jax.errors import UserError

_ALL_LABELED: Fields = {"data.label_fraction": 1.0, "data.unlabeled": "none"}
ONLINE: dict[str, Fields] = {
    # Mai et al. (2021).
    "split_cifar100": {
        **_ALL_LABELED,
        "data.num_tasks": 10,
        "data.class_order": "random",
        "method.memory_size": 5000,
    },
    # The split of Kang et al. (2023), in one pass. A batch has 40 images, labeled or not.
    "semi_cifar100": {
        "data.label_fraction": 0.05,
        "data.unlabeled": "current",
        "data.num_tasks": 10,
        "method.batch_size": 2,
        "method.memory_size": 500,
    },
    # McDonnell et al. (2023).
    "frozen": {**_ALL_LABELED, "data.num_tasks": 10, "data.class_order": "icarl"},
}
# Zhou et al. (2024), after Rebuffi et al. (2017).
_FIXED_TOTAL: Fields = {
    "data.class_order": "icarl",
    "data.validation_fraction": 0.0,
    "model.width": 16,
    "model.blocks": (5, 5, 5),
    "method.memory_per_class": 20,
    "method.fixed_total": True,
    "method.memory_size": 2000,
}
OFFLINE: dict[str, Fields] = {
    "b0_inc10": {**_FIXED_TOTAL, "data.num_tasks": 10},
    "b50_inc10": {**_FIXED_TOTAL, "data.task_sizes": (50, 10, 10, 10, 10, 10)},
}
OFFLINE_SCHEDULE: Fields = {
    "method.epochs": 170,
    "method.learning_rate": 0.1,
    "method.drops": (80 / 170, 120 / 170),
}
BACKBONES: dict[str, Fields] = {
    word: {"model.pretrained": name, "model.frozen": True}
    for word, name in {
        "dinov2_small": "facebook/dinov2-small",
        "dinov2_base": "facebook/dinov2-base",
        "vit_b16": "timm/vit_base_patch16_224.augreg_in21k",
        "resnet18": "timm/resnet18.a1_in1k",
        "resnet50": "timm/resnet50.a1_in1k",
    }.items()
}

# What other data keep of a protocol, since its counts are CIFAR-100's.
_FOR_ANY_DATA = ("data.label_fraction", "data.unlabeled", "data.class_order", "method.fixed_total")
_FOR_DIGITS: dict[str, Fields] = {
    "semi_cifar100": {"data.label_fraction": 0.1, "method.batch_size": 2},
    "b50_inc10": {"data.task_sizes": (4, 2, 2, 2)},
}


def data_for(protocol: str, data: str, words: str) -> str:
    """CIFAR-100 for its own protocols, unless the digits are asked for in its place."""
    if protocol in ("", "frozen"):
        return data
    if data not in ("cifar100", "digits"):
        raise UserError(f"{protocol} is a protocol for cifar100, not for {data}")
    return data if data in split(words) else "cifar100"


def fields(protocol: str, data: str) -> Fields:
    """What a protocol's word sets on this data."""
    own = {**(ONLINE | OFFLINE)[protocol]}
    if data != "cifar100":
        own = {name: value for name, value in own.items() if name in _FOR_ANY_DATA}
    if data == "digits":
        own |= _FOR_DIGITS.get(protocol, {})
    return {"data.all_classes": True, **own}
