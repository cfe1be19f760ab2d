"""Loads the data that a config names, and builds its scenario."""

import dataclasses
import hashlib
import json
from collections.abc import Callable

from ocl_jax.configuration import config as configs
from ocl_jax.configuration import counts
from ocl_jax.configuration.config import Config
from ocl_jax.data import Dataset, Scenario
from ocl_jax.data.manifest.layout import options_of
from ocl_jax.data.scenarios import splitting
from ocl_jax.data.scenarios.domains import domain_folders
from ocl_jax.data.scenarios.options import DataOptions
from ocl_jax.data.scenarios.scenario import task_sizes
from ocl_jax.errors import MissingDataError, UserError

Load = Callable[..., Dataset]
"""Has the signature of `load_dataset`."""


def load_scenario(config: Config, data: DataOptions, load: Load) -> tuple[Scenario, dict[str, str]]:
    """The scenario, and the fingerprints of its data. Fills in the counts of a complete config.

    Args:
        config: Its `data` group is only written.
        data: What stands for that group.
        load: Reads each data set.
    """
    builder, seed = configs.build_group(config, "scenario"), config["seed"]
    paths = domain_folders(data) if data.domains else {"": data.path}
    sets = {
        k: load(data.name, str(v), image_size=data.image_size, **options_of(data))
        for k, v in paths.items()
    }
    first = next(iter(sets.values()))
    external = _external(load, data, first) if data.external_name else None
    if data.domains:
        usual = splitting.by_domain(sets, data, seed, external)
        listed = json.dumps([[k, v.fingerprint, v.class_names] for k, v in sets.items()])
        fingerprints = {"data": hashlib.sha256(listed.encode()).hexdigest()}
    else:
        usual = splitting.by_class(first, data, seed, external)
        fingerprints = {"data": first.fingerprint}
    scenario = builder.build(usual, seed)
    if not isinstance(scenario, Scenario):
        raise UserError(f"{type(builder).__name__}.build must return a Scenario")
    if data.first_tasks:
        scenario = dataclasses.replace(scenario, first_tasks=data.first_tasks)
    counts.fill_split(config, task_sizes(usual))
    counts.fill_memory(config, len(scenario.labeled))
    return scenario, fingerprints | ({"external": external.fingerprint} if external else {})


def _external(load: Load, data: DataOptions, labeled: Dataset) -> Dataset:
    size = labeled.train.images.shape[1] if labeled.train.images.ndim > 2 else 0
    try:
        return load(data.external_name, data.external_path, image_size=size, need_labels=False)
    except UserError as error:
        cause = error
        if isinstance(error, MissingDataError):
            cause = MissingDataError(*error.parts, "--config.data.external_path")
        raise UserError(f"the unlabeled pool: {cause}") from error
