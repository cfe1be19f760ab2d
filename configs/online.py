"""OpenACL's sixteen baselines with their add-ons, and SCR. The default is `er`.

python -m ocl_jax.main --config=configs/online.py:gem                   # the digits, offline
python -m ocl_jax.main --config=configs/online.py:er,fixmatch,cifar100  # Table 1
python -m ocl_jax.main --config=configs/online.py:gss,cifar100,class_il # Table 2
python -m ocl_jax.main --config=configs/online.py:scr,split_cifar100    # all labels, 10 tasks

`ocl_jax/presets/baselines.py` has the settings that each word stands for.
"""

from ml_collections import ConfigDict

from ocl_jax.presets import choose, online_config
from ocl_jax.presets.baselines import BASELINES

_OTHER_NAMES = {"icarl": "online_icarl", "der++": "der"}


def get_config(words: str = "") -> ConfigDict:
    """The config for these comma-separated words."""
    word = choose(words, list(BASELINES))
    known: dict[str, dict] = {name: {} for name in BASELINES}
    return online_config(_OTHER_NAMES.get(word, word), words, known, tuned_as=word)
