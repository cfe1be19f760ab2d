"""Builds the tasks and the method that a config describes."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from ocl_jax.data.benchmark import Benchmark, DataOptions, make_benchmark
from ocl_jax.data.dataset import Dataset
from ocl_jax.data.load import load_dataset
from ocl_jax.errors import UserError
from ocl_jax.methods import Method
from ocl_jax.models.pretrained import Pretrained
from ocl_jax.training import config as configs
from ocl_jax.training import registry
from ocl_jax.training.config import Config
from ocl_jax.training.options import ModelOptions, RunOptions
from ocl_jax.training.threat import AttackOptions


@dataclasses.dataclass(frozen=True)
class Experiment:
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
        """A name that no other experiment shares, fit for a folder."""
        method, data = (
            "".join(c if c.isalnum() else "_" for c in self.config[group]["name"])
            for group in ("method", "data")
        )
        digest = configs.digest(self.config, self.fingerprints)
        return f"{method}-{data}-{self.options.setting}-{digest}"


def build_experiment(
    given: Mapping[str, Any], *, to_train: bool = True, load: Callable[..., Dataset] = load_dataset
) -> Experiment:
    """Checks a config, loads its data and builds its method; without `to_train`, with no pool."""
    config = configs.complete(given)
    options = RunOptions(**{k: v for k, v in config.items() if not isinstance(v, dict)})
    data, model, optimizer, add_on, attack = (
        configs.build_group(config, group)
        for group in ("data", "model", "optimizer", "add_on", "attack")
    )
    if not to_train:
        data = dataclasses.replace(data, unlabeled="none", external_name="")
    if options.preset == "digits" and (data.name != "digits" or data.path):
        raise UserError(
            "this config is sized for the digits; name your data after the config file's colon, "
            "as in configs/openacl.py:cifar100, or with the word custom for your own images"
        )

    cls = configs.method_class(config["method"]["name"])
    benchmark, fingerprints = _load_benchmark(load, data, options.seed, cls.uses_oracle)
    if code := registry.code_digest(config):
        fingerprints["code"] = code
    backbone = model.backbone() if isinstance(model, ModelOptions) else model
    if isinstance(backbone, Pretrained):
        fingerprints["backbone"] = backbone.digest
    num_classes, num_tasks = len(benchmark.class_tasks), int(benchmark.class_tasks[-1]) + 1
    fill_counts(config, num_tasks, num_classes // num_tasks)
    fields = {name: value for name, value in config["method"].items() if name != "name"}
    with configs.naming_group("method"):
        method = cls(
            num_classes=num_classes,
            num_tasks=num_tasks,
            class_il=options.setting == "class_il",
            backbone=backbone,
            optimizer=optimizer,
            add_on=add_on,
            **fields,
        )
    if to_train:
        method.check(benchmark.stages(method.merges_tasks))
    paths, config = configs.local_paths(config), configs.portable(config)
    return Experiment(config, options, attack, paths, fingerprints, benchmark, method)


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
            message = str(error).replace("--config.data.path", "--config.data.external_path")
            raise UserError(f"the unlabeled pool: {message}") from error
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
