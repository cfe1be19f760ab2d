"""Runs jobs as Slurm arrays, through submitit."""

import shutil
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import submitit

from ocl_jax.errors import UserError
from ocl_jax.experiments import local
from ocl_jax.experiments.jobs import Job
from ocl_jax.training import signals

_LONGEST_ARRAY = 1000  # Slurm's default limit.
_DEFAULT_MINUTES = 24 * 60
_MOST_REQUEUES = 100
_POLL_SECONDS = 1.0


class _Task(submitit.helpers.Checkpointable):
    """Checkpointable, so that submitit requeues it when it is pre-empted or out of time."""

    def __call__(self, job: Job) -> str:
        ((_, failure),) = local.run([job], [local.Slot()])
        return failure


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
    executor = submitit.AutoExecutor(folder, cluster, slurm_max_num_timeout=_MOST_REQUEUES)
    executor.update_parameters(
        name="ocl_jax",
        timeout_min=_DEFAULT_MINUTES,
        slurm_additional_parameters={k.replace("-", "_"): v or True for k, v in options.items()},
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
        return str(handle.result())
    except submitit.core.utils.UncompletedJobError:
        return f"job {handle.job_id} ended as {handle.state}; see {handle.paths.stderr}"
