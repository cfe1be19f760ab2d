"""Real processes on loopback as two hosts, and stand-ins for a cluster."""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
import types

import jax
import numpy as np
import pytest
from absl import flags
from jax._src import compilation_cache, distributed

from ocl_jax import _backend, cli
from ocl_jax.cli import hosts
from ocl_jax.training import run
from ocl_jax.training.checkpoints import _read
from tests.support import QUICK_COMPILER, ROOT, checkpoints_in, documented_commands

TINY = [
    "--config.model.width=4",
    "--config.model.blocks=1",
    "--config.data.first_tasks=2",
    "--config.method.batch_size=9",
    "--config.method.epochs=3",
    "--config.method.learning_rate=0.01",
    "--config.checkpoint_seconds=0",
]
# On a TPU pod, `jax.process_index()` follows the chips' places and not `--process_id`.
AS_ON_A_POD = """
import runpy, jax
from jax._src.distributed import global_state

def initialize(real=jax.distributed.initialize, **settings):
    real(**settings)
    global_state.process_id ^= 1
    jax.devices()
    global_state.process_id ^= 1
    assert jax.process_index() != global_state.process_id

jax.distributed.initialize = initialize
runpy.run_module("ocl_jax.main", run_name="__main__")
"""


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return f"127.0.0.1:{server.getsockname()[1]}"


@pytest.fixture
def start(tmp_path):
    """Starts the docs' processes, each in a folder of its own, as on hosts that share no disk."""
    started = []

    def start(pod=False):
        """The processes in the order of their `jax.process_index()`."""
        address = free_address()
        commands = sorted(documented_commands("docs/devices.md"), reverse=pod)
        program = ["-c", AS_ON_A_POD] if pod else ["-m", "ocl_jax.main"]
        for i, (_, *words) in enumerate(commands):
            (home := tmp_path / str(i)).mkdir(exist_ok=True)
            options = [
                *(w.replace("127.0.0.1:8476", address) for w in words),
                *TINY,
                "--workdir=run",
            ]
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
            environment = os.environ | QUICK_COMPILER | {"PYTHONPATH": str(ROOT)}
            command = [sys.executable, *program, *options]
            started.append(subprocess.Popen(command, env=environment, cwd=home, **pipes))
        return started[-2:]

    yield start
    for process in started:
        process.kill()
        process.communicate()


def wait_for_checkpoints(folder, count, processes):
    def latest():
        return max((int(path.name) for path in checkpoints_in(folder)), default=-1)

    goal = latest() + count
    while latest() < goal:
        for process in processes:
            assert process.poll() is None, process.communicate()
        time.sleep(0.005)


@pytest.mark.slow
def test_two_hosts_train_are_stopped_and_killed_and_end_like_one(start, tmp_path):
    folder = tmp_path / "0/run"

    def saved():
        return _read(checkpoints_in(folder)[-1])[0]

    pair = start()
    wait_for_checkpoints(folder, 3, pair)
    pair[1].send_signal(signal.SIGTERM)
    for process in pair:
        assert process.communicate(timeout=120)[1].endswith("the same command continues the run\n")
        assert process.returncode == 143
    stopped_at = saved()["step"]
    assert stopped_at > 0

    pair = start()
    wait_for_checkpoints(folder, 2, pair)
    pair[1].kill()
    errors = pair[0].communicate(timeout=120)[1]
    assert f"Continuing from step {stopped_at}." in errors
    assert "process 0 lost contact with another" in errors and "Traceback" not in errors
    assert pair[0].returncode == 1
    killed_at = saved()["step"]
    assert killed_at > stopped_at

    pair = start(pod=True)
    wait_for_checkpoints(folder, 2, pair)
    for process in pair:
        process.kill()
    assert f"Continuing from step {killed_at}." in pair[0].communicate()[1]
    assert saved()["step"] > killed_at
    killed_at = saved()["step"]

    pair = start(pod=True)
    (table, errors), (silence, _) = (process.communicate(timeout=300) for process in pair)
    assert [process.returncode for process in pair] == [0, 0], errors
    assert f"Continuing from step {killed_at}." in errors
    assert "Final accuracy" in table and "Final accuracy" not in silence
    results = json.loads((folder / "results.json").read_text())
    assert results["device"]["hosts"] == 2
    assert not list((tmp_path / "1").iterdir())
    assert not list(folder.glob("checkpoints/*.damaged"))

    run(results["config"], tmp_path / "alone", progress=False)
    expected = _read(checkpoints_in(tmp_path / "alone")[-1])[0]
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=2e-3), saved(), expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--coordinator=127.0.0.1:1 --num_processes=2", "give either all of"),
        ("--coordinator=127.0.0.1 --num_processes=2 --process_id=0", "must be HOST:PORT"),
        ("--coordinator=127.0.0.1:1 --num_processes=2 --process_id=2", "must be below 2"),
        ("--coordinator=TAKEN --num_processes=2 --process_id=0", "cannot listen at .* in use"),
    ],
)
def test_bad_flags_are_refused_before_anything_connects(options, message, capsys, monkeypatch):
    monkeypatch.setattr(cli.process, "prepare", lambda: None)
    monkeypatch.setattr(jax.distributed, "initialize", lambda **_: pytest.fail("it connected"))
    with socket.create_server(("127.0.0.1", 0)) as server:
        options = options.replace("TAKEN", f"127.0.0.1:{server.getsockname()[1]}")
        assert cli.main(["train", "--config=configs/online.py", *options.split()]) == 1
    assert re.search(message, capsys.readouterr().err)


