"""A run's folder: one process and one experiment at a time."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ocl_jax._files import held
from ocl_jax.errors import UserError
from ocl_jax.training import config as configs
from ocl_jax.training import formats
from ocl_jax.training.experiment import Experiment

FORMAT_VERSION = 1

_CHANGES = {
    "data": "the images or their labels have changed",
    "backbone": "the pretrained weights have changed",
    "code": "the file with your own code has changed",
}


def check_place(folder: str, config: configs.Config) -> None:
    """Refuses a URL, and a folder inside the data, where a run's picture would become a class."""
    if "://" in folder:
        raise UserError(f"the work folder must be a local or mounted path, not {folder}")
    place = Path(folder).expanduser().resolve()
    for path in configs.local_paths(config).values():
        if place.is_relative_to(Path(path).resolve()):
            raise UserError(f"the work folder {place} is inside the data; give --workdir elsewhere")


@contextlib.contextmanager
def claim(folder: Path, experiment: Experiment) -> Iterator[None]:
    """Holds the folder, which must be new or this experiment's."""
    if folder.exists() and not folder.is_dir():
        raise UserError(f"the work folder {folder} is a file")
    with held(folder, f"another process is running in {folder}"):
        _match_or_mark(folder, experiment)
        yield


def identity(folder: Path) -> dict[str, Any]:
    """The content of `run.json`: the run's `config`, `fingerprints` and last known `paths`."""
    path = folder / "run.json"
    stored: dict[str, Any] = {"paths": {}} | formats.read_json(path, FORMAT_VERSION)
    if not all(isinstance(stored.get(key), dict) for key in ("config", "fingerprints", "paths")):
        raise UserError(f"{path} is damaged: it lacks the config or the fingerprints")
    return stored


def _match_or_mark(folder: Path, experiment: Experiment) -> None:
    path = folder / "run.json"
    if not path.exists():
        for name in ("checkpoints", "results.json"):
            if (folder / name).exists():
                raise UserError(f"{folder} has {name} but no run.json; choose another --workdir")
        known = {name: getattr(experiment, name) for name in ("config", "fingerprints", "paths")}
        formats.write_json(path, {"format_version": FORMAT_VERSION, **known})
        return
    stored = identity(folder)
    # Completing the stored config gives the fields of later releases their defaults.
    then, now = (
        configs.flatten(configs.portable(c)) for c in (stored["config"], experiment.config)
    )
    changes = [f"{k} was {then[k]!r}, now {v!r}" for k, v in now.items() if then.get(k, v) != v]
    if not changes and stored["fingerprints"] != experiment.fingerprints:
        differing = stored["fingerprints"].items() ^ experiment.fingerprints.items()
        changes = sorted({_CHANGES.get(part, _CHANGES["data"]) for part, _ in differing})
    if changes:
        raise UserError(
            f"{folder} holds a different run ({'; '.join(changes)}); choose another --workdir"
        )
    if stored["paths"] != experiment.paths:
        formats.write_json(path, stored | {"paths": experiment.paths})
