"""Several devices give the result of one, and a chunk of steps needs nothing from the host."""

import contextlib
import functools
import os
import re
import signal
import subprocess
import sys

import jax
import numpy as np
import pytest

from ocl_jax.methods import CILQUD, ER, RCILQUD, OpenACL
from ocl_jax.models import ResNet
from ocl_jax.training import chunks, devices, loop, run
from ocl_jax.training.checkpoints import _read
from tests.support import (
    ROOT,
    TINY_RUN,
    checkpoints_in,
    digits,
    first_batches,
    initial,
    key,
    small,
    stages,
)

# No training pass has a multiple of four rows.
OFFLINE = {"batch_size": 7, "distilled_batch_size": 5, "epochs": 1}
CASES = {
    "openacl": small(OpenACL, batch_size=7, replay_size=7),
    "cil_qud": small(CILQUD, backbone=ResNet(4, (1,)), **OFFLINE),
    "rcil_qud": small(RCILQUD, **OFFLINE),
}


@contextlib.contextmanager
def using(count):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(devices, "_local_devices", lambda: jax.devices()[:count])
        yield


@functools.cache
def second_task(method):
    """An untrained state that is ready for the second task, and that task."""
    first, second = stages(method)[:2]
    state = method.end_task(key(), method.begin_task(key(), initial(method), first)[0], first)
    return jax.device_get(method.begin_task(key(), state, second)[0]), second


def assert_close(a, b, tolerance=1e-5):
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, tolerance, tolerance), a, b)


@pytest.mark.parametrize("method", CASES.values(), ids=CASES)
@pytest.mark.slow
def test_four_devices_take_the_steps_of_one(method, monkeypatch):
    monkeypatch.setattr(loop, "_CHUNK_SECONDS", 1e-9)  # One step a chunk.
    (state, data), ends = second_task(method), {}
    for count in (1, 4):
        with using(count), devices.in_use():
            chunk = next(c for c in loop.train(method, state, data, 0) if c.steps_done == 3)
        assert len(chunk.state.step.devices()) == count
        ends[count] = jax.device_get((chunk.state, chunk.scalars))
    assert_close(ends[4], ends[1])
    with pytest.raises(AssertionError):
        assert_close(ends[4][0].params, state.params, 1e-3)


def test_each_device_convolves_only_its_share_of_the_rows():
    method = small(ER, backbone=ResNet(4, (1,)), batch_size=7, replay_size=7)
    state, data = initial(method), digits().tasks[0]
    with using(4), devices.in_use():
        arguments = devices.put((key(), state, first_batches(method, state, data), data.task, 0.1))
        program = jax.jit(method.step).lower(*arguments).compile().as_text()
    rows = {int(count) for count in re.findall(r"f32\[8,8,(\d+),4\]", program)}
    assert rows == {4}  # 14 rows, padded to 16.


MANY_BATCHES = """
import jax, numpy as np
from ocl_jax.data import ImageSet, Task
from ocl_jax.evaluation.clean import evaluate
from ocl_jax.methods import OpenACL
from ocl_jax.training import devices
method, task = OpenACL(num_classes=80, num_tasks=16), Task.at(0, np.arange(80) // 5)
images = ImageSet.of(np.zeros((2000, 32, 32, 3), np.uint8), np.zeros(2000, int))
with devices.in_use():
    state = jax.jit(method.init, static_argnums=1)(jax.random.key(0), (32, 32, 3))
    print(devices.count(), len(evaluate(method, state, images, task, task).confidence))
"""


@pytest.mark.slow
def test_two_devices_with_a_thread_each_evaluate_at_the_papers_size():
    """In a process of its own, since XLA aborts one whose devices wait for each other."""
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "2", "PJRT_NPROC": "2"}
    command = [sys.executable, "-c", MANY_BATCHES]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.stdout.split() == ["2", "2000"], done.stderr[-2000:]


def test_a_run_continues_on_another_number_of_devices(tmp_path, monkeypatch):
    config = TINY_RUN | {"method": {"name": "single"}}
    expected = run(config, tmp_path / "one", progress=False)
    signalled = contextlib.nullcontext([signal.SIGTERM])
    with monkeypatch.context() as patch:
        patch.setattr("ocl_jax.training.signals.deferred", lambda: signalled)
        for count in (1, 2, 1):  # The first only begins the task.
            with using(count), pytest.raises(KeyboardInterrupt):
                run(config, tmp_path / "mixed", progress=False)
    with using(2):
        results = run(config, tmp_path / "mixed", progress=False)
    assert_close(*(_read(checkpoints_in(tmp_path / name)[-1])[0] for name in ("mixed", "one")))
    assert results["accuracy_matrix"] == expected["accuracy_matrix"]
    assert (results["device"]["count"], expected["device"]["count"]) == (2, 1)


@pytest.mark.parametrize(("name", "kind"), [("openacl", "queued"), ("rcil_qud", "looped")])
def test_a_chunk_needs_nothing_from_the_host_and_reuses_the_states_memory(name, kind, monkeypatch):
    real, programs = getattr(chunks, kind), []

    def guarded(step, key, state, inputs, task, count):
        arguments = step, key, state, inputs, task
        programs.append("" if programs else chunks.looped.lower(*arguments, 1).as_text())
        with jax.transfer_guard("disallow"):
            outputs = real(*arguments, count)
        assert all(x.is_deleted() for x in jax.tree.leaves(state.params))
        return outputs

    guarded.lower = chunks.looped.lower
    state, data = second_task(CASES[name])
    monkeypatch.setattr(chunks, "_loops_on_device", lambda: kind == "looped")
    monkeypatch.setattr(chunks, kind, guarded)
    *_, last = loop.train(CASES[name], state, data, 0)
    assert len(programs) < last.steps_done
    assert "callback" not in programs[0]


@pytest.mark.parametrize("count", [1, 4])
def test_an_accelerators_queue_of_steps_gives_the_cpus_loop_from_one_program(count, monkeypatch):
    method = small(ER, averaging=0.1, batch_size=7, replay_size=7, epochs=1)
    state, data = second_task(method)

    def train():
        taken = list(loop.train(method, state, data, 0))
        return jax.device_get(taken[-1].state), np.hstack([c.scalars["loss"] for c in taken])

    expected, before = train(), chunks.advance._cache_size()
    monkeypatch.setattr(chunks, "_loops_on_device", lambda: False)
    with using(count), devices.in_use():
        assert_close(train(), expected, 1e-4)
    assert chunks.advance._cache_size() == before + 1
