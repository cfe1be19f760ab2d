"""CIL-QUD, its ablations and CIL-QUD+. `docs/configs.md` lists the words.

python -m ocl_jax.main --config=configs/cil_qud.py                     # the digits, offline
python -m ocl_jax.main --config=configs/cil_qud.py:fast                # CIFAR-10, sized for a CPU
python -m ocl_jax.main --config=configs/cil_qud.py:cifar10,imagenet32  # Table 4
python -m ocl_jax.main --config=configs/cil_qud.py:cil_qud_plus,cifar10  # Our own method
"""

from typing import Any

from ml_collections import ConfigDict

from ocl_jax.presets import choose
from ocl_jax.presets.qud import plus_config, qud_config

_VARIANTS: dict[str, dict[str, Any]] = {
    "kd": {},
    "ft": {"method.regularizer": "ft"},
    # Chosen on validation images, for KD and for FT, as docs/results_cil_qud.md shows.
    "class_il,fast": {"method.regularizer_weight": 8.0},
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


def get_config(words: str = "") -> ConfigDict:
    """The config for these comma-separated words."""
    if choose(words, ["", "cil_qud_plus"]):
        return plus_config("cil_qud_plus", words)
    choose(words, ["kd", "ft"])
    choose(words, ["authors", "fast"])
    # An empty entry, so that a misspelling of the word gets its hint.
    return qud_config("cil_qud", words, _VARIANTS | {"cil_qud_plus": {}})
