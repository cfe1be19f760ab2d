"""When a checkpoint is given up and when not, and at which paths it works."""

import errno
import os
import shutil
import tempfile
from pathlib import Path

import hypothesis
import jax
import numpy as np
import pytest
from hypothesis import strategies
from orbax.checkpoint import PyTreeCheckpointHandler
from orbax.checkpoint import v1 as ocp

from ocl_jax._files import locked
from ocl_jax.errors import DamagedError, UserError
from ocl_jax.training import checkpoints, workdir
from ocl_jax.training.checkpoints import Checkpoints
from ocl_jax.training.monitor import Monitor
from ocl_jax.training.record import Record

STATE = {"weights": np.arange(600, dtype=np.float32), "step": np.int32(3)}
PIECES = [*"[]*?{}%#:;&$'\"\\ \n\t~.-é漢\udcff", "[2]", "%20", "%j", "gs:", ".__lock", "a", "1"]
NAMES = strategies.lists(strategies.sampled_from(PIECES), min_size=1, max_size=5).map("".join)


def is_restored(folder):
    state, record = Checkpoints(folder).restore(STATE)
    return record.task_steps == 1 and jax.tree.all(jax.tree.map(np.array_equal, state, STATE))


@pytest.fixture(params=["listed", "as release 0.1.0 wrote it"])
def folder(request, tmp_path):
    Checkpoints(tmp_path).save(STATE, Record(task_steps=1))
    if request.param != "listed":
        (tmp_path / "0/files.json").unlink()
    return tmp_path


@hypothesis.settings(derandomize=True, database=None, deadline=None, max_examples=20)
@hypothesis.given(strategies.lists(NAMES.filter(lambda n: n.strip(".")), min_size=1, max_size=2))
@hypothesis.example(["study [2]"])
@hypothesis.example(["~old", "a.__lock"])
@hypothesis.example(["".join(PIECES)])
def test_a_work_folder_of_any_spelling_keeps_its_checkpoints(names):
    with tempfile.TemporaryDirectory() as parent:
        folder = workdir.locate(str(Path(parent, *names)))
        with locked(folder, "in use"):
            Monitor(folder, 0, 1, progress=False).close()
            Checkpoints(folder / "checkpoints").save(STATE, Record(task_steps=1))
            assert is_restored(folder / "checkpoints")
        assert [path.name for path in Path(parent).iterdir()] == names[:1]
        assert len(list(Path(parent, *names, "tensorboard").iterdir())) == 1


@pytest.mark.parametrize("name", ["~no such user", "./~", "a/b://c"])
def test_a_name_that_only_looks_like_a_home_or_a_url_is_kept(name):
    assert workdir.locate(name) == Path(name)


def test_what_release_0_1_0_saved_below_brackets_opens(tmp_path):
    Checkpoints(tmp_path / "plain").save(STATE, Record(task_steps=1))
    trees = ocp.load_checkpointables(tmp_path / "plain/0")
    (tmp_path / "study [2]").mkdir()
    ocp.save_checkpointables(tmp_path / "study [2]/0", trees)
    assert not (tmp_path / "study [2]/0/state/manifest.ocdbt").exists()
    assert is_restored(tmp_path / "study [2]")


@pytest.mark.parametrize(
    ("owner", "name", "error"),
    [
        (PyTreeCheckpointHandler, "restore", OSError(errno.EIO, os.strerror(errno.EIO))),
        (PyTreeCheckpointHandler, "restore", ValueError(f"UNKNOWN: {os.strerror(errno.EMFILE)}")),
        (PyTreeCheckpointHandler, "restore", MemoryError()),
        (Path, "open", OSError(errno.ESTALE, os.strerror(errno.ESTALE))),
    ],
)
def test_a_fault_of_the_machine_sets_nothing_aside(owner, name, error, folder, monkeypatch):
    def fail(*_, **__):
        raise error

    with monkeypatch.context() as patch, pytest.raises(UserError, match="left as it is"):
        patch.setattr(owner, name, fail)
        Checkpoints(folder).restore(STATE)
    assert is_restored(folder)


def test_an_error_of_any_kind_that_passes_sets_nothing_aside(folder, monkeypatch):
    def fail_once(_):
        monkeypatch.undo()
        raise ValueError("it is not known why")

    monkeypatch.setattr(checkpoints.orbax_trees, "read", fail_once)
    try:
        Checkpoints(folder).restore(STATE)
    except UserError as error:
        assert "left as it is" in str(error)
    assert is_restored(folder)


def test_only_the_writer_sets_a_damaged_checkpoint_aside(folder):
    shutil.rmtree(folder / "0/run")
    with pytest.raises(DamagedError):
        Checkpoints(folder).newest(STATE)
    assert [path.name for path in folder.iterdir()] == ["0"]
    assert Checkpoints(folder).restore(STATE) is None
    assert [path.name for path in folder.iterdir()] == ["0.damaged"]


def test_a_bucket_that_cannot_rename_folders_holds_checkpoints(tmp_path, monkeypatch):
    def rename_files(source, target, rename=os.rename):
        if Path(source).is_dir():
            raise OSError(errno.EOPNOTSUPP, os.strerror(errno.EOPNOTSUPP))
        rename(source, target)

    for name in ("rename", "replace"):
        monkeypatch.setattr(os, name, rename_files)
    for steps in (0, 1, 2):
        Checkpoints(tmp_path).save(STATE, Record(task_steps=steps))
    shutil.rmtree(tmp_path / "2/run")
    assert is_restored(tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["1", "2.damaged"]


def test_a_save_that_was_cut_short_does_not_count_and_is_cleared_away(folder, monkeypatch):
    def killed(*_):
        raise SystemExit

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(checkpoints._formats, "write_json", killed)
        Checkpoints(folder).save(STATE, Record(task_steps=2))
    assert (folder / "1/state").exists() and is_restored(folder)
    (folder / "1.orbax-checkpoint-tmp").mkdir()
    Checkpoints(folder).save(STATE, Record(task_steps=3))
    assert Checkpoints(folder).newest(STATE)[1].task_steps == 3
    assert sorted(path.name for path in folder.iterdir()) == ["0", "1"]


def test_a_damaged_list_of_files_does_not_cost_the_checkpoint(folder):
    (folder / "0/files.json").write_text("{")
    assert is_restored(folder)
