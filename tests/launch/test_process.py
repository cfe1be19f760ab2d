"""The command's process: signals, its settings, and an installed wheel."""

import json
import os
import signal
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import jax
import numpy as np
import pytest
from jax._src import hardware_utils, xla_bridge

from ocl_jax import cli
from ocl_jax.training import signals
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
    del results["seconds"], results["peak_bytes"], results["checksum"]
    return results, _read(folder / "checkpoints" / str(latest(folder)))[0]


def latest(folder):
    return max(
        (
            int(p.name)
            for p in folder.glob("checkpoints/*")
            if p.name.isdecimal() and not p.with_suffix(".unfinished").exists()
        ),
        default=-1,
    )


@pytest.mark.slow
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


@pytest.mark.slow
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


def test_only_the_first_ctrl_c_is_deferred():
    with signals.deferred() as received:
        signal.raise_signal(signal.SIGINT)
        assert received == [signal.SIGINT]
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)


def test_a_schedulers_warning_stops_a_run_unless_the_program_handles_it():
    handled = []
    before = signal.signal(signal.SIGUSR1, lambda number, _: handled.append(number))
    with signals.deferred() as received:
        signal.raise_signal(signal.SIGUSR1)
        signal.raise_signal(signal.SIGUSR2)
    signal.signal(signal.SIGUSR1, before)
    assert (handled, received) == ([signal.SIGUSR1], [signal.SIGUSR2])


@pytest.fixture
def prepare(monkeypatch):
    """Calls `process.prepare` in a given environment. Returns that, and whether it set malloc."""
    tuned = []
    monkeypatch.setattr(cli.process, "keep_freed_memory", lambda: tuned.append(True))
    for name in ("_cache_compilations", "_show_own_messages_only"):
        monkeypatch.setattr(cli.process, name, lambda: None)

    def prepare(**variables):
        with monkeypatch.context() as patch:
            patch.setattr(os, "environ", variables)
            cli.process.prepare()
        return variables, bool(tuned)

    return prepare


@pytest.mark.parametrize(
    ("platforms", "has_card", "tuned"),
    [("cpu", True, True), ("cuda", False, False), ("", True, False), ("", False, True)],
)
def test_the_allocator_is_set_only_for_the_cpu(
    platforms, has_card, tuned, prepare, monkeypatch, tmp_path
):
    monkeypatch.setattr(cli.process.importlib.util, "find_spec", lambda name: name == "jax_plugins")
    driver = tmp_path if has_card else tmp_path / "absent"
    monkeypatch.setattr(cli.process, "_ACCELERATOR_FILES", [driver])
    assert prepare(JAX_PLATFORMS=platforms)[1] == tuned


@pytest.mark.parametrize("chosen", [None, "5"])
def test_quick_compilations_are_cached_too_unless_the_user_chose(monkeypatch, chosen):
    name, settings = "jax_persistent_cache_min_compile_time_secs", {}
    with monkeypatch.context() as patch:
        patch.setattr(jax.config, "update", settings.__setitem__)
        patch.setattr(os, "environ", {name.upper(): chosen} if chosen else {})
        cli.process._cache_compilations()
    assert settings.get(name) == (None if chosen else 0.1)


def test_only_a_compile_cache_in_a_bucket_may_search_for_credentials(prepare):
    assert prepare(JAX_COMPILATION_CACHE_DIR="/cache")[0]["NO_GCE_CHECK"] == "true"
    assert "NO_GCE_CHECK" not in prepare(JAX_COMPILATION_CACHE_DIR="gs://")[0]


@pytest.fixture
def main(monkeypatch, tmp_path, capsys):
    """Runs a command that must fail, and returns its one line."""
    monkeypatch.setattr(cli.process, "prepare", lambda: None)
    monkeypatch.chdir(tmp_path)

    def main(*arguments):
        assert cli.main(arguments) == 1
        return capsys.readouterr().err.splitlines()[-1]

    return main


@pytest.mark.parametrize("verb", ["train", "evaluate"])
def test_without_a_visible_gpu_the_cause_is_named(verb, main, monkeypatch):
    for name, value in {"_backends": {}, "_default_backend": None}.items():
        monkeypatch.setattr(xla_bridge, name, value)
    monkeypatch.setattr(xla_bridge, "_plugins_registered", True)
    monkeypatch.setattr(hardware_utils, "has_visible_nvidia_gpu", lambda: False)
    monkeypatch.setattr(jax, "local_devices", xla_bridge.backends)  # Past JAX's caches.
    monkeypatch.setattr("ocl_jax.training.rescoring.rescore", lambda *_, **__: jax.local_devices())
    monkeypatch.setenv("JAX_PLATFORMS", "cuda")
    jax.config.update("jax_platforms", "cuda")
    try:
        line = main(verb, TINY[0] if verb == "train" else "run")
    finally:
        jax.config.update("jax_platforms", "cpu")
    assert "JAX_PLATFORMS is cuda, but no NVIDIA GPU is visible" in line


@pytest.mark.parametrize(
    "arguments",
    [
        ["train", TINY[0], "--workdir=loop"],
        ["sweep", TINY[0], "--workdir=loop/runs"],
        ["evaluate", "loop"],
        [
            "report",
            str(ROOT / "results" / "openacl/table1/cifar-100-50-labels-er"),
            "--out=loop/table.csv",
        ],
    ],
)
def test_a_loop_of_links_is_named(arguments, main):
    Path("loop").symlink_to("loop")
    assert "loop" in main(*arguments)


def test_a_loop_of_links_is_named_by_any_verb_that_resolves_it(main, monkeypatch):
    Path("loop").symlink_to("loop")
    monkeypatch.setattr("ocl_jax.cli.evaluate.main", lambda _: Path("loop").resolve().stat())
    assert "Too many levels of symbolic links" in main("evaluate")


@pytest.mark.parametrize("library", [np, jax.numpy])
def test_memory_that_runs_out_is_named(library, main, monkeypatch):
    monkeypatch.setattr(
        "ocl_jax.cli.evaluate.main", lambda _: float(library.ones([2**25] * 2)[0, 0])
    )
    assert "there is not enough memory" in main("evaluate")


def test_reads_that_outlive_a_failed_one_print_no_traceback():
    script = """if True:
        import asyncio, weakref, ocl_jax.cli.process
        ocl_jax.cli.process.prepare()
        (loop := asyncio.new_event_loop()).close()
        for late in (lambda _: loop.call_soon_threadsafe(print), lambda _: 1 / 0):
            watched = weakref.ref(set(), late)
    """
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert "ZeroDivisionError" in printed and "Event loop is closed" not in printed


def test_a_closed_pipe_needs_no_sigpipe(monkeypatch):
    def closed(*_):
        raise BrokenPipeError

    monkeypatch.delattr(signal, "SIGPIPE")
    monkeypatch.setattr(cli, "print", closed, raising=False)
    with monkeypatch.context() as patch:
        patch.setattr(os, "dup2", lambda opened, _: os.close(opened))
        assert cli.main(["--version"]) == 141


def test_training_imports_no_slow_library_that_a_run_may_not_need():
    slow = "{'scipy.linalg', 'scipy.special', 'matplotlib', 'pyarrow'}"
    program = f"import sys, ocl_jax.cli.train; print(*{slow} & sys.modules.keys())"
    done = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=True
    )
    assert done.stdout.split() == []
