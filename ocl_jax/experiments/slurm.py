"""Runs jobs as Slurm arrays, through submitit."""

import hashlib
import math
import os
import re
import shutil
import signal
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import submitit

from ocl_jax.data.cache import cache_dir
from ocl_jax.errors import UserError
from ocl_jax.experiments import local
from ocl_jax.experiments.jobs import Job
from ocl_jax.training import signals

_LONGEST_ARRAY = 1000  # Slurm's default limit.
_DEFAULT_MINUTES = 24 * 60
_MOST_TIMEOUTS = 100
_POLL_SECONDS = 1.0


class _Task(submitit.helpers.Checkpointable):
    """A run's command, which submitit requeues when it is pre-empted or out of time."""

    def __call__(self, job: Job) -> str:
        warning = signal.Signals[f"SIG{submitit.JobEnvironment.USR_SIG}"]
        try:
            # On its own, submitit would requeue at its warning before the run has saved.
            ((_, failure),) = local.run([job], [local.Slot()], warning)
        except signals.Stopped as stop:
            environment = submitit.JobEnvironment()
            on_slurm = environment.cluster == "slurm"
            if _is_running(environment.job_id) if on_slurm else stop.number == warning:
                signal.raise_signal(warning)  # Now submitit requeues the task, and exits.
            raise
        return failure


def _is_running(job_id: str) -> bool:
    """Returns whether a job still runs, as after the SIGTERM that begins a grace time.

    In any other state Slurm has requeued the job itself, or somebody has cancelled it.
    """
    state = subprocess.run(["squeue", "-h", "-j", job_id, "-o", "%T"], capture_output=True)
    return state.stdout.strip() == b"RUNNING"


def folder_for(workdir: Path) -> Path:
    """Where a sweep keeps its scripts and logs: in the cache, if Slurm would misread the path."""
    path = str(workdir.absolute())
    # Slurm and submitit expand %, and a batch script has no way to quote a line break.
    if path.isprintable() and not set(path) & set("%\\'\"#"):
        return workdir / ".slurm"
    return cache_dir() / "slurm" / hashlib.sha256(os.fsencode(path)).hexdigest()[:16]


def minutes(limit: str) -> int | None:
    """A time limit in any of sbatch's notations, or None for no limit and for anything else.

    >>> [minutes(t) for t in ("90", "1:30", "4:00:00", "1-2", "1-0:30", "1-0:0:1", "0", "infinite")]
    [90, 2, 240, 1560, 1470, 1441, None, None]
    """
    if not re.fullmatch(r"(\d+-)?\d+(:\d+){0,2}", limit):
        return None
    days, _, clock = limit.rpartition("-")
    fields = clock.split(":")
    units = (3600, 60, 1) if days or len(fields) == 3 else (60, 1)
    seconds = sum(int(field) * unit for field, unit in zip(fields, units, strict=False))
    return int(days or 0) * 24 * 60 + math.ceil(seconds / 60) or None


def run(
    jobs: Sequence[Job],
    folder: Path,
    options: Mapping[str, str],
    at_once: int = 0,
    cluster: str = "slurm",
) -> Iterator[local.Outcome]:
    """Yields each job as it ends. SIGTERM or Ctrl-C cancels the others.

    Args:
        jobs: What to run.
        folder: For submitit's scripts and logs.
        options: Options of `sbatch`, without their dashes. An empty value is a bare flag.
        at_once: The most jobs that run at a time; 0 for submitit's default.
        cluster: `slurm`, or `local` for submitit's imitation of it.
    """
    if cluster == "slurm" and not shutil.which("sbatch"):
        raise UserError("--slurm needs the program sbatch, which is not on the PATH")
    executor = submitit.AutoExecutor(folder, cluster, slurm_max_num_timeout=_MOST_TIMEOUTS)
    parameters = {name.replace("-", "_"): value or True for name, value in options.items()}
    if "no_requeue" not in parameters:
        parameters["requeue"] = True  # A cluster's default may be otherwise.
    executor.update_parameters(
        name="ocl_jax",
        # By this submitit tells a timeout, which it counts, from a pre-emption.
        timeout_min=minutes(options.get("time", "")) or _DEFAULT_MINUTES,
        slurm_additional_parameters=parameters,
        **({"slurm_array_parallelism": at_once} if at_once else {}),
    )
    submitted: dict[Job, Any] = {}
    with signals.deferred() as received:
        try:
            for start in range(0, len(jobs), _LONGEST_ARRAY):
                part = jobs[start : start + _LONGEST_ARRAY]
                submitted |= zip(part, _submit(executor, part), strict=True)
            while submitted and not received:
                time.sleep(_POLL_SECONDS)
                for job in [job for job, handle in submitted.items() if handle.done()]:
                    yield job, _failure(job, submitted.pop(job))
        finally:
            for handle in submitted.values():
                handle.cancel(check=False)
    if received:
        raise signals.Stopped(received[0])


def _submit(executor: Any, jobs: Sequence[Job]) -> list[Any]:
    try:
        return executor.map_array(_Task(), jobs)
    except submitit.core.utils.FailedJobError as error:
        raise UserError(f"Slurm refused the array: {' '.join(str(error).split())}") from error


def _failure(job: Job, handle: Any) -> str:
    if job.is_finished():
        return ""
    try:
        return handle.result()
    except submitit.core.utils.UncompletedJobError as error:
        if "timed-out too many times" in str(error):  # Only its text survives the job.
            return f"job {handle.job_id} ran out of time too often; give a longer --slurm=time="
        return f"job {handle.job_id} ended as {handle.state}; see {handle.paths.stderr}"
