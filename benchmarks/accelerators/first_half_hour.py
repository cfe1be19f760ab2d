"""Measures on a real accelerator what matters most, for as long as it is given.

    python -m benchmarks.accelerators.first_half_hour --data=DIR --out=benchmarks/measured/h100

The first stage gives the headline figures, from data that `pack.py` makes small enough to carry.
Then come every method's first steps, the speed benchmark, whole runs and the papers' tables. It
uses no network, and the same command continues. `--out` names no path of the machine.
"""

import argparse
import contextlib
import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.accelerators import agenda
from benchmarks.accelerators.agenda import Job
from ocl_jax import _files
from ocl_jax._backend import usable_cores
from ocl_jax.errors import UserError, reporting_os_errors

_SECONDS_TO_SAVE = 15
# Absolute, since the jobs run in the work folder.
_SEARCHED = [
    str(Path(p).absolute())
    for p in (agenda.ROOT, *os.getenv("PYTHONPATH", "").split(os.pathsep))
    if p
]
_ENVIRONMENT = {
    "HF_HUB_OFFLINE": "1",
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    "PYTHONPATH": os.pathsep.join(_SEARCHED),
}


class Sitting:
    """One call of the command. `jobs.json` has each job's outcome and output, over all calls."""

    def __init__(self, out: Path, workdir: Path) -> None:
        self.out, self.workdir = out, workdir
        self.stop, self._lock = threading.Event(), threading.Lock()
        self._file = out / "jobs.json"
        try:
            self.records = json.loads(self._file.read_bytes()) if self._file.exists() else {}
            self.outcomes = {title: record["outcome"] for title, record in self.records.items()}
        except (AttributeError, KeyError, TypeError, ValueError):
            raise UserError(f"{self._file} is damaged; delete it, and runs continue") from None

    def attend(self, job: Job) -> None:
        """Runs a job unless it is done, it cannot run here, or the time is up."""
        if self.outcomes.get(job.title) == "done":
            return
        if job.lacks or self.stop.is_set():
            if job.lacks or job.title not in self.outcomes:
                self._record(job, f"skipped: {job.lacks}" if job.lacks else "not reached")
            return
        started, log = time.monotonic(), self.workdir / f"{job.stage}-{job.name}.log"
        status = self._execute(job, log)
        seconds, printed = round(time.monotonic() - started), log.with_suffix(".out").read_text()
        outcome = "done" if not status else "stopped" if self.stop.is_set() else "failed"
        kept = {"printed": printed.splitlines()} if job.prints_result else {}
        self._record(job, outcome, seconds=seconds, **kept)
        # The terminal may be all that is left of a machine, so it gets the cause of a failure too.
        shown = log.read_text(errors="replace")[-1500:] if outcome == "failed" else ""
        shown += printed if job.stage == "headline" else ""
        print(f"{job.title}: {outcome} after {seconds} s\n{shown}".rstrip(), flush=True)

    def _execute(self, job: Job, log: Path) -> int:
        with log.open("a") as errors, log.with_suffix(".out").open("w") as printed:
            process = subprocess.Popen(
                job.command,
                cwd=self.workdir,
                env=os.environ | _ENVIRONMENT | ({"JAX_PLATFORMS": "cpu"} if job.on_cpu else {}),
                stdout=printed,
                stderr=errors,
                start_new_session=True,
            )
        while process.poll() is None and not self.stop.wait(0.2):
            pass
        if process.poll() is None:
            process.terminate()  # A run saves, and a sweep has its runs save.
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_SECONDS_TO_SAVE)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        return process.wait()

    def _record(self, job: Job, outcome: str, **details: object) -> None:
        with self._lock:
            for results in self.workdir.glob("runs/*/results.json"):
                if not (kept := self.out / "runs" / results.parent.name / results.name).exists():
                    _copy(results, kept)
            self.outcomes[job.title] = outcome
            self.records[job.title] = {"outcome": outcome, **details}
            with _files.written_whole(self._file, "w") as stream:
                stream.write(json.dumps(self.records, indent=1) + "\n")


def _copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    with source.open("rb") as original, _files.written_whole(target) as copy:
        shutil.copyfileobj(original, copy)


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--out", type=Path, required=True, help="the folder for the results")
    add("--data", type=Path, help="a folder with cifar100_part, cifar10, cifar100, imagenet32")
    add("--minutes", type=float, default=30, help="the limit, of which 15 s are for saving (30)")
    add("--stages", nargs="+", choices=agenda.STAGES, default=agenda.STAGES, help="(all)")
    add("--workdir", type=Path, default=Path("runs/first_half_hour"), help="for logs and runs")
    add("--jobs", type=int, help="methods whose first steps are checked at once (up to 4)")
    add("--miniature", action="store_true", help="a rehearsal: tiny networks on few images")
    arguments = parser.parse_args()
    if not 60 * arguments.minutes > _SECONDS_TO_SAVE:
        parser.error(f"--minutes must leave more than the {_SECONDS_TO_SAVE} s that saving takes")
    if arguments.jobs is not None and arguments.jobs < 1:
        parser.error("--jobs must be at least 1")
    if arguments.data and not arguments.data.is_dir():
        parser.error(f"--data: there is no folder {arguments.data}")
    return arguments


def main() -> None:
    """Exits with 1 if a job has failed. Running out of time is no failure."""
    arguments = _arguments()
    # A rehearsal must not count as the real thing.
    out, workdir = (
        f / ("miniature" * arguments.miniature) for f in (arguments.out, arguments.workdir)
    )
    for folder in (out, workdir):
        folder.mkdir(parents=True, exist_ok=True)
    sitting = Sitting(out, workdir)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGALRM):
        signal.signal(number, lambda *_: sitting.stop.set())
    data = (arguments.data or workdir / "data").absolute()
    jobs = [job for job in agenda.jobs(data, arguments.miniature) if job.stage in arguments.stages]
    signal.setitimer(signal.ITIMER_REAL, min(60 * arguments.minutes - _SECONDS_TO_SAVE, 1e8))
    at_once = arguments.jobs or min(4, max(1, usable_cores() // 2))
    for stage, group in itertools.groupby(jobs, lambda job: job.stage):
        # The other stages are timed, and have the machine to themselves.
        with ThreadPoolExecutor(at_once if stage == "first_steps" else 1) as pool:
            list(pool.map(sitting.attend, group))
    outcomes = [sitting.outcomes[job.title] for job in jobs]
    for outcome in dict.fromkeys(outcomes):
        print(f"{outcomes.count(outcome)} {outcome}")
    if all(job.lacks for job in jobs):
        raise UserError("none of these stages can run here")
    print(f"The results are in {out}. The same command continues what is not done.")
    sys.exit("failed" in outcomes)


if __name__ == "__main__":
    try:
        with reporting_os_errors("a file"):
            main()
    except UserError as error:
        sys.exit(f"error: {error}")
