"""A model's preprocessing, and how many images its backbone takes at once."""

import dataclasses
import runpy
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

from ocl_jax.learner import Learner, features
from ocl_jax.models.pretrained import Pretrained, embedding, load_pretrained
from tests.learner.pictures import latest, write_classes
from tests.tiny_backbones import STD, write_dinov2, write_preprocessor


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
    hits = iter([0, 1])
    monkeypatch.setattr("ocl_jax.learner.updating.refit.held_out_hits", lambda *_: next(hits))
    Learner("old").update(finetune_epochs=1)
    assert latest("old").backbone.digest != old.backbone.digest
    assert latest("old").backbone.weights.architecture["pixel_std"] == STD


@pytest.mark.slow
@pytest.mark.usefixtures("own_code")
def test_an_edited_family_gets_new_features_and_erasing_reaches_them(backbone, monkeypatch):
    monkeypatch.setenv("OCL_JAX_CACHE", "cache")
    sources = write_classes("a", {"cat": 0, "dog": 1}, count=2)
    for factor in ("1", "-1"):
        Path("family.py").write_text(
            "from ocl_jax.models.pretrained.dinov2 import DinoV2\n"
            "from ocl_jax.training import register\n"
            "@register('scaled')\n"
            "class Scaled(DinoV2):\n"
            f"    def embed(self, *x): return {factor} * super().embed(*x)[0], {{}}\n"
        )
        runpy.run_path("family.py")
        Learner(f"by {factor}").update(sources, backbone=backbone)
    first, second = (latest(f"by {factor}").examples.features for factor in (1, -1))
    np.testing.assert_allclose(second, -first, atol=1e-5)
    Learner("by 1").erase("a/cat/0.png")
    (cache,) = Path("cache").glob("features*/*")
    assert sum(row.tobytes() in cache.read_bytes() for row in second) == 3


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
