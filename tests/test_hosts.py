"""Real processes on loopback, as two hosts."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import time

import jax
import numpy as np
import pytest

from ocl_jax import cli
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


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return f"127.0.0.1:{server.getsockname()[1]}"


@pytest.fixture
def start(tmp_path):
    """Starts the docs' processes, each in a folder of its own, as on hosts that share no disk."""
    started = []

    def start():
        address = free_address()
        for i, (_, *words) in enumerate(sorted(documented_commands("docs/devices.md"))):
            (home := tmp_path / str(i)).mkdir(exist_ok=True)
            flags = [*(w.replace("127.0.0.1:8476", address) for w in words), *TINY, "--workdir=run"]
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
            environment = os.environ | QUICK_COMPILER | {"PYTHONPATH": str(ROOT)}
            command = [sys.executable, "-m", "ocl_jax.main", *flags]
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

    pair = start()
    (table, errors), (silence, _) = (process.communicate(timeout=300) for process in pair)
    assert [process.returncode for process in pair] == [0, 0], errors
    assert f"Continuing from step {killed_at}." in errors
    assert "Final accuracy" in table and "Final accuracy" not in silence
    results = json.loads((folder / "results.json").read_text())
    assert results["device"]["hosts"] == 2
    assert not list((tmp_path / "1").iterdir())

    run(results["config"], tmp_path / "alone", progress=False)
    expected = _read(checkpoints_in(tmp_path / "alone")[-1])[0]
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=2e-3), saved(), expected)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--coordinator=127.0.0.1:1 --num_processes=2", "give either all of"),
        ("--coordinator=127.0.0.1 --num_processes=2 --process_id=0", "must be HOST:PORT"),
        ("--coordinator=127.0.0.1:1 --num_processes=2 --process_id=2", "must be below 2"),
        ("--coordinator=TAKEN --num_processes=2 --process_id=0", "cannot listen at .* in use"),
    ],
)
def test_bad_flags_are_refused_before_anything_connects(flags, message, capsys, monkeypatch):
    monkeypatch.setattr(cli.process, "prepare", lambda: None)
    monkeypatch.setattr(jax.distributed, "initialize", lambda **_: pytest.fail("it connected"))
    with socket.create_server(("127.0.0.1", 0)) as server:
        flags = flags.replace("TAKEN", f"127.0.0.1:{server.getsockname()[1]}")
        assert cli.main(["train", "--config=configs/online.py", *flags.split()]) == 1
    assert re.search(message, capsys.readouterr().err)
