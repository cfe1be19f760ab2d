"""Builds the scenario and the method that a config describes."""

import copy
import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from ocl_jax._options import suggestion
from ocl_jax.configuration import config as configs
from ocl_jax.configuration import registry
from ocl_jax.configuration.config import Config
from ocl_jax.configuration.feature_data import require_no_pixels
from ocl_jax.configuration.options import ModelOptions, RunOptions
from ocl_jax.configuration.scenarios import Load, load_scenario
from ocl_jax.configuration.sizing import limits
from ocl_jax.configuration.sizing.needs import Workload
from ocl_jax.data import catalog
from ocl_jax.data.decode import MAX_SIDE
from ocl_jax.data.load import load_dataset
from ocl_jax.data.scenarios.options import DataOptions
from ocl_jax.data.scenarios.scenario import Scenario, stages, task_sizes
from ocl_jax.data.tasks import TaskData
from ocl_jax.errors import UserError
from ocl_jax.evaluation.threat import AttackOptions
from ocl_jax.methods import Method, Readout
from ocl_jax.methods.diagnostics import require_recurring_classes_allowed
from ocl_jax.methods.readouts import SWITCHED, check_added, readouts_of
from ocl_jax.models.pretrained import Pretrained

_DIGITS_SIDE = 8


@dataclasses.dataclass(frozen=True)
class Blueprint:
    """A config made real.

    Attributes:
        config: Complete, without local paths, and with the counts that it left open filled in.
        options: The config's top-level fields.
        attack: Its `attack` group.
        paths: Where its data lies on this machine.
        fingerprints: The digest of each data set, by its part in the run, of any pretrained
            `backbone`, and of the user's own `code`.
        scenario: The tasks.
        method: The method.
    """

    config: Config
    options: RunOptions
    attack: AttackOptions
    paths: dict[str, str]
    fingerprints: dict[str, str]
    scenario: Scenario
    method: Method

    @property
    def stages(self) -> Sequence[TaskData]:
        """What the method learns in turn."""
        return _stages(self.scenario, self.method)

    @property
    def main_readout(self) -> str:
        """The readout that the accuracy matrix and its metrics describe."""
        return self.options.main_readout or self.method.main_readout

    @property
    def name(self) -> str:
        """A name that no other run shares, fit for a folder."""
        method, data = (
            "".join(c if c.isalnum() else "_" for c in self.config[group]["name"])
            for group in ("method", "data")
        )
        digest = configs.digest(self.config, self.fingerprints)
        return f"{method}-{data}-{self.options.setting}-{digest}"


def build_blueprint(
    config: Config,
    *,
    to_train: bool = True,
    load: Load = load_dataset,
    devices: int = 0,
) -> Blueprint:
    """Checks a config, loads its data and builds its method.

    Args:
        config: Complete.
        to_train: Without it, no pool is loaded and nothing is checked that only training needs.
        load: In place of `load_dataset`.
        devices: If given, a run that cannot fit this machine's memory on so many is refused.
    """
    config = copy.deepcopy(config)
    options = RunOptions(**{k: v for k, v in config.items() if not isinstance(v, dict)})
    data, attack = (configs.build_group(config, group) for group in ("data", "attack"))
    for group in (
        "optimizer",
        "add_on",
        "scenario",
        "readout",
    ):  # Checked before any data is loaded.
        configs.build_group(config, group)
    # A scenario of the user's own is always given the same images to build on.
    if not to_train and config["scenario"]["name"] == "usual":
        data = dataclasses.replace(data, unlabeled="none", external_name="")
    if options.preset == "digits" and (data.name != "digits" or data.path):
        raise UserError(
            "this config is sized for the digits; name your data after the config file's colon, "
            "as in configs/openacl.py:cifar100, or with the word custom for your own images"
        )

    backbone = build_backbone(config)
    sized_early = devices and _enlarges_images(data)
    if sized_early:  # The enlarged images may themselves be too many to hold.
        filled = copy.deepcopy(config)
        preview, _ = load_scenario(filled, dataclasses.replace(data, image_size=0), load)
        _require_fit(filled, preview, backbone, (data.image_size, data.image_size, 3), devices)
    scenario, fingerprints = load_scenario(config, data, load)
    fingerprints |= code_and_weights(config, backbone)
    method = build_method(config, backbone, task_sizes(scenario))
    if scenario.classes_recur:
        require_recurring_classes_allowed(method)
    if to_train and len(scenario.labeled[0].image_shape) == 1:
        require_no_pixels(config, method, _stages(scenario, method))
    if to_train:
        method.check(_stages(scenario, method))
        check_added(method, scenario.labeled[0].image_shape, scenario.tasks[0].task)
    if devices and not sized_early:
        _require_fit(config, scenario, backbone, scenario.labeled[0].image_shape, devices)
    paths, config = configs.local_paths(config), configs.portable(config)
    return Blueprint(config, options, attack, paths, fingerprints, scenario, method)


