"""RCIL-QUD: the rows of Table 2. With no regulariser named it is RKD + RTC.

python -m ocl_jax.main --config=configs/rcil_qud.py                  # the digits, offline
python -m ocl_jax.main --config=configs/rcil_qud.py:fast,kd          # CIFAR-10, sized for a CPU
python -m ocl_jax.main --config=configs/rcil_qud.py:cifar10,rft,rtc  # Table 2
python -m ocl_jax.main --config=configs/rcil_qud.py:rcil_qud_plus,cifar10  # Our own method
"""

from typing import Any

from ml_collections import ConfigDict

from ocl_jax.presets import choose
from ocl_jax.presets.qud import plus_config, qud_config

_REGULARIZERS = ["rkd", "rft", "kd", "ft"]
_VARIANTS: dict[str, dict[str, Any]] = {
    name: {"method.regularizer": name} for name in _REGULARIZERS
}
_VARIANTS |= {"rtc": {}, "rcil_qud_plus": {}}
_VARIANTS["class_il,fast"] = {"method.regularizer_weight": 0.8}  # A tenth of CIL-QUD's, as usual.


def get_config(words: str = "") -> ConfigDict:
    """The config for these comma-separated words."""
    if choose(words, ["", "rcil_qud_plus"]):
        return plus_config("rcil_qud_plus", words)
    config = qud_config("rcil_qud", words, _VARIANTS)
    if choose(words, ["", *_REGULARIZERS]) and not choose(words, ["", "rtc"]):
        config.method.consistency_weight = 0.0
    return config
