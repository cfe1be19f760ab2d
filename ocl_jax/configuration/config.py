"""Completes, builds and hashes whole configs."""

import contextlib
import copy
import hashlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ocl_jax import _options
from ocl_jax.configuration import options, registry
from ocl_jax.configuration.options import ModelOptions, OptimizerOptions, RunOptions
from ocl_jax.data.scenarios.class_orders import as_text
from ocl_jax.data.scenarios.options import DataOptions
from ocl_jax.errors import UserError
from ocl_jax.evaluation.threat import AttackOptions
from ocl_jax.methods import METHODS, AddOn, Method, ReplayMethod
from ocl_jax.models.fast import FastNet
from ocl_jax.models.identity import Identity

Config = dict[str, Any]

# Where the data lies and how often a run is saved have no bearing on its result.
_LOCAL_FIELDS = ("data.path", "data.external_path", "checkpoint_seconds")

LIST_FIELDS = ("class_order", "domains", "task_sizes")
"""The fields of `data` that also take a list or an array."""

BACKBONES = {"fast": FastNet, "identity": Identity}
GROUPS = {
    "data": DataOptions,
    "scenario": options.UsualScenario,
    "model": ModelOptions,
    "optimizer": OptimizerOptions,
    "add_on": AddOn,
    "readout": options.NoReadout,
    "attack": AttackOptions,
}


def complete(config: Mapping[str, Any]) -> Config:
    """A config as plain dictionaries, with every field present and of the right type.

    What takes a config from a user or a file calls this, and all else expects its result.
    """
    config = config.to_dict() if hasattr(config, "to_dict") else config
    for group in (*GROUPS, "method"):
        if not hasattr(config.get(group, {}), "items"):
            raise UserError(f"{group} must be a dictionary of fields, not {config[group]!r}")
    top = {name: config[name] for name in config if name not in (*GROUPS, "method")}
    result = _options.read(RunOptions, "", top)
    method = method_class(config.get("method", {}).get("name", "openacl"))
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


def build_group(config: Mapping[str, Any], group: str) -> Any:
    """Checks a group of a complete config, and makes its options or the user's own object."""
    with naming_group(group):
        if own := _own_class(group, config[group]):
            made = own(**{k: v for k, v in config[group].items() if k != "name"})
            _options.check(made)
            return made
        if group == "optimizer" and config[group]["name"] == "own":
            own_default = options.own_optimizer(method_class(config["method"]["name"]))
            return OptimizerOptions(**config[group], own=own_default)
        return GROUPS[group](**config[group])


def group_class(config: Mapping[str, Any], group: str) -> type:
    """The class whose fields are a group's options, in a complete config."""
    if group == "method":
        return method_class(config[group]["name"])
    return _own_class(group, config[group]) or GROUPS[group]


def with_fields(config: Config, fields: Mapping[str, Any]) -> Config:
    """A copy of a complete config with other values for some fields, such as `model.width`."""
    changed = copy.deepcopy(config)
    for field, value in fields.items():
        group, _, name = field.partition(".")
        changed[group][name] = value
    return changed


def _with_plain_lists(data: dict[str, Any]) -> dict[str, Any]:
    """A list or an array may stand for the fields that are typed with commas."""
    for name in data.keys() & LIST_FIELDS:
        if isinstance(data[name], list | tuple | range | np.ndarray):
            values = [x.item() if isinstance(x, np.generic) else x for x in data[name]]
            data[name] = tuple(values) if name == "task_sizes" else as_text(values)
    return data


def _with_methods_optimizer(fields: dict[str, Any], method: type[Method]) -> dict[str, Any]:
    """Fields that choose no optimiser change the method's own. A momentum chooses SGD."""
    own = options.optimizer_group(method)
    chosen = "name" in fields or (fields.get("momentum") and "name" in own)
    return fields if chosen else own | fields


def _own_class(group: str, fields: Mapping[str, Any]) -> type | None:
    named = group in registry.PARTS and "name" in fields
    entry = registry.find(group, fields["name"]) if named else None
    if entry:
        return entry.cls
    return BACKBONES.get(fields["name"]) if named and group == "model" else None


def local_paths(config: Mapping[str, Any]) -> dict[str, str]:
    """Where a complete config's data lies, as absolute paths under their fields of `data`."""
    given = {name: config["data"][name] for name in ("path", "external_path")}
    return {name: str(Path(path).expanduser().absolute()) for name, path in given.items() if path}


def method_class(name: str) -> type[Method]:
    """The method of this name."""
    entry = registry.find("method", name)
    return entry.cls if entry else METHODS[name]


@contextlib.contextmanager
def naming_group(group: str) -> Iterator[None]:
    """Puts the group's name before the field that a failed check names."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{group}.{error}") from error


def flatten(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """The fields under their dotted names."""
    flat = {}
    for name, value in config.items():
        if isinstance(value, Mapping):
            flat.update(flatten(value, f"{prefix}{name}."))
        else:
            flat[prefix + name] = value
    return flat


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
    flat = flatten(portable(config))
    unset = flatten(
        complete({"method": {"name": flat["method.name"]}, "optimizer": {"name": "sgd"}})
    )
    changed = {name: value for name, value in flat.items() if value != unset.get(name)}
    text = json.dumps([flat["method.name"], changed, fingerprints], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:8]
