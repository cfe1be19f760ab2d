"""Closed-form methods on a frozen backbone, with no stored image. The default is `ridge`.

python -m ocl_jax.main --config=configs/frozen.py                          # the digits' pixels
python -m ocl_jax.main --config=configs/frozen.py:ridge,cifar100           # DINOv2-small
python -m ocl_jax.main --config=configs/frozen.py:ranpac,cifar100,vit_b16  # RanPAC's protocol
python -m ocl_jax.main --config=configs/frozen.py:ranpac,adapted,cifar100

The word `adapted` first trains low-rank adapters on the first task, and then freezes them.
The word `frozen` gives the same protocol to the methods of `online.py` and `openacl.py`.
"""

from typing import Any

from ml_collections import ConfigDict

from ocl_jax.methods.frozen.base import FIRST_SESSION
from ocl_jax.presets import choose, online_config

_METHODS: dict[str, dict[str, Any]] = {"ridge": {}, "simplecil": {}, "ranpac": {}}
_DIGITS = {"ranpac,digits": {"method.random_features": 500}}
_ADAPTED = {"adapter.name": "low_rank", "optimizer.name": "adam"}
_ADAPTED |= {f"method.{name}": value for name, value in FIRST_SESSION.items()}


def get_config(words: str = "") -> ConfigDict:
    """The config for these comma-separated words."""
    method = choose(words, list(_METHODS))
    return online_config(
        method, f"{words},{method},frozen", _METHODS | _DIGITS | {"adapted": _ADAPTED}
    )
