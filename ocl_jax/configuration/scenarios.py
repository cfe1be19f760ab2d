"""Loads the data that a config names, and builds its scenario."""

import dataclasses
import hashlib
import json
import logging
from collections.abc import Callable

from ocl_jax.data import Dataset, Scenario, ScenarioBuilder
from ocl_jax.data.manifest.layout import options_of
from ocl_jax.data.scenarios import splitting
from ocl_jax.data.scenarios.domains import domain_folders
from ocl_jax.data.scenarios.leaks import require_unseen_tests
from ocl_jax.data.scenarios.options import DataOptions
from ocl_jax.data.source import OtherDataError
from ocl_jax.errors import MissingDataError, UserError

_log = logging.getLogger(__name__)

Load = Callable[..., Dataset]
"""Has the signature of `load_dataset`."""


def load_scenario(
    data: DataOptions, builder: ScenarioBuilder, seed: int, load: Load
) -> tuple[Scenario, Scenario, dict[str, str], str]:
    """Returns the scenario, the usual one behind it, their fingerprints and any pool's name."""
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
    if scenario is not usual:
        require_unseen_tests(scenario, usual, tuning=data.evaluate_on == "validation")
    if data.first_tasks:
        scenario = dataclasses.replace(scenario, first_tasks=data.first_tasks)
    if external is None:
        return scenario, usual, fingerprints, ""
    return scenario, usual, fingerprints | {"external": external.fingerprint}, external.name


def _external(load: Load, data: DataOptions, labeled: Dataset) -> Dataset:
    size = labeled.train.images.shape[1] if labeled.train.images.ndim > 2 else 0
    try:
        return load(data.external_name, data.external_path, image_size=size, need_labels=False)
    except UserError as error:
        if isinstance(error, OtherDataError) and data.external_name != "custom":
            # A preset names its pool, so a path alone must be able to replace that.
            _log.warning(
                "Warning: the pool is not %s, so it is read as custom.", data.external_name
            )
            return _external(load, dataclasses.replace(data, external_name="custom"), labeled)
        cause = error
        if isinstance(error, MissingDataError):
            cause = MissingDataError(*error.parts, "--config.data.external_path")
        raise UserError(f"the unlabeled pool: {cause}") from error
