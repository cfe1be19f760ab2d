"""Turns cells and seeds into training commands, each with the folder that `train` would give it."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ocl_jax.configuration import registry
from ocl_jax.configuration.blueprint import build_blueprint
from ocl_jax.data import catalog, download
from ocl_jax.data.dataset import Dataset
from ocl_jax.data.load import load_dataset
from ocl_jax.errors import MissingDataError, UserError
from ocl_jax.experiments.study import Setup, Study
from ocl_jax.models.pretrained import files as backbone_files
from ocl_jax.reporting import stored_results
from ocl_jax.training.workdir import DIVERGED, check_place

_PATH_FIELDS = {"name": "path", "external_name": "external_path"}
_LOG_TAIL_BYTES = 4096


@dataclasses.dataclass(frozen=True)
class Job:
    """One run.

    Attributes:
        label: Its cell and its seed, in words.
        arguments: Those of `ocl-jax train`, without the folder.
        folder: Its work folder; None if it cannot be run.
        obstacle: Why the run cannot start, if it cannot.
        lacks_data: The only obstacle is that a data set is not on this machine.
    """

    label: str
    arguments: tuple[str, ...]
    folder: Path | None
    obstacle: str = ""
    lacks_data: bool = False

    @property
    def place(self) -> Path:
        """The folder of a job that can be run."""
        assert self.folder is not None
        return self.folder

    @property
    def log(self) -> Path:
        """The file with what the run's processes printed."""
        return self.place / "log.txt"

    def is_finished(self) -> bool:
        """Whether the run has a result that can be read."""
        try:
            stored_results.read(self.place / "results.json")
        except (OSError, UserError):
            return False
        return True

    def has_diverged(self) -> bool:
        """Whether the run's last attempt ended with a loss that was not finite."""
        return (self.place / DIVERGED).exists()

    def last_words(self) -> str:
        """The last line of the run's log, if any."""
        tail = self.log.read_bytes()[-_LOG_TAIL_BYTES:] if self.log.exists() else b""
        lines = tail.decode(errors="replace").strip().splitlines()
        return lines[-1].removeprefix("error: ") if lines else ""


class _Absent(UserError):
    """A data set is not on this machine, and will not be downloaded now."""


class Planner:
    """Plans jobs under `workdir`. It loads each data set once, so that no two runs download it.

    Attributes:
        missing: For each data set that is not on this machine, what a real sweep does about it.
    """

    def __init__(self, workdir: Path, paths: Mapping[str, str], may_download: bool) -> None:
        self.missing: dict[str, str] = {}
        self._workdir, self._paths, self._may_download = workdir, paths, may_download
        self._attempt = functools.cache(self._try_to_load)

    def jobs(self, study: Study, seeds: Sequence[int]) -> list[Job]:
        """A job for each distinct run, one seed after another."""
        rows = [list(self._of(str(c), c.setup, seeds)) for c in study.cells]
        distinct: dict[object, Job] = {}
        for job in (job for column in zip(*rows, strict=True) for job in column):
            distinct.setdefault(job.folder or job.arguments, job)
        return list(distinct.values())

    def _of(self, name: str, setup: Setup, seeds: Sequence[int]) -> Iterator[Job]:
        data = setup.config["data"]
        setup = setup.changed(
            (f"data.{field}", self._paths[data[key]])
            for key, field in _PATH_FIELDS.items()
            if data[key] in self._paths and not data[field]
        )
        # Loaded anew, since another cell's file may have registered the same names.
        earlier, setup = registry.used_by(setup.config), dataclasses.replace(setup)
        built, obstacle, absent = None, "", False
        check_place(self._workdir, (setup.config["data"][field] for field in _PATH_FIELDS.values()))
        try:
            _require_own_parts(setup, earlier)
            self._require_backbone(setup.config["model"].get("pretrained", ""))
            built = build_blueprint(setup.config, load=self._load)
        except UserError as error:
            obstacle, absent = str(error), isinstance(error.__cause__ or error, _Absent)
        for seed in seeds:
            arguments = (*setup.arguments, f"--config.seed={seed}")
            folder = self._workdir / built.name_with(seed) if built else None
            yield Job(f"{name}, seed {seed}", arguments, folder, obstacle, absent)

    def _require_backbone(self, name: str) -> None:
        if name and not self._may_download and backbone_files.needs_download(name):
            self.missing[name] = "it will be downloaded, or give its folder as model.pretrained"
            raise _Absent(f"{name} is not on this machine; {self.missing[name]}")

    def _load(self, name: str, path: str, **options: Any) -> Dataset:
        outcome = self._attempt(name, path, **options)
        if isinstance(outcome, UserError):
            raise outcome
        return outcome

    def _try_to_load(self, name: str, path: str, **options: Any) -> Dataset | UserError:
        try:
            files = catalog.look_up(name).downloads
            if not (path or name == "digits" or download.is_present(name, files)):
                is_open = files or name.startswith(catalog.TFDS_PREFIX)
                remedy = f"give your copy with --data={name}=PATH"
                self.missing[name] = f"it will be downloaded, or {remedy}" if is_open else remedy
                if not (is_open and self._may_download):
                    return _Absent(f"{name} is not on this machine; {self.missing[name]}")
            return load_dataset(name, path, **options)
        except MissingDataError as error:
            return UserError(str(MissingDataError(*error.parts, f"--data={name}=PATH")))
        except UserError as error:
            return error


def _require_own_parts(setup: Setup, earlier: Sequence[registry.Entry]) -> None:
    """Refuses a config that needs parts which only another config file has registered.

    A run loads its own config file only, and loading that again renews what it registers.
    """
    for entry in registry.used_by(setup.config):
        if any(entry is old for old in earlier) and not registry.is_imported(entry):
            raise UserError(
                f"{entry.cls.__name__} is registered by {entry.file}, which this run does not "
                "load; import that file in a config file of your own"
            )
