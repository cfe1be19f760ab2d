"""A config as nested dictionaries: what users write, and what is stored."""

import copy
import hashlib
import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from ocl_jax import _options
from ocl_jax.configuration import options, registry
from ocl_jax.configuration.options import ModelOptions, RunOptions
from ocl_jax.data.manifest import layout
from ocl_jax.data.scenarios.class_orders import as_text
from ocl_jax.data.scenarios.options import DataOptions
from ocl_jax.errors import UserError
from ocl_jax.evaluation.threat import AttackOptions
from ocl_jax.methods import METHODS, AddOn, Method, MovingMeans, ReplayMethod
from ocl_jax.methods.optimizers import Optimizer
from ocl_jax.models.fast import FastNet
from ocl_jax.models.identity import Identity
from ocl_jax.models.pretrained.adapters import LowRank

Config = dict[str, Any]

# Where the data lies and how often a run is saved have no bearing on its result.
_LOCAL_FIELDS = ("data.path", "data.external_path", "checkpoint_seconds")

# They describe the ResNet, whose place a pretrained backbone takes.
_OF_THE_RESNET = {
    *("model.width", "model.blocks", "model.large_stem", "model.strided_stem"),
    *("model.preactivation", "model.pixel_mean", "model.pixel_std"),
}

READING_FIELDS = tuple(f"data.{name}" for name in layout.OPTIONS)
"""They say how to find the images. Which images a run has, its fingerprint says."""

LIST_FIELDS = ("class_order", "domains", "task_sizes")
"""The fields of `data` that also take a list or an array."""

OUR_PARTS: dict[str, dict[str, type]] = {
    "model": {"fast": FastNet, "identity": Identity},
    "adapter": {"low_rank": LowRank},
    "readout": {MovingMeans.name: MovingMeans},
}
"""The classes of ours that replace a group's usual one, as a registered class does."""
GROUPS = {
    "data": DataOptions,
    "scenario": options.UsualScenario,
    "model": ModelOptions,
    "adapter": options.NoAdapter,
    "optimizer": Optimizer,
    "add_on": AddOn,
    "readout": options.NoReadout,
    "attack": AttackOptions,
}


def complete(config: Mapping[str, Any]) -> Config:
    """Returns a config as plain dictionaries, with every field present and of the right type."""
    config = config.to_dict() if hasattr(config, "to_dict") else config
    for group in (*GROUPS, "method"):
        if not hasattr(config.get(group, {}), "items"):
            raise UserError(f"{group} must be a dictionary of fields, not {config[group]!r}")
    top = {name: config[name] for name in config if name not in (*GROUPS, "method")}
    result = _options.read(RunOptions, "", top)
    method = _method_of(config)
    for group, cls in GROUPS.items():
        fields = dict(config.get(group, {}))
        if group == "optimizer":
            fields = _with_methods_optimizer(fields, method)
        if group == "data":
            fields = _with_plain_lists(fields)
        own = _own_class(group, fields)
        named = {"name": fields.pop("name")} if own else {}
        result[group] = named | _options.read(own or cls, f"{group}.", fields)
    fields = dict(config.get("method", {}))
    name = fields.pop("name", "openacl")
    if issubclass(method, ReplayMethod):
        fields.setdefault("memory_size", 0)  # The paper's budget, which depends on the split.
    fields = _options.read(method, "method.", fields)
    del fields["class_il"]  # `setting` decides it.
    result["method"] = {"name": name, **fields}
    return result


def group_class(config: Mapping[str, Any], group: str) -> type:
    """The class whose fields are a group's options, in a complete config."""
    if group == "method":
        return method_class(config[group]["name"])
    return _own_class(group, config[group]) or GROUPS[group]


def with_parts(config: Mapping[str, Any], fields: Mapping[str, Any]) -> Config:
    """Gives a config the parts that dotted fields name. A replaced part loses its old fields."""
    changed = dict(config)
    for group in registry.PARTS:
        name = fields.get(f"{group}.name")
        if name not in (None, _part_name(config, group)):
            changed[group] = {"name": name}
    return changed


def _part_name(config: Mapping[str, Any], group: str) -> str:
    fields = dict(config.get(group, {}))
    if group == "optimizer":
        fields = _with_methods_optimizer(fields, _method_of(config))
    return fields.get("name", _options.defaults(GROUPS[group])["name"])


def _method_of(config: Mapping[str, Any]) -> type[Method]:
    return method_class(config.get("method", {}).get("name", "openacl"))


def _with_plain_lists(data: dict[str, Any]) -> dict[str, Any]:
    """Returns the `data` group with lists and arrays turned into the forms that flags give."""
    for name in data.keys() & LIST_FIELDS:
        if isinstance(data[name], list | tuple | range | np.ndarray):
            values = [x.item() if isinstance(x, np.generic) else x for x in data[name]]
            data[name] = tuple(values) if name == "task_sizes" else as_text(values)
    return data


def _with_methods_optimizer(fields: dict[str, Any], method: type[Method]) -> dict[str, Any]:
    """Returns the `optimizer` group: the method's own, changed by any fields that name no other.

    A momentum alone chooses SGD.
    """
    own = options.optimizer_group(method)
    chosen = "name" in fields or (fields.get("momentum") and "name" in own)
    return fields if chosen else own | fields


def _own_class(group: str, fields: Mapping[str, Any]) -> type | None:
    named = group in registry.PARTS and "name" in fields
    entry = registry.find(group, fields["name"]) if named else None
    if entry:
        return entry.cls
    return OUR_PARTS.get(group, {}).get(fields["name"]) if named else None


def method_class(name: str) -> type[Method]:
    """Returns the class of the built-in or registered method with this name."""
    entry = registry.find("method", name)
    return entry.cls if entry else METHODS[name]


def flatten(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Returns a nested config's fields under their dotted names."""
    flat = {}
    for name, value in config.items():
        if isinstance(value, Mapping):
            flat.update(flatten(value, f"{prefix}{name}."))
        else:
            flat[prefix + name] = value
    return flat


def in_effect(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a complete config's dotted fields, less those that its backbone would ignore."""
    flat = flatten(config)
    is_pretrained = flat["model.name"] == ModelOptions.name and flat["model.pretrained"]
    return {k: v for k, v in flat.items() if not (is_pretrained and k in _OF_THE_RESNET)}


def portable(config: Config) -> Config:
    """A complete config without the fields that belong to one machine."""
    result = copy.deepcopy(config)
    for field in _LOCAL_FIELDS:
        group, _, name = field.rpartition(".")
        (result[group] if group else result).pop(name, None)
    return result


def digest(config: Config, fingerprints: Mapping[str, str]) -> str:
    """A short hash of what decides the result of a complete config's run.

    Fields at their defaults are left out, so a field that a later release adds changes no hash.
    The optimiser is always compared with plain SGD, whichever is the method's own.
    """
    flat = {k: v for k, v in flatten(portable(config)).items() if k not in READING_FIELDS}
    unset = flatten(
        complete({"method": {"name": flat["method.name"]}, "optimizer": {"name": "sgd"}})
    )
    changed = {name: value for name, value in flat.items() if value != unset.get(name)}
    text = json.dumps([flat["method.name"], changed, fingerprints], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:8]