@pytest.fixture
def join(monkeypatch):
    """Enters `hosts.joined` with JAX's own set-up, up to where it would listen or connect."""
    seen = types.SimpleNamespace(listening=None, settings={})

    def serve(address, *_, **__):
        seen.listening = address

    client = types.SimpleNamespace(connect=lambda: None)
    runtime = types.SimpleNamespace(
        get_distributed_runtime_service=serve,
        get_distributed_runtime_client=lambda *_, **__: client,
    )
    monkeypatch.setattr(distributed, "_jax", runtime)
    monkeypatch.setattr(distributed.State, "initialize_preemption_sync_manager", lambda _: None)
    monkeypatch.setattr(jax.distributed, "initialize", distributed.State().initialize)
    monkeypatch.setattr(distributed.config, "update", seen.settings.__setitem__)
    monkeypatch.setattr(os, "_exit", sys.exit)
    monkeypatch.setenv("TPU_SKIP_MDS_QUERY", "1")

    @contextlib.contextmanager
    def join(options):
        hosts.define_flags(values := flags.FlagValues())
        values(["train", *options.split()])
        with hosts.joined(values):
            yield seen

    return join


SECOND = "--coordinator=127.0.0.1:1 --num_processes=2 --process_id=1"


@pytest.mark.parametrize("options", ["--distributed", SECOND])
@pytest.mark.parametrize(
    ("tasks", "variables", "own"),
    [
        ("1(x2)", {"SLURM_LOCALID": "0"}, "all"),
        ("2(x2)", {}, "2,3"),
        ("1,4(x2),2", {}, "1"),
        ("2(x2)", {"SLURM_GPUS_PER_TASK": "4"}, "all"),  # Slurm has hidden the others.
        ("2(x2)", {"SLURM_GPUS_PER_TASK": "2", "SLURM_GPU_BIND": "none"}, "2,3"),
        ("2(x2)", {"CUDA_VISIBLE_DEVICES": "3"}, "all"),
        ("2(x2)", {"JAX_LOCAL_DEVICE_IDS": "0,3"}, "0,3"),
    ],
)
def test_slurms_tasks_divide_their_nodes_gpus(options, tasks, variables, own, join, monkeypatch):
    step = {"JOB_ID": "7", "STEP_NODELIST": "localhost", "NTASKS": "4", "PROCID": "3"}
    step |= {"NODEID": "1", "LOCALID": "1", "STEP_TASKS_PER_NODE": tasks}
    usual = {f"SLURM_{name}": value for name, value in step.items()}
    for name, value in (usual | {"CUDA_VISIBLE_DEVICES": "4,5,6,7"} | variables).items():
        monkeypatch.setenv(name, value)
    with join(options) as seen:
        assert seen.settings.get("jax_cuda_visible_devices", "all") == own


@pytest.mark.parametrize(
    ("host", "resolved", "listening"),
    [
        ("node1", "127.0.1.1", "[::]"),
        ("node1", "192.0.2.1", "node1"),
        ("localhost", "127.0.0.1", "localhost"),
        ("127.0.0.1", "127.0.0.1", "127.0.0.1"),
    ],
)
def test_the_coordinator_listens_where_others_reach_it(
    host, resolved, listening, join, monkeypatch
):
    answer = [(socket.AF_INET, socket.SOCK_STREAM, 6, "", (resolved, 8476))]
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: answer)
    monkeypatch.setattr(socket, "create_server", lambda *_, **__: socket.socket())
    with join(f"--coordinator={host}:8476 --num_processes=2 --process_id=0") as seen:
        assert seen.listening == f"{listening}:8476"


@pytest.mark.parametrize(("platform", "cached"), [("gpu", False), ("tpu", True)])
def test_no_gpu_host_skips_a_compilation_that_the_others_share(
    platform, cached, join, monkeypatch, tmp_path
):
    device = types.SimpleNamespace(platform=platform)
    monkeypatch.setattr(_backend, "local_devices", lambda: [device])
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    before = jax.config.jax_compilation_cache_dir
    jax.config.update("jax_compilation_cache_dir", str(tmp_path))
    compilation_cache.reset_cache()
    try:
        with join(SECOND):
            assert (compilation_cache._get_cache(jax.devices()[0].client) is not None) == cached
    finally:
        jax.config.update("jax_compilation_cache_dir", before)
        compilation_cache.reset_cache()


@pytest.mark.parametrize(
    ("cause", "lost"),
    [
        ("unhandled cuda error.\nLast NCCL warning(error) log entry 'out of memory'", False),
        ("remote process exited or there was a network error", True),
    ],
)
def test_an_nccl_error_is_shown_with_its_cause(cause, lost, join, capsys):
    with pytest.raises(SystemExit), join(SECOND):
        raise jax.errors.JaxRuntimeError(f"INTERNAL: NCCL operation ncclGroupEnd() failed: {cause}")
    line = capsys.readouterr().err.splitlines()[-1]
    assert cause.replace("\n", " ") in line
    assert ("lost contact" in line) == lost
