"""Builds the scenario and the method that a `RunSpec` describes."""

import dataclasses
import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import flax.linen as nn

from ocl_jax._options import suggestion
from ocl_jax.configuration import config as configs
from ocl_jax.configuration import limits, registry
from ocl_jax.configuration.feature_data import require_no_pixels
from ocl_jax.configuration.scenarios import Load, load_scenario
from ocl_jax.configuration.spec import RunSpec
from ocl_jax.data.load import load_dataset
from ocl_jax.data.scenarios.scenario import Scenario, stages, task_sizes
from ocl_jax.data.tasks import TaskData
from ocl_jax.errors import UserError
from ocl_jax.methods import Method
from ocl_jax.methods.background import BackgroundMethod
from ocl_jax.methods.diagnostics import require_recurring_classes_allowed
from ocl_jax.methods.overrides import require_adapter_read, require_trained_and_tested
from ocl_jax.methods.readouts import SWITCHED, check_added, readouts_of
from ocl_jax.models.pretrained import Pretrained


@dataclasses.dataclass(frozen=True)
class Blueprint:
    """A run that is ready to start.

    Attributes:
        spec: With the counts that the config left open filled in.
        fingerprints: The digest of each data set, by its part in the run, of any pretrained
            `backbone`, and of the user's own `code`.
        scenario: The tasks.
        method: The method.
    """

    spec: RunSpec
    fingerprints: dict[str, str]
    scenario: Scenario
    method: Method

    @property
    def stages(self) -> Sequence[TaskData]:
        """What the method learns in turn."""
        method = self.method
        return stages(self.scenario, merged=method.merges_tasks, oracle=method.uses_oracle)

    @property
    def main_readout(self) -> str:
        """The readout that the accuracy matrix and its metrics describe."""
        return self.spec.main_readout or self.method.main_readout

    @property
    def name(self) -> str:
        """A name that no other run shares, fit for a folder."""
        return self.name_with(self.spec.seed)

    def name_with(self, seed: int) -> str:
        """Returns the `name` that this run has with another seed."""
        method, data = (
            "".join(c if c.isalnum() else "_" for c in name)
            for name in (self.spec.names["method"], self.spec.data.name)
        )
        digest = configs.digest(self.spec.stored() | {"seed": seed}, self.fingerprints)
        return f"{method}-{data}-{self.spec.setting}-{digest}"


def build_blueprint(
    config: RunSpec | Mapping[str, Any],
    *,
    to_train: bool = True,
    load: Load = load_dataset,
    here: bool = False,
    backbone: nn.Module | None = None,
) -> Blueprint:
    """Loads a run's data, builds its method, and checks that they suit each other.

    Args:
        config: The run.
        to_train: Without it, no pool is loaded and nothing is checked that only training needs.
        load: In place of `load_dataset`.
        here: Refuse a run whose state cannot fit this machine's memory.
        backbone: In place of the one that the config makes.
    """
    spec = RunSpec.of(config)
    backbone = spec.backbone() if backbone is None else backbone
    # A scenario of the user's own is always given the same images to build on.
    needs_pool = to_train or spec.names["scenario"] != "usual"
    data = spec.data if needs_pool else spec.data.without_pool()
    # Those who choose a method because it stores no image want none left in the cache either.
    is_background = issubclass(spec.method_class, BackgroundMethod)
    if is_background and not spec.method_options.get("memory_per_class"):
        load = functools.partial(load, keep_copy=False)
    scenario, usual, fingerprints, pool = load_scenario(data, spec.scenario, spec.seed, load)
    spec = spec.with_data(external_name=pool or spec.data.external_name)
    spec = spec.with_counts(task_sizes(usual), len(scenario.labeled))
    method, shape = spec.method(backbone, task_sizes(scenario)), scenario.labeled[0].image_shape
    built = Blueprint(spec, fingerprints | code_and_weights(spec, backbone), scenario, method)
    readouts = readouts_of(method)
    for name in filter(None, [spec.main_readout, *(one.surrogate for one in readouts.values())]):
        require_readout(name, readouts)
    if scenario.classes_recur:
        require_recurring_classes_allowed(method)
    if to_train:
        if len(shape) == 1:
            require_no_pixels(spec, method, built.stages)
        method.check(built.stages)
        check_added(method, shape, scenario.tasks[0].task)
        require_trained_and_tested(method, built.stages)
        require_adapter_read(method, shape)
    if here:
        limits.require_fit(method, shape)
    return built


def require_readout(name: str, known: Collection[str]) -> None:
    """Refuses a readout that is not among a run's."""
    if name not in known:
        hint = suggestion(name, known) or f"; it has {', '.join(known)}"
        if name in (readout.name for readout in SWITCHED):
            hint += f", and training with method.{name}=true adds that one"
        raise UserError(f"this run has no readout {name!r}{hint}")


def code_and_weights(spec: RunSpec, backbone: nn.Module) -> dict[str, str]:
    """Returns the fingerprints of any `code` of the user's own and any pretrained `backbone`."""
    fingerprints = {"code": registry.digest_of(spec.own_code)} if spec.own_code else {}
    if isinstance(backbone, Pretrained):
        family = registry.find("family", backbone.weights.architecture["kind"])
        fingerprints["backbone"] = backbone.digest + (f"+{family.digest}" if family else "")
    return fingerprints
