"""A run's folder: one process and one config at a time."""

import contextlib
import logging
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ocl_jax import _formats
from ocl_jax._files import locked, path_of
from ocl_jax.configuration import config as configs
from ocl_jax.configuration.blueprint import Blueprint, build_blueprint
from ocl_jax.configuration.spec import RunSpec
from ocl_jax.data.manifest.layout import OPTIONS
from ocl_jax.errors import DamagedError, DivergedError, UserError, reporting_os_errors
from ocl_jax.reporting import stored_results, summary
from ocl_jax.training import migration
from ocl_jax.training.checkpoints import Checkpoints

FORMAT_VERSION = 1
DIVERGED = "diverged.txt"

_DEFAULT_PARENT = "runs"
_CHANGES = {
    "data": "the images or their labels have changed",
    "backbone": "the pretrained weights have changed, or the file that reads them",
    "code": "the file with your own code has changed",
}
_log = logging.getLogger(__name__)


def prepare(spec: RunSpec, given: str | os.PathLike[str] | None) -> tuple[Blueprint, Path]:
    """Checks and builds a run, and finds its folder without touching it."""
    place = locate(given or _DEFAULT_PARENT)
    check_place(place, spec.paths.values())
    stored = {}
    with contextlib.suppress(OSError, DamagedError):  # A new folder, or one that `claim` judges.
        stored = identity(place)["fingerprints"]
    blueprint = build_blueprint(spec, here=True, backbone=migration.backbone(spec, stored))
    return blueprint, place if given else place / blueprint.name


def locate(given: str | os.PathLike[str]) -> Path:
    """The folder that a user names, which need not exist. Refuses a URL and a loop of links."""
    if re.match(r"[\w+.-]+://", os.fspath(given)):
        raise UserError(f"the work folder must be a local or mounted path, not {given}")
    folder = path_of(given)
    with reporting_os_errors(folder), contextlib.suppress(FileNotFoundError):
        folder.stat()
    return folder


def check_place(folder: Path, data_paths: Iterable[str]) -> None:
    """Refuses a folder inside the data, where a run's picture would become a class."""
    place = folder.resolve()
    for path in filter(None, data_paths):
        if place.is_relative_to(os.path.realpath(Path(path).expanduser())):
            raise UserError(f"the work folder {place} is inside the data; give --workdir elsewhere")


@contextlib.contextmanager
def claim(folder: Path, blueprint: Blueprint) -> Iterator[None]:
    """Holds the folder, which must be new or this run's."""
    _require_no_file(folder)
    with locked(folder, f"another process is running in {folder}"):
        if (folder / "run.json").exists():
            _match_or_mend(folder, blueprint)
        else:
            _refuse_another_programs(folder, blueprint)
            _mark(folder, blueprint)
        yield


@contextlib.contextmanager
def noting_divergence(folder: Path) -> Iterator[None]:
    """Leaves the file `DIVERGED` in the folder if training diverges, for sweeps and reports."""
    (folder / DIVERGED).unlink(missing_ok=True)
    try:
        yield
    except DivergedError as error:
        (folder / DIVERGED).write_text(f"{error}\n", encoding="utf-8")
        raise


def require_own(folder: Path, blueprint: Blueprint) -> None:
    """Refuses a folder that `claim` would, but changes nothing."""
    _require_no_file(folder)
    with reporting_os_errors(folder), contextlib.suppress(DamagedError):  # `claim` may mend that.
        if (folder / "run.json").exists():
            _require_same_run(folder, identity(folder), blueprint)
        else:
            _refuse_another_programs(folder, blueprint)


def identity(folder: Path) -> dict[str, Any]:
    """The content of `run.json`: the run's `config`, `fingerprints` and last known `paths`."""
    path = folder / "run.json"
    stored: dict[str, Any] = {"paths": {}} | _formats.read_json(path, FORMAT_VERSION)
    if not all(isinstance(stored.get(key), dict) for key in ("config", "fingerprints", "paths")):
        raise DamagedError(f"{path} is damaged: it lacks the config or the fingerprints")
    return stored


