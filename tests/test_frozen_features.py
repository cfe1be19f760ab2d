"""A frozen backbone embeds each image once, and files of features stand in for images."""

import functools
import logging

import jax
import numpy as np
import pytest

from ocl_jax import cli
from ocl_jax.configuration import flags
from ocl_jax.configuration.options import ModelOptions
from ocl_jax.data import load_dataset
from ocl_jax.errors import UserError
from ocl_jax.methods import ER
from ocl_jax.models import load_pretrained
from ocl_jax.models.pretrained.embedding import PixelEmbedder
from ocl_jax.models.pretrained.remembering import Table
from ocl_jax.training import frozen_features, open_run, run
from tests.support import initial, small, split_digits
from tests.tiny_backbones import write_dinov2, write_resnet

pytestmark = pytest.mark.usefixtures("own_code")


@pytest.fixture
def embedded(monkeypatch, tmp_path):
    """How many images each call embeds, with an empty cache."""
    monkeypatch.setenv("OCL_JAX_CACHE", str(tmp_path / "cache"))
    counts, pixels = [], PixelEmbedder.pixels
    monkeypatch.setattr(
        PixelEmbedder, "pixels", lambda self, x: counts.append(len(x)) or pixels(self, x)
    )
    return counts


def test_a_run_embeds_each_image_once_and_gives_what_the_network_gives(
    embedded, monkeypatch, tmp_path, caplog
):
    config = {
        "data": {"first_tasks": 2, "unlabeled": "none"},
        "model": {"pretrained": str(write_dinov2(tmp_path / "vit")), "frozen": True},
        "method": {"name": "er", "memory_size": 40, "epochs": 2},
    }
    found, look_up = [], Table.look_up
    monkeypatch.setattr(Table, "look_up", lambda *x: found.append(look_up(*x)) or found[-1])
    first = run(config, "first", progress=False)
    assert all(hit for _, hit in found)
    assert len(found) > first["steps"]
    assert sum(embedded) == sum(first["data"]["labeled_images"]) + 355 + 1  # And the padding.
    with caplog.at_level(logging.INFO):
        run(config, "second", progress=False)
    assert "embedded 0 images" in caplog.text
    monkeypatch.setattr(frozen_features, "with_features", lambda method, *_: method)
    run(config, "plain", progress=False)
    cached, plain = (open_run(name).state for name in ("first", "plain"))
    np.testing.assert_allclose(*(s.params["head"]["kernel"] for s in (cached, plain)), atol=1e-4)
    assert np.array_equal(cached.memory.items["images"], plain.memory.items["images"])


def test_other_images_and_gradients_go_through_the_network(embedded, tmp_path):
    plain = small(ER, backbone=load_pretrained(str(write_dinov2(tmp_path / "vit"))))
    scenario = split_digits()
    remembering = frozen_features.with_features(plain, scenario)
    state, known = initial(plain), scenario.labeled[0].take([0, 1]).pixels

    @functools.partial(jax.jit, static_argnums=0)
    def outcome(method):
        gradient = jax.grad(lambda x: method.embed(state, x)[:, 0].sum())(known)
        each = jax.vmap(lambda x: method.embed(state, x[None]))(known)
        return gradient, each, *(method.embed(state, x) for x in (known + 1e-3, known[:, ::-1]))

    assert np.abs(outcome(plain)[0]).max() > 1e-3
    for ours, theirs in zip(outcome(remembering), outcome(plain), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


def test_an_interrupted_embedding_is_continued(embedded, monkeypatch, tmp_path):
    method = small(ER, backbone=load_pretrained(str(write_dinov2(tmp_path / "vit"))))
    scenario, pixels = split_digits(), PixelEmbedder.pixels

    def interrupted(self, images):
        if len(embedded) == 2:
            raise KeyboardInterrupt
        return pixels(self, images)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(PixelEmbedder, "pixels", interrupted)
        frozen_features.with_features(method, scenario)
    frozen_features.with_features(method, scenario)
    assert sum(embedded) == sum(map(len, scenario.labeled)) + 355 + 1


def write_features(**changes):
    digits, rng = load_dataset("digits"), np.random.default_rng(0)
    mixing, arrays = rng.normal(size=(192, 40)) / 1000, {}
    for name, part in (("train", digits.train), ("test", digits.test)):
        arrays[f"{name}_features"] = part.images.reshape(-1, 192) @ mixing
        arrays[f"{name}_labels"] = np.array(list("abcdefghij"))[part.labels]
    np.savez("features.npz", **arrays | changes)
    return arrays


@pytest.mark.parametrize("spec", ["frozen.py:ridge", "online.py:der++,frozen"])
def test_a_run_learns_from_a_file_of_features_and_predicts_from_features(spec):
    arrays, config = write_features(), flags.load(f"configs/{spec},features")
    config.data.path = "features.npz"
    results = run(config, "run", progress=False)
    assert results["metrics"]["acc"] > 70
    right = open_run("run").predict(arrays["test_features"]) == arrays["test_labels"]
    assert 100 * right.mean() == pytest.approx(results["metrics"]["pooled_acc"], abs=1e-3)
    with pytest.raises(UserError, match=r"takes features, numbers of shape \[N, 40\]"):
        open_run("run").predict(np.zeros((1, 8, 8, 3), np.uint8))
    assert cli.main(["evaluate", "run"]) == 0
    assert cli.main(["evaluate", "run", "--attacks=pgd"]) == 1


@pytest.mark.parametrize(
    ("arguments", "changes", "message"),
    [
        ("online.py:scr,features", {}, "scr cannot learn from features"),
        ("openacl.py:openacl_plus,features", {}, "openacl_plus cannot learn from features"),
        ("online.py:features --config.method.augmentation=crop", {}, "needs them as pixels"),
        ("online.py:features --config.attack.attacks=pgd", {}, "attacks change pixels"),
        ("online.py:features,vit_b16", {}, "vit_b16 takes images"),
        ("online.py:custom --config.data.name=features", {}, "this backbone takes images"),
        ("online.py:custom", {}, "under the config word features"),
        ("frozen.py:features --config.data.image_size=8", {}, "Features cannot be resized"),
        ("frozen.py:features", {"test_features": np.zeros((355, 3))}, "differ in length"),
        ("frozen.py:features", {"test_features": np.full((355, 40), 1e300)}, "infinite"),
        ("frozen.py:features", {"test_features": np.zeros((355, 8, 5))}, "of shape (N, d)"),
    ],
)
def test_what_does_not_suit_features_is_refused(arguments, changes, message, capsys):
    write_features(**changes)
    words = f"train --config=configs/{arguments} --config.data.path=features.npz --dry_run"
    assert cli.main(words.split()) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("write", [write_dinov2, write_resnet])
def test_bfloat16_features_are_close_and_have_a_cache_of_their_own(write, embedded, tmp_path):
    name, scenario, features = str(write(tmp_path / "weights")), split_digits(), []
    for bfloat16 in (False, True):
        backbone = ModelOptions(pretrained=name, frozen=True, bfloat16=bfloat16).backbone()
        method = frozen_features.with_features(small(ER, backbone=backbone), scenario)
        features.append(method.embed(initial(method), scenario.labeled[0].take([0, 1]).pixels))
    exact, rounded = features
    assert rounded.dtype == np.float32
    assert 1e-5 < np.linalg.norm(rounded - exact) / np.linalg.norm(exact) < 0.05
