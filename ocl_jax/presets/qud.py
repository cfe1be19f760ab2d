"""The words that `configs/cil_qud.py` and `configs/rcil_qud.py` share."""

from collections.abc import Mapping

from ml_collections import ConfigDict

from ocl_jax.configuration.words import Fields, choose
from ocl_jax.presets.offline import ROBUST_WHITENING, offline_config

_VARIANTS: dict[str, Fields] = {
    # Figure 6.
    "largest_logit": {"method.query": "largest_logit"},
    "random_pick": {"method.query": "random"},
    # Section 5.4.
    "entropy": {"method.anchors": "entropy"},
    "svp": {"method.anchors": "svp"},
    # Every run reports these readouts; the word makes one of them the main one.
    "cem": {"method.readout": "cem"},
    "il2m": {"method.readout": "il2m"},
}
_NARROW: Fields = {
    "model.width": 64,
    "method.batch_size": 60,
    "method.stored_batch_size": 17,
    "method.distilled_batch_size": 48,
}
_PLUS: dict[str, Fields] = {
    "": {"model.name": "fast", "model.width": 96},
    "rcil_qud_plus": {
        **_NARROW,
        **ROBUST_WHITENING,
        "method.epochs": 7,
        "attack.attacks": "pgd,apgd_ce,apgd_dlr",
        "attack.images": 1000,
    },
    "cil_qud_plus": {
        "method.distilled_batch_size": 40,
        "method.turned_batch_size": 25,
        # So many features need less shrinkage, and a network that drifts less.
        "method.all_layers": True,
        "method.shrinkage": 0.05,
        "method.drift_ridge": 1e-5,
        "method.feature_weight": 1.0,
    },
    "cifar100": {"method.epochs": 5, "method.drops": ()},
    "cil_qud_plus,fast": {
        **_NARROW,
        "method.epochs": 3,
        "method.distilled_batch_size": 30,
        "method.turned_batch_size": 18,
    },
    "cil_qud_plus,fast,current_images": {"method.epochs": 4},  # In place of the query's time.
    "rcil_qud_plus,fast": {"method.epochs": 2},
    "digits": {
        "model.width": 12,
        "method.epochs": 8,
        "method.batch_size": 8,
        "method.stored_batch_size": 8,
        "method.distilled_batch_size": 16,
        "method.turned_batch_size": 0,  # A turned 6 is a 9.
        "attack.images": 0,
    },
    "no_memory": {"method.memory_per_class": 0},
    # Its ablations.
    "no_turning": {"method.turned_batch_size": 0},
    "last_layer": {
        "method.all_layers": False,
        "method.shrinkage": 0.5,
        "method.drift_ridge": 1e-4,
        "method.feature_weight": 0.25,
    },
    # Its controls. The current task's images are known to be no background, and of no old class.
    "random_pick": {"method.query": "random"},
    "current_images": {
        "method.query": "current",
        "method.background_weight": 0.0,
        "data.unlabeled": "none",
        "data.external_name": "",
    },
    "current_images,cil_qud_plus": {"method.background_weight": 0.5},  # For the turned ones.
    "current_images,digits": {"method.background_weight": 0.0},
    "current_images,no_turning": {"method.background_weight": 0.0},
    "no_background": {"method.background_weight": 0.0},  # An ablation, of the control too.
}


def qud_config(method: str, words: str, variants: Mapping[str, Fields]) -> ConfigDict:
    """`offline_config`, with the words for the query, the anchors and the readout."""
    for pair in (["largest_logit", "random_pick"], ["entropy", "svp"], ["cem", "il2m"]):
        choose(words, pair)
    return offline_config(method, words, {**_VARIANTS, **variants})


def plus_config(method: str, words: str) -> ConfigDict:
    """`offline_config` for CIL-QUD+ or RCIL-QUD+, with the words for their controls."""
    choose(words, ["random_pick", "current_images"])
    choose(words, [method, "resnet32"])
    choose(words, ["cil_qud_plus", "rcil_qud_plus"])
    return offline_config(method, words, _PLUS)