def stored_config(folder: Path) -> configs.Config:
    """Returns the config of the run in a folder, with the paths where its data last was."""
    if not (folder / "run.json").is_file():
        inside = sorted(folder.glob("*/run.json")) if folder.is_dir() else []
        hint = f"; did you mean {inside[0].parent}?" if inside else ""
        reason = "it has no run.json" if folder.exists() else "it does not exist"
        raise UserError(f"{folder} is not a run's work folder: {reason}{hint}")
    try:
        stored = identity(folder)
    except DamagedError as error:
        raise DamagedError(f"{error}; the run's training command writes it again") from error
    return stored["config"] | {"data": stored["config"].get("data", {}) | stored["paths"]}


def read_results(folder: Path) -> summary.Results:
    """The content of `results.json`, with all that its table needs."""
    path = folder / "results.json"
    content = stored_results.read(path)
    try:
        summary.closing_table(content)  # A file without a checksum may have lost any key.
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        remedy = _formats.REMEDIES[path.name]
        raise DamagedError(
            f"{path} is damaged: a field is missing or of the wrong type; {remedy}"
        ) from error
    return content


def changed_inputs(then: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """How two sets of fingerprints differ, in words."""
    differing = [part for part in {*then, *now} if then.get(part) != now.get(part)]
    return sorted({_CHANGES.get(part, _CHANGES["data"]) for part in differing})


def _match_or_mend(folder: Path, blueprint: Blueprint) -> None:
    try:
        stored = identity(folder)
    except DamagedError as error:
        if not _is_known_for(folder, blueprint):
            raise DamagedError(
                f"{error}, and nothing else shows that the folder is this run's; "
                "restore the file from a copy, or move the folder away to start again"
            ) from error
        _log.warning("%s; writing it again", error)
        _mark(folder, blueprint)
        return
    _require_same_run(folder, stored, blueprint)
    data, now = stored["config"].get("data", {}), blueprint.spec.data
    changed = {
        name: getattr(now, name) for name in OPTIONS if getattr(now, name) != data.get(name, "")
    }
    if changed or stored["paths"] != blueprint.spec.paths:
        config = stored["config"] | {"data": data | changed}
        _formats.write_json(
            folder / "run.json", stored | {"config": config, "paths": blueprint.spec.paths}
        )


def _require_same_run(folder: Path, stored: Mapping[str, Any], blueprint: Blueprint) -> None:
    # Completing the stored config gives the fields of later releases their defaults.
    then, now = map(configs.flatten, (configs.complete(stored["config"]), blueprint.spec.stored()))
    now = {k: v for k, v in now.items() if k not in configs.READING_FIELDS}
    changes = [f"{k} was {then[k]!r}, now {v!r}" for k, v in now.items() if then.get(k, v) != v]
    if changes := changes or changed_inputs(stored["fingerprints"], blueprint.fingerprints):
        raise UserError(
            f"{folder} holds a different run ({'; '.join(changes)}); choose another --workdir, "
            "or give it without --config to continue that run"
        )


def _require_no_file(folder: Path) -> None:
    if folder.exists() and not folder.is_dir():
        raise UserError(f"the work folder {folder} is a file")


def _refuse_another_programs(folder: Path, blueprint: Blueprint) -> None:
    for name in ("checkpoints", "results.json"):
        if (folder / name).exists() and not _is_known_for(folder, blueprint):
            raise UserError(f"{folder} has {name} but no run.json; choose another --workdir")


def _is_known_for(folder: Path, blueprint: Blueprint) -> bool:
    """Whether the checkpoints, the results or else the folder's name show it to be this run's."""
    if owners := Checkpoints(folder / "checkpoints").owners():
        return owners == {blueprint.name}
    try:
        finished = read_results(folder)
        digest = configs.digest(
            configs.complete(finished["config"]), finished["data"]["fingerprints"]
        )
    except (FileNotFoundError, DamagedError, KeyError):
        return folder.name == blueprint.name
    return digest == configs.digest(blueprint.spec.stored(), blueprint.fingerprints)


def _mark(folder: Path, blueprint: Blueprint) -> None:
    spec, fingerprints = blueprint.spec, blueprint.fingerprints
    known = {"config": spec.stored(), "fingerprints": fingerprints, "paths": spec.paths}
    _formats.write_json(folder / "run.json", {"format_version": FORMAT_VERSION, **known})
