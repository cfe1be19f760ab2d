"""CIL-QUD, its ablations and CIL-QUD+. `docs/configs.md` lists the words and the fields.

python -m ocl_jax.main --config=configs/cil_qud.py                     # the digits, offline
python -m ocl_jax.main --config=configs/cil_qud.py:small               # CIFAR-10, sized for a CPU
python -m ocl_jax.main --config=configs/cil_qud.py:cifar10,imagenet32  # Table 4
python -m ocl_jax.main --config=configs/cil_qud.py:cil_qud_plus,cifar10  # Our own method
"""

from typing import Any

from ml_collections import ConfigDict

from ocl_jax.presets import choose, offline_config
from ocl_jax.presets.qud import qud_config

_VARIANTS: dict[str, dict[str, Any]] = {
    "kd": {},
    "ft": {"method.regularizer": "ft"},
    # The authors' code, where it differs from the text. docs/cil_qud.md lists the differences.
    "authors": {
        "model.preactivation": True,
        "method.regularizer_weight": 1.0,
        "method.primary_weight": 0.5,
        "method.distilled_batch_size": 64,
        "method.first_batch_size": 256,
        "method.separate_passes": True,
        "method.frozen_views": True,
        "method.pick_last_task": False,
    },
    "authors,cifar10": {
        "model.pixel_mean": (0.4914, 0.4822, 0.4465),
        "model.pixel_std": (0.2023, 0.1994, 0.2010),
    },
    "authors,cifar100": {
        "model.pixel_mean": (0.5071, 0.4866, 0.4409),
        "model.pixel_std": (0.2009, 0.1984, 0.2023),
        "method.epochs": 100,
        "method.drops": (0.6, 0.8),
    },
    "authors,digits": {"method.distilled_batch_size": 8, "method.first_batch_size": 16},
}
_PLUS: dict[str, dict[str, Any]] = {
    "cil_qud_plus": {"model.name": "fast"},
    "cifar100": {"method.epochs": 4, "method.drops": ()},
    "digits": {"model.width": 12, "method.stored_batch_size": 8, "method.stored_crop_area": 0.8},
    # Its controls. The current task's images are known to be of no old class.
    "random_pick": {"method.query": "random"},
    "current_images": {
        "method.query": "current",
        "method.label_weight": 0.0,
        "data.unlabeled": "none",
        "data.external_name": "",
    },
}


def get_config(words: str = "") -> ConfigDict:
    """The config for these comma-separated words."""
    if choose(words, ["", "cil_qud_plus"]):
        choose(words, ["random_pick", "current_images"])
        choose(words, ["cil_qud_plus", "small", "resnet32"])
        return offline_config("cil_qud_plus", words, _PLUS)
    choose(words, ["kd", "ft"])
    # An empty entry, so that a misspelling of the word gets its hint.
    return qud_config("cil_qud", words, _VARIANTS | {"cil_qud_plus": {}})
