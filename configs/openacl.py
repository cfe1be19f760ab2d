"""OpenACL, its ablations and our successors. `docs/configs.md` lists the words.

python -m ocl_jax.main --config=configs/openacl.py                    # the digits, offline
python -m ocl_jax.main --config=configs/openacl.py:cifar100           # Table 1
python -m ocl_jax.main --config=configs/openacl.py:cifar100,class_il  # Table 2
python -m ocl_jax.main --config=configs/openacl.py:cifar100,openacl_plus  # Our own method
python -m ocl_jax.main --config=configs/openacl.py:cifar100,class_il,openacl_free  # No memory
"""

from typing import Any

from ml_collections import ConfigDict

from ocl_jax.presets import choose, online_config

_VARIANTS: dict[str, dict[str, Any]] = {
    # The text's own settings, in place of the departures that docs/openacl.md lists.
    "literal": {
        "method.learning_rate": 0.01,
        "method.annealing": 0.0,
        "method.proxy_length": 1.0,
        "method.contrast_weight": 1.0,
        "method.sum_labeled_contrast": True,
        "method.clean_labeled_view": False,
        "method.separate_replay": True,
        "method.replay_current_task": False,
        "method.random_collisions": True,
    },
    # Table 4.
    "supervised": {"data.unlabeled": "none"},
    "unknown_only": {"data.unlabeled": "unknown"},
    # Table 5.
    "no_adaptation": {"method.allocate": False, "method.kmeans": False},
    "no_kmeans": {"method.kmeans": False},
    "no_allocation": {"method.allocate": False},
    # Table 6. Its size depends on the data set, so `get_config` sets it.
    "growing": {},
}
_TABLE_4 = ("supervised", "unknown_only")
_PLUS: dict[str, dict[str, Any]] = {
    "openacl_plus": {},
    # For 5% labels or so. The shallow backbone leaves time for twice the views.
    "few_labels": {
        "model.name": "fast",
        "method.batch_size": 2,
        "method.learning_rate": 0.02,
        "method.view_crop_area": 0.1,
        "method.unlabeled_views": 16,
        "method.contrast_weight": 4.0,
        "method.all_layers": True,
    },
    # More replay only memorises the few labeled images.
    "few_labels,class_il": {"method.updates_per_batch": 1, "method.replay_size": 10},
    # There the memory holds a fifth of the labels, and a task's stream shows its own classes.
    "few_labels,semi_cifar100": {"method.moving_means": True, "method.soft_label_weight": 0.15},
    "few_labels,digits": {"model.width": 16, "method.unlabeled_views": 4},
    # Half of a digit's 8 pixels would leave too little.
    "digits": {"method.view_shrink": 1, "method.view_crop_area": 0.7},
    # As in OpenACL's own Class-IL. SCR replays 100.
    "openacl_plus,split_cifar100": {"method.replay_size": 30},
    **{word: _VARIANTS[word] for word in _TABLE_4},
    # Its ablations.
    "labeled_contrast": {"method.labeled_contrast_weight": 1.0},
    "labeled_contrast,few_labels": {
        "method.labeled_views": 16,
        "method.labeled_contrast_weight": 4.0,
    },
    "no_view_labels": {"method.view_label_weight": 0.0},
    "no_seen_classes": {"method.seen_weight": 0.0},
    "no_averaging": {"method.averaging": 0.0},
    "sgd": {"optimizer.name": "sgd", "method.learning_rate": 0.05},
}
# The labeled images alone show less of the drift.
_NO_STREAM = {"data.unlabeled": "none", "method.background_weight": 0.0, "method.drift_ridge": 2e-4}
_NO_VIEWS = {"method.view_label_weight": 0.0, "method.contrast_weight": 0.0}
_FREE: dict[str, dict[str, Any]] = {
    "openacl_free": {"model.name": "fast"},
    "class_il": {"method.updates_per_batch": 2},
    "tiny_imagenet": {"data.image_size": 32},  # The fast backbone's side.
    "digits": {
        **_PLUS["digits"],
        "model.width": 12,
        "method.batch_size": 10,
        "method.crop_area": 0.8,
    },
    "once": {"method.second_look": False},
    # Its control, and two baselines.
    "supervised": {
        **_NO_STREAM,
        "method.updates_per_batch": 4,
        "method.learning_rate": 0.02,
        "method.settling": 2.0,
        "method.feature_weight": 8.0,
        "method.view_label_weight": 0.5,
    },
    "lwf": {**_NO_STREAM, **_NO_VIEWS, "method.feature_weight": 0.0},
    "untrained": {
        **_NO_STREAM,
        **_NO_VIEWS,
        "method.learning_rate": 0.0,
        "method.updates_per_batch": 1,
        "method.averaging": 1e-5,
    },
    # Its ablations.
    "no_views": _NO_VIEWS,
    "no_teacher": {
        f"method.{term}_weight": 0.0 for term in ("background", "regularizer", "feature")
    },
    "no_settling": {"method.settling": 0.0},
    "last_layer": {"method.all_layers": False},
}


def get_config(words: str = "") -> ConfigDict:
    """The config for these comma-separated words."""
    choose(words, _TABLE_4)
    own = {"openacl_plus": _PLUS, "openacl_free": _FREE}
    choose(words, ["supervised", "lwf", "untrained"])
    if name := choose(words, ["", *own]):
        return online_config(name, words, own[name])
    # Empty entries, so that a misspelling of these words gets its hint.
    config = online_config("openacl", words, _VARIANTS | {name: {} for name in own})
    if choose(words, ["", "growing"]):
        config.method.num_proxies = config.method.proxy_growth = config.method.num_proxies // 2
    return config
