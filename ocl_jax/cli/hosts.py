"""Joins the processes of a run on several hosts, and ends one that cannot go on."""

import contextlib
import logging
import os
import re
import socket
import sys
import traceback
from collections.abc import Iterator
from typing import Any

import jax
from absl import flags

from ocl_jax.errors import UserError, describe
from ocl_jax.training.signals import Stopped

_EXPLICIT = ("coordinator", "num_processes", "process_id")
_HEARTBEAT_SECONDS = 30
_LOST = re.compile(r"\b(gloo|nccl)", re.IGNORECASE)


def define_flags(values: flags.FlagValues) -> None:
    """Adds the flags that `joined` reads."""
    flags.DEFINE_string("coordinator", None, "Where process 0 listens.", flag_values=values)
    flags.DEFINE_integer("num_processes", None, "How many there are.", 1, flag_values=values)
    flags.DEFINE_integer("process_id", None, "Which this one is.", 0, flag_values=values)
    flags.DEFINE_bool("distributed", False, "Let JAX find those.", flag_values=values)


@contextlib.contextmanager
def joined(values: flags.FlagValues) -> Iterator[int]:
    """Connects to the other processes, if the flags name any, and yields this one's number."""
    settings = _settings(values)
    if settings is None:
        yield 0
        return
    # JAX would otherwise take SIGTERM for itself.
    jax.config.update("jax_enable_preemption_service", False)
    try:
        jax.distributed.initialize(**settings, heartbeat_timeout_seconds=_HEARTBEAT_SECONDS)
    except (ValueError, RuntimeError) as error:
        raise UserError(f"cannot join the other processes: {describe(error)}") from error
    try:
        yield jax.process_index()
    except Stopped:  # All have stopped together.
        raise
    except BaseException as error:
        _report(error, jax.process_index())
        # An orderly exit would wait for the others, while they wait for this one.
        os._exit(1)


def _settings(values: flags.FlagValues) -> dict[str, Any] | None:
    given: list[Any] = [values[name].value for name in _EXPLICIT]
    if given == [None] * 3:
        return {} if values.distributed else None
    if None in given or values.distributed:
        raise UserError(
            "give either all of --coordinator, --num_processes and --process_id, or --distributed"
        )
    address, count, number = given
    host, _, port = address.rpartition(":")
    if not (host and port.isdecimal() and 0 < int(port) < 2**16):
        raise UserError(f"--coordinator must be HOST:PORT, not {address!r}")
    if number >= count:
        raise UserError(f"--process_id counts from 0, so it must be below {count}, not {number}")
    if number == 0:
        _check_port(host.strip("[]"), int(port))
    logging.getLogger(__name__).info("Process %d of %d is joining %s.", number, count, address)
    return {
        "coordinator_address": address,
        "coordinator_bind_address": address,
        "num_processes": count,
        "process_id": number,
        "cluster_detection_method": "deactivate",
    }


def _check_port(host: str, port: int) -> None:
    """JAX crashes on an address that it cannot listen at."""
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        socket.create_server(address, family=family).close()
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise UserError(f"process 0 cannot listen at {host}:{port}: {cause}") from error


def _report(error: BaseException, number: int) -> None:
    if isinstance(error, UserError):
        print(f"error in process {number}: {error}", file=sys.stderr)
    elif _LOST.search(str(error)):
        print(
            f"error: process {number} lost contact with another, whose log may say why; "
            "start them all again to continue the run",
            file=sys.stderr,
        )
    elif not isinstance(error, KeyboardInterrupt):
        traceback.print_exception(error)
    sys.stdout.flush()
    sys.stderr.flush()
