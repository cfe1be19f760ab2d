"""Turns the words after a config file's colon into a config for the online protocol."""

from collections.abc import Mapping, Sequence
from typing import Any

from ml_collections import ConfigDict

from ocl_jax._options import suggestion
from ocl_jax.errors import UserError
from ocl_jax.methods import METHODS
from ocl_jax.training.config import complete, flatten

__all__ = ["choose", "online_config"]

Fields = Mapping[str, Any]

# The protocol of OpenACL's B.1 and C.3. A method takes the fields that it has.
_DATA: dict[str, Fields] = {
    "digits": {
        "preset": "digits",
        "model.width": 12,
        "model.blocks": (1, 1),
        "method.epochs": 5,
        "method.memory_size": 80,
        "method.num_proxies": 10,
        "method.flip": False,
    },
    "cifar10": {"method.num_proxies": 10},
    "cifar100": {},
    "tiny_imagenet": {"method.num_proxies": 200},
    "stanford_cars": {
        "model.width": 64,
        "model.large_stem": True,
        "method.epochs": 10,
        "method.num_proxies": 196,
    },
    "custom": {},
}
_SETTINGS: dict[str, Fields] = {
    "task_il": {},
    "class_il": {"method.updates_per_batch": 3, "method.replay_size": 30},
}


def choose(words: str, options: Sequence[str]) -> str:
    """The one of `options` that is among the comma-separated `words`, or else the first."""
    found = [option for option in options if option in _split(words)]
    if len(found) > 1:
        raise UserError(f"the config words {' and '.join(found)} exclude each other")
    return found[0] if found else options[0]


def online_config(method: str, words: str, variants: Mapping[str, Fields]) -> ConfigDict:
    """Makes a config: the method's defaults, then the data set's, the setting's and the variants'.

    Args:
        method: The method's name.
        words: Comma-separated, in any order: a data set, a setting and keys of `variants`.
        variants: For each word, the fields that it sets, under their dotted names. They apply in
            this mapping's order. A data set or a setting may have an entry too.
    """
    tfds = [word for word in _split(words) if word.startswith("tfds:")]
    known = list(dict.fromkeys([*_DATA, *_SETTINGS, *variants, *tfds]))
    for word in _split(words):
        if word not in known:
            hint = suggestion(word, known) or f"; it knows {', '.join(known)}"
            if word in METHODS:
                hint = "; OpenACL is in configs/openacl.py, and the baselines in configs/online.py"
            raise UserError(f"this config has no word {word!r}{hint}")
    data, setting = choose(words, [*_DATA, *tfds]), choose(words, list(_SETTINGS))

    defaults = complete({"setting": setting, "data": {"name": data}, "method": {"name": method}})
    fields = {**_DATA.get(data, {}), **_SETTINGS[setting]}
    fields = {name: value for name, value in fields.items() if name in flatten(defaults)}
    for word, variant in variants.items():
        if word in (data, setting, *_split(words)):
            fields.update(variant)
    config = ConfigDict(defaults).lock()
    config.update_from_flattened_dict(fields)
    return config


def _split(words: str) -> list[str]:
    return list(dict.fromkeys(word.strip() for word in words.split(",") if word.strip()))
