"""Runs jobs on this machine, each in a process of its own, one on each device at a time."""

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

from ocl_jax._files import is_held
from ocl_jax._text import shown
from ocl_jax.errors import UserError
from ocl_jax.experiments.jobs import Job
from ocl_jax.training import signals

_POLL_SECONDS = 0.1
_PROBE = "import jax; print(jax.default_backend(), jax.local_device_count())"
_TPU_PORT = 8476
_log = logging.getLogger(__name__)

Outcome = tuple[Job, str]
"""A job, and why it failed, or nothing."""


@dataclasses.dataclass(frozen=True)
class Slot:
    """Room for one run: variables that hide the other devices, or a share of the CPU's cores."""

    environment: Mapping[str, str] = dataclasses.field(default_factory=dict)
    cores: frozenset[int] = frozenset()


def find_slots(count: int = 0) -> list[Slot]:
    """Asks a process of its own for the devices, since asking takes hold of them."""
    probe = subprocess.run([sys.executable, "-c", _PROBE], capture_output=True, text=True)
    if probe.returncode:
        raise UserError(f"JAX finds no device: {probe.stderr.strip().rpartition(chr(10))[2]}")
    platform, devices = probe.stdout.split()[-2:]
    return slots(platform, int(devices), count)


def slots(platform: str, devices: int, count: int = 0) -> list[Slot]:
    """A slot for each accelerator, or for `count` of them. The CPU has one, or `count`."""
    if platform == "cpu":
        cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
        count = count or 1
        shared = not 1 < count <= len(cores)
        return [Slot(cores=frozenset(() if shared else cores[i::count])) for i in range(count)]
    numbers = range(min(count or devices, devices))
    if platform == "tpu":
        return [Slot(_one_tpu_chip(number)) for number in numbers]
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, numbers))).split(",")
    return [Slot({"CUDA_VISIBLE_DEVICES": visible[number]}) for number in numbers]


def run(jobs: Sequence[Job], room: Sequence[Slot]) -> Iterator[Outcome]:
    """Yields each job as it ends. After SIGTERM or Ctrl-C the runs save, and then it raises."""
    waiting = collections.deque(jobs)
    running: dict[int, tuple[Job, subprocess.Popen[bytes]]] = {}
    with signals.deferred() as received:
        try:
            while (waiting or running) and not received:
                for index, slot in enumerate(room):
                    if index not in running and waiting:
                        job = waiting.popleft()
                        job.place.mkdir(parents=True, exist_ok=True)
                        if job.is_finished():
                            yield job, ""
                        elif is_held(job.place):  # For another sweep, or one that was killed.
                            waiting.append(job)
                        else:
                            running[index] = job, _start(job, slot)
                time.sleep(_POLL_SECONDS)
                for index, (job, process) in list(running.items()):
                    if process.poll() is not None and not received:
                        del running[index]
                        if process.returncode and "another process" in job.last_words():
                            waiting.append(job)
                        else:
                            yield job, _failure(job, process.returncode)
        finally:
            if received and running:
                _log.info("Stopping as soon as the runs have saved.")
            for _, process in running.values():
                process.terminate()
            for _, process in running.values():
                process.wait()
    if received:
        raise signals.Stopped(received[0])


def _start(job: Job, slot: Slot) -> "subprocess.Popen[bytes]":
    command = [sys.executable, "-m", "ocl_jax.main", *job.arguments, f"--workdir={job.place}"]
    environment = {**os.environ, **slot.environment}
    verb = "Continuing" if job.log.exists() else "Starting"
    _log.info("%s", shown(f"{verb} {job.label}; its progress is in {job.log}"))
    with job.log.open("ab") as log, _on_cores(slot.cores):
        log.write(os.fsencode(f"ocl-jax train {shlex.join(command[3:])}\n"))
        log.flush()
        return subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment
        )


@contextlib.contextmanager
def _on_cores(cores: frozenset[int]) -> Iterator[None]:
    """A new process inherits the cores of the thread that starts it."""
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
        return f"killed by {signal.Signals(-status).name}"
    return (job.last_words() or f"exit status {status}") if status else ""


def _one_tpu_chip(number: int) -> dict[str, str]:
    return {
        "TPU_VISIBLE_CHIPS": str(number),
        "TPU_CHIPS_PER_PROCESS_BOUNDS": "1,1,1",
        "TPU_PROCESS_BOUNDS": "1,1,1",
        "TPU_MESH_CONTROLLER_ADDRESS": f"localhost:{_TPU_PORT + number}",
        "TPU_MESH_CONTROLLER_PORT": str(_TPU_PORT + number),
    }
