import jax
import pytest

from ocl_jax import cli
from ocl_jax.configuration import registry


@pytest.fixture(autouse=True)
def _alone(monkeypatch, tmp_path):
    monkeypatch.setattr(cli.process, "prepare", lambda: None)
    monkeypatch.setattr(registry, "_entries", {})
    monkeypatch.chdir(tmp_path)
    assert jax.default_backend() == "cpu"
