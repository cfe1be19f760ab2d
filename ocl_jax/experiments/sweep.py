"""Runs a study: its tuning first, and then each cell with each seed."""

import collections
import dataclasses
import logging
import shlex
from collections.abc import Callable, Iterator, Sequence

from ocl_jax._text import printable
from ocl_jax.experiments.collect import Group, collect
from ocl_jax.experiments.jobs import Job, Planner
from ocl_jax.experiments.local import Killed, Outcome
from ocl_jax.experiments.study import Study
from ocl_jax.experiments.tuning import Tuning

Executor = Callable[[Sequence[Job]], Iterator[Outcome]]

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Sweep:
    """What to run, and how."""

    study: Study
    seeds: Sequence[int]
    tuning: Tuning | None
    planner: Planner

    def run(self, execute: Executor) -> tuple[list[Group], list[str]]:
        """Runs what has not finished. Returns the results, and a line for each failure."""
        groups: list[Group] = []
        failures: list[str] = []
        study = self.study
        if self.tuning:
            trials = self.planner.jobs(self.tuning.as_study(), self.tuning.seeds)
            groups, failed = _finish(trials, execute, _is_decided)
            failures = _in_words(failed)
            # A kill says nothing against a trial's settings.
            if any(isinstance(failure, Killed) for failure in failed.values()):
                return groups, [*failures, "the tuning is undecided, since a trial was killed"]
            study, undecided = self.tuning.winners(groups)
            failures += [f"{cell}: not run, as no trial finished" for cell in undecided]
        results, failed = _finish(self.planner.jobs(study, self.seeds), execute, Job.is_finished)
        return groups + results, failures + _in_words(failed)

    def preview(self) -> tuple[str, int]:
        """Each run with its state and its command, the missing data, and how many are refused."""
        study, jobs, later = self.study, [], 0
        if self.tuning:
            jobs = self.planner.jobs(self.tuning.as_study(), self.tuning.seeds)
            if all(job.folder and _is_decided(job) for job in jobs):
                study, _ = self.tuning.winners(_results(jobs))
            else:
                study, later = Study(()), len(study.cells) * len(self.seeds)
        jobs += self.planner.jobs(study, self.seeds)
        states, lines = [self._state(job) for job in jobs], []
        for job, state in zip(jobs, states, strict=True):
            lines += [
                f"{state:<9} {job.label}",
                f"{'':<9} ocl-jax train {shlex.join(job.arguments)}",
            ]
            lines += [f"{'':<9} {job.obstacle}"] if state == "refused" else []
        counts = ", ".join(f"{n} {state}" for state, n in collections.Counter(states).items())
        more = f" Up to {later} follow the tuning." if later else ""
        lines += ["", f"Runs: {counts or 'none'}.{more}"]
        lines += [f"Missing data: {name}; {how}." for name, how in self.planner.missing.items()]
        return "\n".join(map(printable, lines)), states.count("refused")

    def _state(self, job: Job) -> str:
        if job.folder is None:
            return "no data" if job.lacks_data else "refused"
        if job.has_diverged():
            return "diverged"
        return "finished" if job.is_finished() else "begun" if job.folder.exists() else "new"


def _is_decided(trial: Job) -> bool:
    """Returns whether a trial has finished or diverged, as a rate that is too high should."""
    return trial.is_finished() or trial.has_diverged()


def _finish(
    jobs: Sequence[Job], execute: Executor, is_done: Callable[[Job], bool]
) -> tuple[list[Group], dict[Job, str]]:
    failures = {job: job.obstacle for job in jobs if job.obstacle}
    possible = [job for job in jobs if not job.obstacle]
    left = [job for job in possible if not is_done(job)]
    rest = f", {len(failures)} not possible" if failures else ""
    _log.info("Runs: %d to do, %d finished before%s.", len(left), len(possible) - len(left), rest)
    for number, (job, failure) in enumerate(execute(left) if left else (), 1):
        if failure and not is_done(job):
            failures[job] = failure
        outcome = f"FAILED: {failure}" if job in failures else failure or "done"
        _log.info("[%d/%d] %s", number, len(left), printable(f"{job.label}: {outcome}"))
    return _results(possible), failures


def _in_words(failures: dict[Job, str]) -> list[str]:
    return [
        f"{job.label}: {failure}"
        + ("" if job.obstacle else f" (its command and its output are in {job.log})")
        for job, failure in failures.items()
    ]


def _results(jobs: Sequence[Job]) -> list[Group]:
    return collect(job.place for job in jobs if _is_decided(job))[0]
