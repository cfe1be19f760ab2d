"""A frozen backbone embeds each image once, and files of features stand in for images."""

import dataclasses
import functools
import logging
import runpy

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ocl_jax import cli
from ocl_jax.configuration import flags
from ocl_jax.configuration.options import ModelOptions
from ocl_jax.data import load_dataset
from ocl_jax.errors import UserError
from ocl_jax.methods import ER, METHODS
from ocl_jax.methods.overrides import require_trained_and_tested
from ocl_jax.models import load_pretrained
from ocl_jax.models.pretrained import Pretrained
from ocl_jax.models.pretrained.embedding import PixelEmbedder
from ocl_jax.testing import check_contract
from ocl_jax.training import frozen_features, loop, open_run, run, stand_ins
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
    passes, network = [], Pretrained.embedded

    def counted(self, variables, images, mask, train):
        passes.append(len(images))
        return network(self, variables, images, mask, train)

    monkeypatch.setattr(Pretrained, "embedded", counted)
    first = run(config, "first", progress=False)
    assert set(passes) == {1, 16}  # Only `init` and the embedder have traced the network.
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
    cached = frozen_features.with_features(plain, scenario)
    state, known = initial(plain), scenario.labeled[0].take([0, 1]).pixels

    @functools.partial(jax.jit, static_argnums=0)
    def outcome(method):
        gradient = jax.grad(lambda x: method.embed(state, x)[:, 0].sum())(known)
        each = jax.vmap(lambda x: method.embed(state, x[None]))(known)
        return gradient, each, *(method.embed(state, x) for x in (known + 1e-3, known[:, ::-1]))

    assert np.abs(outcome(plain)[0]).max() > 1e-3
    for ours, theirs in zip(outcome(cached), outcome(plain), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Adapted(ER):
    """Trains an offset for each one-dimensional array of the frozen network."""

    def init(self, key, image_shape):
        state = super().init(key, image_shape)
        offsets = [jnp.zeros_like(x) for x in jax.tree.leaves(state.batch_stats) if x.ndim == 1]
        params = state.params | {"offsets": offsets}
        return state.replace(params=params, opt_state=self.optimizer(0.1).init(params))

    def embed(self, state, pixels):
        offsets = iter(state.params.get("offsets", ()))
        weights = jax.tree.map(
            lambda x: x + next(offsets, 0) if x.ndim == 1 else x, state.batch_stats
        )
        return super().embed(state.replace(batch_stats=weights), pixels)

    def forward(self, state, pixels, mask):
        return self.embed(state, pixels), state


def test_offsets_inside_a_frozen_network_train_as_they_do_without_the_cache(tmp_path):
    plain = small(Adapted, backbone=load_pretrained(str(write_dinov2(tmp_path / "vit"))))
    scenario = split_digits()
    cached, pixels = (
        frozen_features.with_features(plain, scenario),
        scenario.test[0].take([0]).pixels,
    )
    ours, theirs = (loop.learn_task(m, initial(plain), scenario.tasks[0]) for m in (cached, plain))
    assert max(np.abs(x).max() for x in ours.params["offsets"]) > 1e-3
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-5), ours, theirs)
    adapted = cached.embed(ours, pixels)
    np.testing.assert_allclose(adapted, plain.embed(ours, pixels), atol=1e-5)
    assert not np.allclose(adapted, cached.embed(initial(plain), pixels), atol=1e-3)


@pytest.fixture(scope="module")
def cached(tmp_path_factory):
    plain = small(
        ER, backbone=load_pretrained(str(write_dinov2(tmp_path_factory.mktemp("a") / "b")))
    )
    return frozen_features.with_features(plain, split_digits(first_tasks=1)).backbone


def takes_features(method, change=lambda state: state):
    state, data = change(method.init(jax.random.key(0), (8, 8, 3))), split_digits().tasks[0]
    phase = method.phases(state, data)[-1]
    plan = phase.plan(np.random.default_rng(0))
    return stand_ins.prepared(method, phase.step, state, plan).plan is not plan


@pytest.mark.parametrize("name", ["single", "der", "er_ace", "gem", "gss", "independent"])
def test_a_method_that_only_embeds_its_images_trains_on_features(name, cached):
    assert takes_features(small(METHODS[name], backbone=cached, class_il=name == "gss"))


