"""A model's preprocessing, and how many images its backbone takes at once."""

import dataclasses
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

from ocl_jax.learner import Learner, features
from ocl_jax.learner.storage.folder import Folder
from ocl_jax.learner.storage.model import Model
from ocl_jax.models.pretrained import Pretrained, embedding, load_pretrained
from tests.learner.pictures import write_classes
from tests.tiny_backbones import STD, write_dinov2, write_preprocessor


def latest(name):
    folder = Folder(Path(name))
    return Model.load(folder, folder.latest())


def test_a_model_keeps_its_preprocessing_and_shares_no_features_with_another(backbone, monkeypatch):
    monkeypatch.setenv("OCL_JAX_CACHE", "cache")
    shutil.copytree(backbone, "weights")
    sources = write_classes("a", {"cat": 0, "dog": 1})
    Learner("old").update(sources, backbone="weights")
    write_preprocessor(Path("weights"), image_mean=0.1, image_std=0.5)
    Learner("new").update(sources, backbone="weights")
    old, new = latest("old"), latest("new")
    assert new.backbone.weights.architecture["pixel_std"] == [0.5] * 3
    assert old.examples.key_list() == new.examples.key_list()
    assert (np.abs(old.examples.features - new.examples.features).max(1) > 0.01).all()

    more = write_classes("b", {"owl": 2})
    Learner("old").update(more, backbone="weights")
    assert latest("old").backbone.digest == old.backbone.digest
    Learner("old").update(finetune_epochs=1)
    assert latest("old").backbone.digest != old.backbone.digest
    assert latest("old").backbone.weights.architecture["pixel_std"] == STD


@pytest.mark.parametrize(("side", "forward", "backward"), [(224, 128, 16), (1022, 2, 1)])
def test_large_images_go_through_the_backbone_a_few_at_a_time(
    tmp_path, monkeypatch, side, forward, backward
):
    """With the heads of facebook/dinov2-small, an image's attention takes 0.7 GB at 1022 pixels."""
    weights = load_pretrained(str(write_dinov2(tmp_path, 12, 12, 14, 28))).weights
    weights = dataclasses.replace(weights, architecture={**weights.architecture, "heads": 6})
    backbone = Pretrained(weights, True, side)
    assert backbone.images_at_once(16, gradients=True) == backward
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(embedding, "embed", lambda _, __, x: np.full((len(x), 1), len(x)))
    sizes = features.Embedder(backbone).pixels(np.zeros((3, side, side, 3), np.uint8))
    assert sizes.tolist() == [[forward]] * 3


def test_fine_tuning_in_parts_gives_the_whole_batchs_result(learner, monkeypatch):
    shutil.copytree("model", "parts")
    start = latest("model").backbone.weights.arrays["params/blocks/widen/kernel"]
    learner.update(finetune_epochs=1)
    monkeypatch.setattr(Pretrained, "images_at_once", lambda *_, **__: 4)
    Learner("parts").update(finetune_epochs=1)
    whole, parts = (
        latest(name).backbone.weights.arrays["params/blocks/widen/kernel"] - start
        for name in ("model", "parts")
    )
    assert np.abs(whole).mean() > 1e-6
    assert parts == pytest.approx(whole, abs=2e-7)
