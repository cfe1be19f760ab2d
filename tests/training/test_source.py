"""A result names the code that made it."""

import subprocess

from ocl_jax._source import source_id
from ocl_jax.training.results import machine


def test_git_finds_the_commit_of_a_source_id(tmp_path):
    package = tmp_path / "package"
    # Git sorts the folder `data` as if it were `data/`, so after `data.py`.
    for name in ("data.py", "data/load.py", "data_x.py", "py.typed"):
        (package / name).parent.mkdir(parents=True, exist_ok=True)
        (package / name).write_text(name)

    def git(*words):
        command = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.org", *words]
        return subprocess.run(command, cwd=tmp_path, check=True, capture_output=True).stdout

    git("init")
    git("add", ".")
    git("commit", "--message=The code")
    for added in ("__pycache__/data.pyc", "configs/openacl.py", "data/.DS_Store"):
        (package / added).parent.mkdir(exist_ok=True)
        (package / added).write_text("")
    found = source_id(package)
    assert git("log", f"--find-object={found[:12]}", "--format=%s").strip() == b"The code"
    (package / "data/load.py").write_text("changed")
    assert source_id(package) != found


def test_a_result_records_the_packages_source_id():
    assert machine()["versions"]["source"] == source_id()[:12]
