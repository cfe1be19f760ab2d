"""Runs jobs on this machine, each in a process of its own, by default one on each device."""

import collections
import contextlib
import dataclasses
import logging
import os
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import filelock

from ocl_jax._files import is_locked
from ocl_jax._text import printable
from ocl_jax.errors import UserError
from ocl_jax.experiments.jobs import Job
from ocl_jax.training import signals

_POLL_SECONDS = 0.1
_PROBE = """
import jax
from ocl_jax import _backend, errors
try:
    print(_backend.count_chips(), jax.default_backend())
except errors.UserError as error:
    raise SystemExit(str(error))
"""
_TPU_PORT = 8476
_log = logging.getLogger(__name__)

Outcome = tuple[Job, str]
"""A job, and why it failed, or nothing."""


class Killed(str):
    """Why a job failed, if it was killed outright."""


@dataclasses.dataclass(frozen=True)
class Slot:
    """Room for one run: variables that hide the other devices, or a share of the CPU's cores."""

    environment: Mapping[str, str] = dataclasses.field(default_factory=dict)
    cores: frozenset[int] = frozenset()


class _Running(NamedTuple):
    job: Job
    turn: filelock.BaseFileLock
    process: "subprocess.Popen[bytes]"


def find_slots(count: int = 0) -> list[Slot]:
    """Asks a process of its own for the devices, since asking takes hold of them."""
    probe = subprocess.run([sys.executable, "-c", _PROBE], capture_output=True, text=True)
    if probe.returncode:
        raise UserError(f"no run can start: {probe.stderr.strip().rpartition(chr(10))[2]}")
    devices, platform = probe.stdout.split()[-2:]
    return slots(platform, int(devices), count)


def slots(platform: str, devices: int, count: int = 0) -> list[Slot]:
    """Returns `count` slots, or one for each card or chip, or one for the CPU.

    TPU chips cannot be shared.
    """
    if platform == "cpu":
        cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
        count = count or 1
        shared = not 1 < count <= len(cores)
        return [Slot(cores=frozenset(() if shared else cores[i::count])) for i in range(count)]
    count = count or devices
    if platform == "tpu":
        return [Slot(_one_tpu_chip(number)) for number in range(min(count, devices))]
    cards = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(devices)))).split(",")
    # JAX would take three quarters of a card's memory for the first run.
    sharing = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"} if count > devices else {}
    return [Slot({"CUDA_VISIBLE_DEVICES": cards[i % devices], **sharing}) for i in range(count)]


def run(jobs: Sequence[Job], room: Sequence[Slot], *stop_signals: int) -> Iterator[Outcome]:
    """Yields each job as it ends. After a signal to stop, the runs save, and then it raises.

    Args:
        jobs: What to run.
        room: The slots, each of which holds one run at a time.
        *stop_signals: Any beyond those of `signals.deferred`.
    """
    waiting = collections.deque(jobs)
    running: dict[int, _Running] = {}
    with signals.deferred(*stop_signals) as received:
        try:
            while (waiting or running) and not received:
                for index, slot in enumerate(room):
                    if index not in running and waiting:
                        job = waiting.popleft()
                        if job.is_finished():
                            yield job, ""
                        elif turn := _take_turn(job):
                            running[index] = _Running(job, turn, _start(job, slot))
                        else:
                            waiting.append(job)
                time.sleep(_POLL_SECONDS)
                for index, (job, turn, process) in list(running.items()):
                    if process.poll() is not None and not received:
                        del running[index]
                        failure = "" if job.is_finished() else _failure(job, process.returncode)
                        # A training command, or the run of a killed sweep, may have come first.
                        is_taken = bool(failure) and is_locked(job.place)
                        turn.release()
                        if is_taken:
                            waiting.append(job)
                        else:
                            yield job, failure
        finally:
            if received and running:
                _log.info("Stopping as soon as the runs have saved.")
            for _, _, process in running.values():
                process.terminate()
            for _, turn, process in running.values():
                process.wait()
                turn.release()
    if received:
        raise signals.Stopped(received[0])


def _take_turn(job: Job) -> filelock.BaseFileLock | None:
    """A lock that keeps other sweeps off a job, or None if one of them or a run has the job.

    The run's own lock comes seconds too late for that, once its process has loaded its data.
    """
    job.place.mkdir(parents=True, exist_ok=True)
    turn = filelock.FileLock(job.place / ".sweep.lock", timeout=0)
    try:
        turn.acquire()
    except filelock.Timeout:
        return None
    if is_locked(job.place):
        turn.release()
        return None
    return turn


def _start(job: Job, slot: Slot) -> "subprocess.Popen[bytes]":
    place = job.place.absolute() if str(job.place).startswith("~") else job.place  # Not a home.
    command = [sys.executable, "-m", "ocl_jax.main", *job.arguments, f"--workdir={place}"]
    environment = {**os.environ, **slot.environment}
    verb = "Continuing" if job.log.exists() else "Starting"
    _log.info("%s", printable(f"{verb} {job.label}; its progress is in {job.log}"))
    with job.log.open("ab") as log, _on_cores(slot.cores):
        log.write(os.fsencode(f"ocl-jax train {shlex.join(command[3:])}\n"))
        log.flush()
        return subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment
        )


@contextlib.contextmanager
def _on_cores(cores: frozenset[int]) -> Iterator[None]:
    """Confines this thread to some cores for a while, so that a new process inherits them."""
    if not cores:
        yield
        return
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cores)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


def _failure(job: Job, status: int) -> str:
    if status < 0:
        name = signal.Signals(-status).name
        return (Killed if name == "SIGKILL" else str)(f"killed by {name}")
    return (job.last_words() or f"exit status {status}") if status else ""


def _one_tpu_chip(number: int) -> dict[str, str]:
    return {
        "TPU_VISIBLE_CHIPS": str(number),
        "TPU_CHIPS_PER_PROCESS_BOUNDS": "1,1,1",
        "TPU_PROCESS_BOUNDS": "1,1,1",
        "TPU_MESH_CONTROLLER_ADDRESS": f"localhost:{_TPU_PORT + number}",
        "TPU_MESH_CONTROLLER_PORT": str(_TPU_PORT + number),
    }
