"""What an export's serve.py checks before it answers."""

import runpy
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import jax
import pytest

from ocl_jax.learner import Learner
from tests.learner.pictures import picture


@pytest.fixture(scope="module")
def _exported(_first_model, tmp_path_factory):
    Learner(_first_model).export(folder := tmp_path_factory.mktemp("export"))
    return folder


@pytest.fixture
def serve(_exported, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(shutil.copytree(_exported, tmp_path / "deploy"))
    yield lambda: runpy.run_path("deploy/serve.py")
    sys.modules.pop("preprocess", None)


def test_an_export_names_its_jax_and_refuses_an_older_one(serve, monkeypatch):
    advice = f"pip install jax=={jax.__version__}"
    assert advice in Path("deploy/serve.py").read_text()
    monkeypatch.setattr(jax, "__version__", "0.9.12")
    with pytest.raises(SystemExit, match=f"not 0.9.12; {advice}"):
        serve()


def test_a_newer_jax_is_refused_only_if_it_cannot_load_the_export(serve, monkeypatch):
    monkeypatch.setattr(jax, "__version__", "0.100.0")
    picture(1, 0).save("dog.png")
    assert serve()["predict"](Path("dog.png").read_bytes())["label"] == "dog"
    monkeypatch.setattr(jax.export, "deserialize", lambda _: 1 / 0)
    with pytest.raises(SystemExit, match=r"needs JAX .*, not 0\.100\.0; pip install"):
        serve()


@pytest.mark.parametrize(
    ("name", "word"),
    [
        ("export.json", b"dog"),
        ("export.json", b"checksum"),
        ("model.jax", b""),
        ("preprocess.py", b""),
    ],
)
def test_a_changed_bit_in_an_export_is_named(serve, name, word):
    content = bytearray(Path("deploy", name).read_bytes())
    content[content.index(word) if word else len(content) // 2] ^= 1
    Path("deploy", name).write_bytes(content)
    with pytest.raises(SystemExit, match=f"{name} is damaged"):
        serve()


@pytest.mark.slow
def test_it_ends_quietly_when_nobody_reads_on(_exported, tmp_path):
    picture(1, 0).save(tmp_path / "dog.png")
    command = [sys.executable, _exported / "serve.py", tmp_path / "dog.png"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as serving:
        serving.stdout.close()
        assert b"Traceback" not in serving.stderr.read()
    assert serving.returncode == -signal.SIGPIPE
