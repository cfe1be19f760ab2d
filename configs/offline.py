"""CIL-QUD's baselines and bounds, and ER and DER++ with many epochs. The default is `vanilla`.

python -m ocl_jax.main --config=configs/offline.py:icarl         # the digits, offline
python -m ocl_jax.main --config=configs/offline.py:dmc,fast      # CIFAR-10, sized for a CPU
python -m ocl_jax.main --config=configs/offline.py:il2m,cifar10  # Table 1
python -m ocl_jax.main --config=configs/offline.py:icarl,b0_inc10  # CIFAR-100, 2,000 stored
"""

from typing import Any

from ml_collections import ConfigDict

from ocl_jax.presets import choose, offline_config

_METHODS: dict[str, dict[str, Any]] = {
    "vanilla": {},
    "vanilla_auxiliary": {},
    "robust_vanilla": {},
    "lwf_mc": {},
    "lwf_mcmb": {},
    "icarl": {},
    "il2m": {},
    "dmc": {},
    "mt_lower": {},
    "mt_upper": {},
    "mtat_lower": {},
    "mtat_upper": {},
    "er": {},
    "der++": {},
}
_OTHER_NAMES = {"er": "offline_er", "der++": "offline_der"}
_REDUCED: dict[str, dict[str, Any]] = {
    # Chosen on validation images, as docs/results_cil_qud.md shows.
    "vanilla,fast": {"method.regularizer_weight": 8.0, "method.stored_ratio": 0.5},
    "il2m,fast": {"method.stored_ratio": 0.5},
    "lwf_mcmb,fast": {"method.stored_ratio": 1.5},
    "dmc,fast,cifar10": {"method.unlabeled_per_class": 5000, "method.consolidation_epochs": 2},
    "vanilla_auxiliary,fast": {"method.regularizer_weight": 8.0},
    "robust_vanilla,fast": {"method.regularizer_weight": 0.8},
    # IL2M divides its rate by the task's number.
    "il2m,digits": {"method.learning_rate": 0.1},
    # The lower bounds see few images, and would get too few steps.
    "mt_lower,digits": {"method.epochs": 50},
    "mtat_lower,digits": {"method.epochs": 50},
    "mt_lower,fast": {"method.epochs": 100, "method.learning_rate": 0.12},
    "mtat_lower,fast": {"method.epochs": 30},
    # It needs an epoch before its query, and one after.
    "mtat_upper,fast": {"method.epochs": 2, "method.distilled_batch_size": 10},
}


def get_config(words: str = "") -> ConfigDict:
    """The config for these comma-separated words."""
    word = choose(words, list(_METHODS))
    return offline_config(_OTHER_NAMES.get(word, word), f"{words},{word}", _METHODS | _REDUCED)
