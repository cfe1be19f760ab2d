"""A sweep's task under submitit's own signal handling, with stand-ins for Slurm and for the run."""

import os
import signal
import subprocess
import types
from pathlib import Path

import pytest
from submitit.core import job_environment, submission

from ocl_jax.experiments import local, slurm
from ocl_jax.experiments.jobs import Job

STAND_INS = {
    "sbatch": 'cp "$1" script; echo Submitted batch job 7',
    "srun": "",
    "sacct": "",
    "scancel": "",
    "squeue": 'echo "$STATE"',
    # Only a run that has saved may be requeued, as Slurm then kills it.
    "scontrol": '[ "$*" = "requeue 7" ] && rm saved && echo >> requeued',
}
# Slurm signals every process of the step.
RUN = """
trap 'trap "" TERM USR2; sleep 0.05; touch saved; exit 143' TERM USR2
kill -$SIGNAL $PPID $$
"""


@pytest.fixture
def sweep(monkeypatch, tmp_path):
    """Sweeps one job, whose task gets a signal after some minutes each time that it starts."""
    for name, body in STAND_INS.items():
        Path(name).write_text(f"#!/bin/sh\n{body}\n")
        Path(name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    for name, value in {"SLURM_JOB_ID": "7", "SUBMITIT_EXECUTOR": "slurm"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("SUBMITIT_FOLDER", ".slurm")
    monkeypatch.setattr(local, "_start", lambda *_: subprocess.Popen(["bash", "-c", RUN]))
    monkeypatch.setattr(slurm, "_MOST_TIMEOUTS", 2)
    numbers = (signal.SIGTERM, signal.SIGCONT, signal.SIGUSR2)
    handlers = {number: signal.getsignal(number) for number in numbers}

    def sweep(name, state, minutes, starts):
        monkeypatch.setenv("SIGNAL", name)
        monkeypatch.setenv("STATE", state)
        clock = iter(range(0, 10**6, 60 * minutes))
        monkeypatch.setattr(job_environment, "time", types.SimpleNamespace(time=clock.__next__))

        def slurm_starts_the_task(_):
            for _ in range(starts):
                with pytest.raises((SystemExit, KeyboardInterrupt, RuntimeError)):
                    submission.process_job(".slurm")
            if not list(Path(".slurm").glob("*result.pkl")):
                raise TimeoutError("the job is still Slurm's")

        monkeypatch.setattr(slurm, "time", types.SimpleNamespace(sleep=slurm_starts_the_task))
        ((_, failure),) = slurm.run([Job("a", (), Path("a"))], Path(".slurm"), {"time": "4:00:00"})
        return failure

    yield sweep
    for number, handler in handlers.items():
        signal.signal(number, handler)


def requeues():
    return Path("requeued").read_text().count("\n") if Path("requeued").exists() else 0


@pytest.mark.parametrize("name", ["TERM", "USR2"])
def test_a_preempted_task_saves_and_is_requeued_however_often(name, sweep):
    with pytest.raises(TimeoutError):
        sweep(name, "RUNNING", minutes=10, starts=3)
    assert requeues() == 3
    assert "#SBATCH --requeue\n" in Path("script").read_text()


def test_a_cancelled_task_saves_and_is_not_requeued(sweep):
    with pytest.raises(TimeoutError):
        sweep("TERM", "COMPLETING", minutes=10, starts=1)
    assert requeues() == 0
    assert Path("saved").exists()


def test_a_task_that_keeps_running_out_of_its_time_is_given_up(sweep):
    assert "ran out of time too often" in sweep("USR2", "RUNNING", minutes=238, starts=3)
    assert requeues() == 2
    assert "#SBATCH --time=4:00:00\n" in Path("script").read_text()


@pytest.mark.parametrize("name", ["100%j", "a\nb", "a\\b", "a\udcffb", "it's"])
def test_no_path_that_slurm_would_misread_reaches_its_script(name):
    assert name not in str(slurm.folder_for(Path(name)))
    assert slurm.folder_for(Path("my runs [2]")) == Path("my runs [2]/.slurm")
