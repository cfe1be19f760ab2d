"""Files that appear whole, whoever else writes them and however a writer ends."""

import os
import subprocess
import sys

import pytest

from ocl_jax import _files
from ocl_jax._files import written_whole

KILLED_WRITER = """
import os, pathlib, sys
from ocl_jax._files import written_whole
with written_whole(pathlib.Path(sys.argv[1])) as file:
    os._exit(9)
"""


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def write(path, content=b""):
    with written_whole(path) as file:
        file.write(content)


def test_two_writers_of_one_file_each_leave_it_whole(tmp_path):
    path = tmp_path / ("n" * 255)
    with written_whole(path, buffering=0) as first:
        first.write(b"first, ")
        write(path, b"the second writer's")
        assert path.read_bytes() == b"the second writer's"
        first.write(b"whole")
    assert path.read_bytes() == b"first, whole"
    assert list(tmp_path.iterdir()) == [path]


def test_the_next_writer_in_a_folder_reclaims_only_what_a_killed_one_left(tmp_path):
    write(tmp_path / "a", b"before")
    (tmp_path / ".mine.partial").touch()
    assert subprocess.run([sys.executable, "-c", KILLED_WRITER, tmp_path / "a"]).returncode == 9
    assert len(names(tmp_path)) == 4
    write(tmp_path / "b")
    assert names(tmp_path) == [".mine.partial", "a", "b"]
    assert (tmp_path / "a").read_bytes() == b"before"


def test_a_crowded_folder_is_not_searched_for_every_file(tmp_path, monkeypatch):
    searches, scandir = [], os.scandir
    monkeypatch.setattr(_files, "_CROWDED", 2)
    monkeypatch.setattr(os, "scandir", lambda folder: searches.append(folder) or scandir(folder))
    for number in range(10):
        write(tmp_path / str(number))
    assert len(searches) == 4


def test_a_failed_write_names_the_file_and_leaves_nothing(tmp_path):
    (tmp_path / "a").mkdir()
    with pytest.raises(IsADirectoryError) as caught:
        write(tmp_path / "a")
    assert caught.value.filename == str(tmp_path / "a")
    assert names(tmp_path) == ["a"]
