"""OpenACL's baselines: `er` (the default), `single` and `joint`.

python -m ocl_jax.main --config=configs/online.py:single       # the digits, offline
python -m ocl_jax.main --config=configs/online.py:er,cifar100  # Table 1
"""

from typing import Any

from ml_collections import ConfigDict

from ocl_jax.presets import choose, online_config

_METHODS: dict[str, dict[str, Any]] = {"er": {}, "single": {}, "joint": {}}


def get_config(words: str = "") -> ConfigDict:
    """The config for these comma-separated words."""
    return online_config(choose(words, list(_METHODS)), words, _METHODS)