def build_backbone(config: Config) -> Any:
    """The backbone of a complete config, which may download its weights."""
    model = configs.build_group(config, "model")
    return model.backbone() if isinstance(model, ModelOptions) else model


def build_method(config: Config, backbone: Any, sizes: Sequence[int]) -> Method:
    """The method of a config whose counts are filled in, for tasks that bring so many classes."""
    fields = dict(config["method"])
    cls = configs.method_class(fields.pop("name"))
    parts = {group: configs.build_group(config, group) for group in ("optimizer", "add_on")}
    if isinstance(readout := configs.build_group(config, "readout"), Readout):
        parts["added_readouts"] = (readout,)
    if len(set(sizes)) > 1:
        parts["task_sizes"] = tuple(sizes)
    with configs.naming_group("method"):
        method = cls(
            num_classes=sum(sizes),
            num_tasks=len(sizes),
            class_il=config["setting"] == "class_il",
            backbone=backbone,
            **parts | fields,
        )
    readouts = readouts_of(method)
    for name in filter(None, [config["main_readout"], *(r.surrogate for r in readouts.values())]):
        require_readout(name, readouts)
    return method


def require_readout(name: str, known: Collection[str]) -> None:
    """Refuses a readout that is not among a run's."""
    if name not in known:
        hint = suggestion(name, known) or f"; it has {', '.join(known)}"
        if name in (readout.name for readout in SWITCHED):
            hint += f", and training with method.{name}=true adds that one"
        raise UserError(f"this run has no readout {name!r}{hint}")


def code_and_weights(config: Config, backbone: Any) -> dict[str, str]:
    """The fingerprints of any `code` of the user's own, and of any pretrained `backbone`."""
    fingerprints = {"code": code} if (code := registry.code_digest(config)) else {}
    if isinstance(backbone, Pretrained):
        family = registry.find("family", backbone.weights.architecture["kind"])
        fingerprints["backbone"] = backbone.digest + (f"+{family.digest}" if family else "")
    return fingerprints


def _stages(scenario: Scenario, method: Method) -> Sequence[TaskData]:
    return stages(scenario, merged=method.merges_tasks, oracle=method.uses_oracle)


def _enlarges_images(data: DataOptions) -> bool:
    """Whether a named data set is stretched to over four times its side."""
    native = _DIGITS_SIDE if data.name == "digits" else catalog.look_up(data.name).native_size
    return 0 < 4 * native < data.image_size <= MAX_SIDE


def _require_fit(
    config: Config, scenario: Scenario, backbone: Any, image_shape: tuple[int, ...], devices: int
) -> None:
    def build(sizes: Mapping[str, Any]) -> Method:
        changed = configs.with_fields(config, sizes)
        own = backbone if changed["model"] == config["model"] else build_backbone(changed)
        return build_method(changed, own, task_sizes(scenario))

    limits.require_fit(config, build, Workload(_stages(scenario, build({})), image_shape, devices))