@pytest.mark.parametrize(
    "view",
    [
        lambda x: 1 - x,
        lambda x: x[..., ::-1],
        lambda x: x.swapaxes(1, 2),
        lambda x: jnp.roll(x, 1, -2),
        lambda x: x[:, jnp.arange(x.shape[1]) // 2],
        lambda x: jnp.where(np.arange(x.shape[2])[:, None] < 2, x[::-1], x),
        lambda x: x.at[0].set(0.5),
        lambda x: x.at[0, 0, 0, 0].set(0.5),
        lambda x: jax.lax.pad(x, np.zeros((), x.dtype), [(0, 0, 0), (1, -1, 0), *[(0, 0, 0)] * 2]),
        lambda x: x[:, ::-1] if x.shape[1] <= 32 else x,
        lambda x: jax.lax.cond(x[0, 0, 0, 0] > 0, lambda: x, lambda: x[jnp.zeros(len(x), int)]),
    ],
)
def test_a_step_that_changes_or_reads_pixels_trains_on_them(view, cached):
    class Viewing(ER):
        def forward(self, state, pixels, mask):
            return super().forward(state, view(pixels), mask)

    assert not takes_features(small(Viewing, backbone=cached))


def test_a_backbone_at_another_size_or_of_a_subclass_gives_its_own_features(cached):
    class Negated(Pretrained):
        def embedded(self, *arguments):
            return -super().embedded(*arguments)[0], {}

    scenario, plain = (
        split_digits(first_tasks=1),
        small(ER, backbone=cached.table.embedder.backbone),
    )
    state, pixels = initial(plain), scenario.labeled[0].take([0, 1]).pixels
    negated = small(ER, backbone=Negated(cached.weights, True, 8))
    negated = frozen_features.with_features(negated, scenario)
    np.testing.assert_allclose(negated.embed(state, pixels), -plain.embed(state, pixels), atol=1e-5)
    ours, theirs = (small(ER, backbone=x.clone(image_size=4)) for x in (cached, plain.backbone))
    np.testing.assert_allclose(ours.embed(state, pixels), theirs.embed(state, pixels), atol=1e-5)
    assert not takes_features(ours)


@pytest.mark.slow
def test_an_edited_family_does_not_get_the_features_of_its_old_code(embedded, tmp_path):
    name, scenario, features = str(write_dinov2(tmp_path / "vit")), split_digits(first_tasks=1), []
    for factor in ("1", "-1"):
        (tmp_path / "family.py").write_text(
            "from ocl_jax.models.pretrained.dinov2 import DinoV2\n"
            "from ocl_jax.training import register\n"
            "@register('scaled')\n"
            "class Scaled(DinoV2):\n"
            f"    def embed(self, *x): return {factor} * super().embed(*x)[0], {{}}\n"
        )
        runpy.run_path(str(tmp_path / "family.py"))
        method = frozen_features.with_features(small(ER, backbone=load_pretrained(name)), scenario)
        features.append(method.embed(initial(method), scenario.labeled[0].take([0, 1]).pixels))
    np.testing.assert_allclose(features[1], -features[0], atol=1e-5)


def test_an_adapter_that_only_trains_or_only_tests_is_refused(cached):
    class Untrained(Adapted):
        forward = ER.forward

    class Untested(Adapted):
        def forward(self, state, pixels, mask):
            return super().embed(state, pixels), state

        embed = ER.embed

    class InItsLoss(Untrained):
        def loss(self, key, state, batches, task):
            logits = self.logits(state, self.embed(state, batches["labeled"].pixels))
            return self.cross_entropy(logits, batches["labeled"], task), (state, {})

    def check(cls):
        method = small(cls, backbone=cached.table.embedder.backbone)
        require_trained_and_tested(method, split_digits().tasks)

    check(Adapted), check(InItsLoss)
    with pytest.raises(UserError, match=r"embed reads state.params\['offsets'\]\[0\], but no loss"):
        check(Untrained)
    with pytest.raises(UserError, match=r"forward reads .*offsets.*, but testing does not"):
        check(Untested)


def test_averaging_names_a_trained_array_that_init_added_too_late(cached):
    method = small(Adapted, backbone=cached, averaging=0.1)
    with pytest.raises(UserError, match=r"offsets.*and init_head every trained one"):
        loop.learn_task(method, initial(method), split_digits().tasks[0])


def test_weights_that_were_changed_between_tasks_go_through_the_network(cached):
    def merged(state):
        (first, *rest), structure = jax.tree.flatten(state.batch_stats)
        return state.replace(batch_stats=structure.unflatten([first + 1, *rest]))

    method = small(ER, backbone=cached)
    assert takes_features(method) and not takes_features(method, merged)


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


@pytest.mark.parametrize("spec", ["frozen.py:simplecil", "online.py:er,frozen"])
def test_the_contract_can_be_checked_on_features(spec):
    config = flags.load(f"configs/{spec},features")
    write_features()
    config.data.path, config.data.first_tasks = "features.npz", 2
    check_contract(config)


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
