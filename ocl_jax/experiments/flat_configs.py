"""A config without its seed, as flat fields: what decides which results belong together."""

import contextlib
import copy
from collections.abc import Mapping
from typing import Any

from ocl_jax.configuration import config as configs
from ocl_jax.configuration.spec import paper_memory, split_fields
from ocl_jax.data.catalog import CATALOG
from ocl_jax.data.scenarios.class_splits import task_sizes_for
from ocl_jax.data.scenarios.options import DataOptions
from ocl_jax.errors import UserError

FlatConfig = dict[str, Any]

# What the papers' ablations switch.
VARIANT_FIELDS = tuple(
    f"method.{name}"
    for name in (
        *("allocate", "kmeans", "proxy_growth", "proxy_init", "label_weight"),
        *("regularizer", "query", "anchors", "readout", "averaging", "augmentation"),
    )
)
_BUDGET_FIELDS = tuple(
    f"method.{name}"
    for name in (
        *("epochs", "batch_size", "updates_per_batch", "memory_size", "replay_size"),
        *("num_proxies", "memory_per_class", "queried_per_class", "epsilon"),
        *("fixed_total", "random_features"),
    )
)
# Any weight above 0 is the same method.
_SWITCHES = ("method.regularizer_weight", "method.consistency_weight")
_GROUP_SWITCHES = ("add_on.name", "attack.attacks")
_TUNABLE = ("method.", "optimizer.", "add_on.", "readout.", "confidence_threshold")


def of_result(config: Mapping[str, Any]) -> FlatConfig:
    """The fields of a stored config. Fields that were added since take their defaults."""
    try:
        flat = configs.flatten(configs.portable(configs.complete(config)))
    except UserError:  # The user's own method, or a field of a later release.
        flat = configs.flatten(config)
    # A group that is switched off has no bearing on the result.
    idle = tuple(key.partition(".")[0] + "." for key in _GROUP_SWITCHES if flat.get(key) == "none")
    return {
        key: tuple(value) if isinstance(value, list) else value
        for key, value in flat.items()
        if key != "seed" and (key in _GROUP_SWITCHES or not key.startswith(idle))
    }


def of_plan(config: configs.Config) -> FlatConfig:
    """The fields that a run of this complete config will store, as far as they are known."""
    config = copy.deepcopy(config)
    data = config["data"]
    total = CATALOG[data["name"]].classes if data["name"] in CATALOG else 0
    left_open = ["method.memory_size"]
    if total or data["task_sizes"]:
        with contextlib.suppress(UserError):  # The run reports an impossible split.
            options = DataOptions(**data)
            sizes = task_sizes_for(options, data["name"], total) if total else options.task_sizes
            data |= split_fields(sizes, bool(options.domains))
            if config["scenario"]["name"] == "usual" and config["method"].get("memory_size") == 0:
                size = paper_memory(config["setting"], len(sizes), options.label_fraction)
                config["method"]["memory_size"] = size
    else:
        left_open += ["data.num_tasks", "data.classes_per_task", "data.task_sizes"]
    return {k: v for k, v in of_result(config).items() if v or k not in left_open}


def protocol(fields: FlatConfig) -> frozenset[tuple[str, Any]]:
    """Returns a config's fields, less those that may be tuned within a paper's protocol."""
    fixed = ("method.name", "add_on.name", *VARIANT_FIELDS, *_BUDGET_FIELDS)
    kept = {k: v for k, v in fields.items() if k in fixed or not k.startswith(_TUNABLE)}
    return frozenset((kept | {k: bool(fields.get(k)) for k in _SWITCHES}).items())


def as_typed(fields: FlatConfig) -> FlatConfig:
    """Returns the fields with the memory's size left at 0, if it follows from the protocol."""
    usual = paper_memory(fields["setting"], fields["data.num_tasks"], fields["data.label_fraction"])
    return fields | ({"method.memory_size": 0} if fields.get("method.memory_size") == usual else {})
