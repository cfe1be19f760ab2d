"""A config without its seed, as flat fields: what decides which results belong together."""

import contextlib
import copy
import re
from collections.abc import Mapping
from typing import Any

from ocl_jax._text import counted
from ocl_jax.configuration import config as configs
from ocl_jax.configuration import counts
from ocl_jax.data.catalog import CATALOG
from ocl_jax.data.scenarios.class_splits import split_in_words, task_sizes_for
from ocl_jax.errors import UserError
from ocl_jax.reporting.summary import scenario_in_words

FlatConfig = dict[str, Any]

DATA_TITLES = {
    "digits": "The digits",
    "cifar10": "CIFAR-10",
    "cifar100": "CIFAR-100",
    "tiny_imagenet": "Tiny-ImageNet",
    "stanford_cars": "Stanford Cars",
}
SECTION_FIELDS = (
    *("data.name", "setting", "preset"),
    *("data.label_fraction", "data.first_tasks", "data.evaluate_on", "data.test_fraction"),
    *("scenario.name", "data.blur"),
)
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
            options = configs.build_group(config, "data")
            sizes = task_sizes_for(options, data["name"], total) if total else options.task_sizes
            counts.fill_split(config, sizes)
            if config["scenario"]["name"] == "usual":
                counts.fill_memory(config, len(sizes))
    else:
        left_open += ["data.num_tasks", "data.classes_per_task", "data.task_sizes"]
    return {k: v for k, v in of_result(config).items() if v or k not in left_open}


def protocol(fields: FlatConfig) -> frozenset[tuple[str, Any]]:
    """The fields less those that may be tuned without leaving a paper's protocol."""
    fixed = ("method.name", "add_on.name", *VARIANT_FIELDS, *_BUDGET_FIELDS)
    kept = {k: v for k, v in fields.items() if k in fixed or not k.startswith(_TUNABLE)}
    return frozenset((kept | {k: bool(fields.get(k)) for k in _SWITCHES}).items())


def section_title(fields: FlatConfig) -> str:
    """The data and the setting, in words."""
    name, first = fields["data.name"], fields.get("data.first_tasks")
    share = fields.get("data.test_fraction", 1)
    parts = [
        DATA_TITLES.get(name, name),
        *scenario_in_words(fields),
        f"{100 * fields['data.label_fraction']:g}% labels",
        "" if fields["preset"] in ("paper", name) else f"the preset {fields['preset']}",
        f"{100 * share:g}% of the test images" if share < 1 else "",
        f"the first {counted(first, 'task')}" if first else "",
        "validation images" if fields["data.evaluate_on"] == "validation" else "",
    ]
    return ", ".join(filter(None, parts))


def with_split(title: str, fields: Mapping[str, Any]) -> str:
    """A section's title, ending in its tasks and their classes if those are known."""
    data = {key.removeprefix("data."): value for key, value in fields.items()}
    if fields.get("scenario.name", "usual") != "usual" or not (split := split_in_words(data)):
        return title
    rest = without_split(title).removesuffix(f", {data.get('num_tasks')} tasks")
    return f"{rest}, {split}"


def without_split(title: str) -> str:
    """A section's title less what `with_split` adds."""
    return re.sub(
        r", \d+ (domains?|tasks?( of)? [\d +\N{MULTIPLICATION SIGN}]+ class(es)?)", "", title
    )


def label(name: str, fields: Mapping[str, Any]) -> str:
    """A row's name, followed by the fields that set it apart.

    >>> label("er", {"method.epochs": 2, "model.blocks": (1, 1)})
    'er (epochs=2, model.blocks=(1, 1))'
    """
    listed = ", ".join(f"{key.removeprefix('method.')}={value}" for key, value in fields.items())
    return f"{name} ({listed})" if listed else name


def label_parts(text: str) -> tuple[str, list[str]]:
    """The name in a `label`, and its fields.

    >>> label_parts("er (epochs=2, model.blocks=(1, 1))"), label_parts("ER (ours)")
    (('er', ['epochs=2', 'model.blocks=(1, 1)']), ('ER (ours)', []))
    """
    found = re.fullmatch(r"(.*?) \(([\w.]+=.*)\)", text)
    return (found[1], re.split(r", (?=[\w.]+=)", found[2])) if found else (text, [])
