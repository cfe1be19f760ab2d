"""Builds the tasks and the method that a config describes."""

import copy
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from ocl_jax.configuration import config as configs
from ocl_jax.configuration import registry
from ocl_jax.configuration.config import Config
from ocl_jax.configuration.options import ModelOptions, RunOptions
from ocl_jax.configuration.sizing import limits
from ocl_jax.configuration.sizing.needs import Workload
from ocl_jax.data import catalog
from ocl_jax.data.dataset import Dataset
from ocl_jax.data.decode import MAX_SIDE
from ocl_jax.data.load import load_dataset
from ocl_jax.data.scenarios.benchmark import Benchmark, DataOptions, make_benchmark
from ocl_jax.errors import MissingDataError, UserError
from ocl_jax.evaluation.threat import AttackOptions
from ocl_jax.methods import Method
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
        benchmark: The tasks.
        method: The method.
    """

    config: Config
    options: RunOptions
    attack: AttackOptions
    paths: dict[str, str]
    fingerprints: dict[str, str]
    benchmark: Benchmark
    method: Method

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
    load: Callable[..., Dataset] = load_dataset,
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
    for group in ("optimizer", "add_on"):  # Checked before any data is loaded.
        configs.build_group(config, group)
    if not to_train:
        data = dataclasses.replace(data, unlabeled="none", external_name="")
    if options.preset == "digits" and (data.name != "digits" or data.path):
        raise UserError(
            "this config is sized for the digits; name your data after the config file's colon, "
            "as in configs/openacl.py:cifar100, or with the word custom for your own images"
        )

    backbone = _backbone(config)
    oracle = configs.method_class(config["method"]["name"]).uses_oracle
    sized_early = devices and _enlarges_images(data)
    if sized_early:  # The enlarged images may themselves be too many to hold.
        small = dataclasses.replace(data, image_size=0)
        preview, _ = _load_benchmark(load, small, options.seed, oracle)
        _require_fit(config, preview, backbone, (data.image_size, data.image_size, 3), devices)
    benchmark, fingerprints = _load_benchmark(load, data, options.seed, oracle)
    if code := registry.code_digest(config):
        fingerprints["code"] = code
    if isinstance(backbone, Pretrained):
        fingerprints["backbone"] = backbone.digest
    fill_counts(config, *_split(benchmark))
    method = _method(config, backbone)
    if to_train:
        method.check(benchmark.stages(method.merges_tasks))
    if devices and not sized_early:
        _require_fit(config, benchmark, backbone, benchmark.tasks[0].labeled.image_shape, devices)
    paths, config = configs.local_paths(config), configs.portable(config)
    return Blueprint(config, options, attack, paths, fingerprints, benchmark, method)


def _backbone(config: Config) -> Any:
    model = configs.build_group(config, "model")
    return model.backbone() if isinstance(model, ModelOptions) else model


def _method(config: Config, backbone: Any) -> Method:
    """The method of a config whose counts are filled in."""
    fields, data = dict(config["method"]), config["data"]
    cls = configs.method_class(fields.pop("name"))
    optimizer, add_on = (configs.build_group(config, group) for group in ("optimizer", "add_on"))
    with configs.naming_group("method"):
        return cls(
            num_classes=data["num_tasks"] * data["classes_per_task"],
            num_tasks=data["num_tasks"],
            class_il=config["setting"] == "class_il",
            backbone=backbone,
            optimizer=optimizer,
            add_on=add_on,
            **fields,
        )


def _split(benchmark: Benchmark) -> tuple[int, int]:
    """The tasks, and the classes in each."""
    num_tasks = int(benchmark.class_tasks[-1]) + 1
    return num_tasks, len(benchmark.class_tasks) // num_tasks


def _enlarges_images(data: DataOptions) -> bool:
    """Whether a named data set is stretched to over four times its side."""
    native = _DIGITS_SIDE if data.name == "digits" else catalog.look_up(data.name).native_size
    return 0 < 4 * native < data.image_size <= MAX_SIDE


def _require_fit(
    config: Config, benchmark: Benchmark, backbone: Any, image_shape: tuple[int, ...], devices: int
) -> None:
    config = copy.deepcopy(config)
    fill_counts(config, *_split(benchmark))

    def build(sizes: Mapping[str, Any]) -> Method:
        changed = configs.with_fields(config, sizes)
        same = changed["model"] == config["model"]
        return _method(changed, backbone if same else _backbone(changed))

    tasks = benchmark.stages(build({}).merges_tasks)
    limits.require_fit(config, build, Workload(tasks, image_shape, devices))


def _load_benchmark(
    load: Callable[..., Dataset], data: DataOptions, seed: int, oracle: bool
) -> tuple[Benchmark, dict[str, str]]:
    dataset = load(data.name, data.path, image_size=data.image_size)
    fingerprints, external = {"data": dataset.fingerprint}, None
    if data.external_name:
        size = dataset.train.images.shape[1]
        try:
            external = load(
                data.external_name, data.external_path, image_size=size, need_labels=False
            )
        except UserError as error:
            cause = error
            if isinstance(error, MissingDataError):
                cause = MissingDataError(*error.parts, "--config.data.external_path")
            raise UserError(f"the unlabeled pool: {cause}") from error
        fingerprints["external"] = external.fingerprint
    return make_benchmark(dataset, data, seed, external, oracle), fingerprints


def fill_counts(config: Config, num_tasks: int, classes_per_task: int) -> None:
    """Writes the split into a complete config, and the size of a memory that was left at 0."""
    config["data"].update(num_tasks=num_tasks, classes_per_task=classes_per_task)
    if config["method"].get("memory_size") == 0:
        fraction = config["data"]["label_fraction"]
        config["method"]["memory_size"] = paper_memory(config["setting"], num_tasks, fraction)


def paper_memory(setting: str, num_tasks: int, label_fraction: float) -> int:
    """OpenACL's budget (B.1) at 20% or at 50% labels, whichever is nearer."""
    at_twenty_percent = 2000 if setting == "class_il" else 125 * num_tasks
    return at_twenty_percent * (1 if label_fraction < 0.35 else 2)
