"""The command in real processes: signals, and an installed wheel."""

import json
import os
import signal
import subprocess
import sys
import time
import zipfile

from ocl_jax.training.checkpoints import _read
from tests.support import QUICK_COMPILER, ROOT, same

COMMAND = [sys.executable, "-m", "ocl_jax.main"]
TINY = [
    "--config=configs/online.py:er",
    "--config.model.width=4",
    "--config.model.blocks=1",
    "--config.data.first_tasks=2",
    "--config.method.epochs=6",
    "--config.checkpoint_seconds=0",
]


def outcome(folder):
    results = json.loads((folder / "results.json").read_text())
    del results["seconds"], results["peak_bytes"]
    return results, _read(folder / "checkpoints" / str(latest(folder)))[0]


def latest(folder):
    return max(
        (int(p.name) for p in folder.glob("checkpoints/*") if p.name.isdecimal()), default=-1
    )


def test_signals_and_kills_change_nothing_in_the_result(tmp_path):
    environment = os.environ | QUICK_COMPILER | {"PYTHONPATH": str(ROOT)}

    def start(folder):
        arguments = [*COMMAND, *TINY, f"--workdir={folder}"]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen(arguments, env=environment, cwd=tmp_path, **pipes)

    unbroken = start("unbroken")
    assert "Final accuracy" in unbroken.communicate()[0]
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGKILL):
        before, process = latest(tmp_path / "broken"), start("broken")
        while latest(tmp_path / "broken") == before:
            assert process.poll() is None, process.communicate()
            time.sleep(0.005)
        process.send_signal(number)
        errors = process.communicate()[1]
        assert "Traceback" not in errors
        if number != signal.SIGKILL:
            assert process.returncode == 128 + number
            assert errors.endswith("the same command continues the run\n")
    assert not (tmp_path / "broken/results.json").exists()
    assert "Continuing from step" in start("broken").communicate()[1]
    (results, state), expected = outcome(tmp_path / "broken"), outcome(tmp_path / "unbroken")
    assert results == expected[0]
    assert same(state, expected[1])


def test_the_wheel_runs_the_readmes_first_command_from_an_empty_folder(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path / "site")
    assert (tmp_path / "site/ocl_jax/configs/openacl.py").exists()
    assert (tmp_path / "site/ocl_jax/data/readers/stanford_cars_classes.txt").exists()
    (empty := tmp_path / "empty").mkdir()
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    for config in ("openacl.py", "online.py:single"):
        arguments = [*COMMAND, f"--config=configs/{config}"]
        done = subprocess.run(arguments, cwd=empty, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        assert done.stdout.endswith("cifar100\n")
    openacl, single = (
        json.loads(path.read_text())["metrics"]["acc"]
        for path in sorted(empty.glob("runs/*/results.json"))
    )
    assert openacl > 95
    assert 100 - openacl < (100 - single) / 2  # Under half as many errors.
