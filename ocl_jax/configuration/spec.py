"""`RunSpec`: a config as one checked, frozen value. All that runs a config takes parts of it."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import flax.linen as nn
import optax

from ocl_jax import _options
from ocl_jax.configuration import config as configs
from ocl_jax.configuration import registry
from ocl_jax.configuration.options import (
    ModelOptions,
    NoAdapter,
    NoReadout,
    RunOptions,
    class_optimizer,
)
from ocl_jax.data import ScenarioBuilder
from ocl_jax.data.scenarios.options import DataOptions
from ocl_jax.errors import UserError
from ocl_jax.evaluation.threat import AttackOptions
from ocl_jax.methods import AddOn, Method, Readout
from ocl_jax.models import Adapter
from ocl_jax.models.pretrained import Pretrained


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunSpec(RunOptions):
    """A run's top-level options, and each group of its config as the object that it describes.

    Attributes:
        method_class: The method. It can be made only once the data has given the task sizes.
        method_options: The fields of `config.method`, without the name.
        names: The name under which the config has its method and each of `registry.PARTS`.
        own_code: The classes among those that the user registered.
    """

    data: DataOptions
    scenario: ScenarioBuilder
    model: ModelOptions | nn.Module
    adapter: Adapter | NoAdapter
    optimizer: Callable[[Any], optax.GradientTransformation]
    add_on: AddOn
    readout: Readout | NoReadout
    attack: AttackOptions
    method_class: type[Method]
    method_options: Mapping[str, Any]
    names: Mapping[str, str]
    own_code: tuple[registry.Entry, ...]

    @classmethod
    def of(cls, config: "Mapping[str, Any] | RunSpec") -> "RunSpec":
        """Completes and checks a config from a user or a file. A spec is returned as it is."""
        return config if isinstance(config, RunSpec) else cls.of_complete(configs.complete(config))

    @classmethod
    def of_complete(cls, config: configs.Config) -> "RunSpec":
        """Checks a config that has every field."""
        method = configs.group_class(config, "method")
        groups = {group: _built(config, group, method) for group in configs.GROUPS}
        spec = cls(
            **{name: config[name] for name in _options.defaults(RunOptions)} | groups,
            method_class=method,
            method_options={k: v for k, v in config["method"].items() if k != "name"},
            names={group: config[group]["name"] for group in ("method", *registry.PARTS)},
            own_code=tuple(registry.used_by(config)),
        )
        if spec.preset == "digits" and (spec.data.name != "digits" or spec.data.path):
            raise UserError(
                "this config is sized for the digits; name your data after the config file's "
                "colon, as in configs/openacl.py:cifar100, or with the word custom for your own "
                "images"
            )
        if isinstance(spec.adapter, Adapter) and not getattr(spec.model, "pretrained", ""):
            raise UserError(
                "an adapter needs a pretrained backbone; add a word such as dinov2_small, or set "
                "model.pretrained"
            )
        return spec

    def stored(self) -> configs.Config:
        """Returns the config as results hold it: complete, but for the fields of this machine."""
        config = _options.values(self, RunOptions)
        for group in configs.GROUPS:
            named = {"name": self.names[group]} if group in self.names else {}
            config[group] = named | _options.values(getattr(self, group))
        config["method"] = {"name": self.names["method"], **self.method_options}
        return configs.portable(config)

    @property
    def paths(self) -> dict[str, str]:
        """Where the data lies on this machine, as absolute paths under their fields of `data`."""
        given = {"path": self.data.path, "external_path": self.data.external_path}
        return {name: str(Path(x).expanduser().absolute()) for name, x in given.items() if x}

    def with_data(self, **fields: Any) -> "RunSpec":
        """Returns this spec with some fields of `data` changed."""
        return dataclasses.replace(self, data=dataclasses.replace(self.data, **fields))

    def with_counts(self, sizes: Sequence[int], num_tasks: int) -> "RunSpec":
        """Fills in the counts that a config may leave at 0.

        Args:
            sizes: How many classes each task has in the scenario that `data` describes.
            num_tasks: The number of tasks that the run has, which its own scenario may change.
        """
        options = dict(self.method_options)
        if options.get("memory_size") == 0:
            options["memory_size"] = paper_memory(self.setting, num_tasks, self.data.label_fraction)
        counted = self.with_data(**split_fields(sizes, bool(self.data.domains)))
        return dataclasses.replace(counted, method_options=options)

    def method(self, backbone: nn.Module, sizes: Sequence[int]) -> Method:
        """Makes the method, for tasks that bring so many classes. The counts must be filled in."""
        parts: dict[str, Any] = {"optimizer": self.optimizer, "add_on": self.add_on}
        if isinstance(self.readout, Readout):
            parts["added_readouts"] = (self.readout,)
        if len(set(sizes)) > 1:
            parts["task_sizes"] = tuple(sizes)
        if isinstance(self.adapter, Adapter) and isinstance(backbone, Pretrained):
            backbone = backbone.with_adapter(self.adapter)
        with _naming("method"):
            return self.method_class(
                num_classes=sum(sizes),
                num_tasks=len(sizes),
                class_il=self.setting == "class_il",
                backbone=backbone,
                **parts | dict(self.method_options),
            )

    def backbone(self) -> nn.Module:
        """Makes the backbone, which may download its weights."""
        return self.model.backbone() if isinstance(self.model, ModelOptions) else self.model


def split_fields(sizes: Sequence[int], by_domain: bool) -> dict[str, Any]:
    """Returns the fields of `data` that say how many classes each task has, in shortest form."""
    fields = {"num_tasks": len(sizes), "classes_per_task": 0, "task_sizes": ()}
    if by_domain:
        return fields
    equal = len(set(sizes)) == 1
    return fields | ({"classes_per_task": sizes[0]} if equal else {"task_sizes": tuple(sizes)})


def paper_memory(setting: str, num_tasks: int, label_fraction: float) -> int:
    """Returns OpenACL's memory size (B.1) at 20% or at 50% labels, whichever is nearer."""
    at_twenty_percent = 2000 if setting == "class_il" else 125 * num_tasks
    return at_twenty_percent * (1 if label_fraction < 0.35 else 2)


def _built(config: configs.Config, group: str, method: type[Method]) -> Any:
    cls, fields = configs.group_class(config, group), dict(config[group])
    if cls is not configs.GROUPS[group]:
        del fields["name"]
    elif group == "optimizer" and fields["name"] == "own":
        fields["own"] = class_optimizer(method)
    with _naming(group):
        _options.check(made := cls(**fields))
    return made


@contextlib.contextmanager
def _naming(group: str) -> Iterator[None]:
    """Puts the group's name before the field that a failed check names."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{group}.{error}") from error
