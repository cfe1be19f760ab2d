"""Joins the processes of a run on several hosts, and ends one that cannot go on."""

import contextlib
import ipaddress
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
from jax.experimental.compilation_cache import compilation_cache

from ocl_jax import _backend
from ocl_jax.cli import slurm_tasks
from ocl_jax.errors import UserError, describe
from ocl_jax.training.signals import Stopped

_EXPLICIT = ("coordinator", "num_processes", "process_id")
_HEARTBEAT_SECONDS = 30
# XLA raises one type of error for everything, so only its text tells these apart.
_OF_AN_EXCHANGE = re.compile(r"\b(gloo|nccl)", re.IGNORECASE)
_LOST = re.compile(r"\bgloo|remote process exited", re.IGNORECASE)
_log = logging.getLogger(__name__)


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
        _backend.local_devices()
        yield 0
        return
    # JAX would otherwise take SIGTERM for itself.
    jax.config.update("jax_enable_preemption_service", False)
    try:
        jax.distributed.initialize(
            **settings,
            local_device_ids=slurm_tasks.own_gpus(),
            heartbeat_timeout_seconds=_HEARTBEAT_SECONDS,
        )
    except (ValueError, RuntimeError) as error:
        raise UserError(f"cannot join the other processes: {describe(error)}") from error
    number = settings.get("process_id", "?")
    try:
        platform, number = _backend.local_devices()[0].platform, jax.process_index()
        _compile_together(platform)
        yield number
    except Stopped:  # All have stopped together.
        raise
    except BaseException as error:
        _report(error, number)
        # An orderly exit would wait for the others, while they wait for this one.
        os._exit(1)


def _compile_together(platform: str) -> None:
    """Turns off the compile cache of several GPU hosts.

    They divide the tuning of each program's kernels, and each waits a day for the others' shares.
    Only process 0 writes the cache, so unless all read its files it alone would skip its share.
    """
    if platform == "gpu" and jax.process_count() > 1:
        jax.config.update("jax_compilation_cache_dir", None)
        compilation_cache.reset_cache()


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
    listening = _listening_address(host.strip("[]"), int(port)) if number == 0 else address
    _log.info("Process %d of %d is joining %s.", number, count, address)
    return {
        "coordinator_address": address,
        "coordinator_bind_address": listening,
        "num_processes": count,
        "process_id": number,
        "cluster_detection_method": "deactivate",
    }


def _listening_address(host: str, port: int) -> str:
    """Returns where process 0 listens, after trying it, since JAX crashes on a bad address."""
    listening = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        # Debian has a host resolve its own name to 127.0.1.1, where no other host reaches it.
        is_hosts_name = host != address[0] and not host.partition(".")[0].endswith("localhost")
        if is_hosts_name and ipaddress.ip_address(address[0]).is_loopback:
            _log.info("%s is %s here, so process 0 listens at every address.", host, address[0])
            listening, address = f"[::]:{port}", ("", port)
        socket.create_server(address, family=family).close()
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise UserError(f"process 0 cannot listen at {host}:{port}: {cause}") from error
    return listening


def _report(error: BaseException, number: int | str) -> None:
    cause = " ".join(str(error).split())  # NCCL's own words come last.
    if isinstance(error, UserError):
        print(f"error in process {number}: {error}", file=sys.stderr)
    elif _LOST.search(cause):
        print(
            f"error: process {number} lost contact with another, whose log may say why ({cause}); "
            "start them all again to continue the run",
            file=sys.stderr,
        )
    elif _OF_AN_EXCHANGE.search(cause):
        print(f"error in process {number}: {cause}", file=sys.stderr)
    elif not isinstance(error, KeyboardInterrupt):
        traceback.print_exception(error)
    sys.stdout.flush()
    sys.stderr.flush()
