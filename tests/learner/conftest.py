import shutil

import pytest

from ocl_jax import cli
from ocl_jax.learner import Learner
from tests.learner.pictures import write_classes, write_pile
from tests.tiny_backbones import write_dinov2


@pytest.fixture(scope="session")
def backbone(tmp_path_factory):
    return str(write_dinov2(tmp_path_factory.mktemp("backbone"), width=64, depth=1, gain=2))


@pytest.fixture(autouse=True)
def _alone(monkeypatch, tmp_path, backbone):
    monkeypatch.setattr(cli.process, "prepare", lambda: None)
    monkeypatch.setattr("ocl_jax.learner.updating.update.DEFAULT_BACKBONE", backbone)
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def _first_model(tmp_path_factory, backbone):
    folder = tmp_path_factory.mktemp("first")
    labeled = write_classes(folder / "labeled", {"cat": 0, "dog": 1, "owl": 2})
    pile = write_pile(folder / "pile", range(3), seed=1)
    Learner(folder / "model").update(labeled, pile, backbone=backbone)
    for sources in (labeled, pile):
        shutil.rmtree(sources)
    return folder / "model"


@pytest.fixture
def learner(_first_model, tmp_path):
    """A moved copy of a model of three classes, whose images are gone."""
    shutil.copytree(_first_model, tmp_path / "model")
    return Learner(tmp_path / "model")
