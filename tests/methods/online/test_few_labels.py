"""What OpenACL+ does with few labels: all layers' features, moving means and soft labels."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ocl_jax.configuration.flags import load
from ocl_jax.data.tasks import ImageSet
from ocl_jax.errors import UserError
from ocl_jax.evaluation.clean import evaluate
from ocl_jax.methods import MovingMeans, OpenACLPlus, Single, all_layers, gaussians
from ocl_jax.methods.readouts import all_scores
from ocl_jax.methods.state import network
from ocl_jax.models import ResNet
from ocl_jax.models.fast import FastNet
from ocl_jax.training import loop
from tests.support import (
    ROOT,
    Transparent,
    digits,
    history,
    initial,
    key,
    mean_directions,
    same,
    small,
    split_digits,
)

MOVING = small(OpenACLPlus, moving_means=True, soft_label_weight=0.2)
LAYERED = small(OpenACLPlus, backbone=FastNet(width=4), all_layers=True, class_means=True)


def test_each_part_of_all_layers_is_the_root_of_a_maps_means_over_its_halves():
    class Showing(Transparent):
        def __call__(self, images, mask, train):
            self.sow("intermediates", "maps", jnp.moveaxis(images, 0, 2))
            return images[:, 0, 0]

    pixels = np.random.default_rng(0).uniform(size=(3, 4, 6, 3)).astype(np.float32)
    blank = {"params": {"backbone": {}}, "batch_stats": {}}
    roots = np.hstack([pixels[:, :2].mean((1, 2)), pixels[:, 2:].mean((1, 2))]) ** 0.5
    parts = pixels[:, 0, 0], roots - roots.mean(1, keepdims=True)
    expected = np.hstack([x / np.linalg.norm(x, axis=1, keepdims=True) for x in parts])
    assert all_layers.features(Showing(), blank, pixels, False) == pytest.approx(expected, abs=1e-4)
    mirrored = [
        all_layers.features(Showing(), blank, x, True) for x in (pixels, pixels[:, :, ::-1])
    ]
    assert mirrored[0] == pytest.approx(np.asarray(mirrored[1]), abs=1e-5)


@pytest.mark.parametrize(
    ("backbone", "width"),
    [(FastNet(width=4), 8 + 2 * (4 + 4 + 8 + 8)), (ResNet(4, (2, 2)), 8 + 2 * (4 + 8))],
)
def test_every_readout_has_room_for_all_layers(backbone, width):
    method = dataclasses.replace(LAYERED, backbone=backbone, moving_means=True)
    state = jax.eval_shape(lambda: method.init(key(), (8, 8, 3)))
    assert state.class_means.shape == state.extras["gaussians"]["means"].shape == (8, width)
    assert state.discriminant.shape == (width + 1, 8)


def test_the_proxies_read_the_last_layer_alone():
    state, pixels = initial(LAYERED), digits().test[0].take(np.arange(5)).pixels
    plain = dataclasses.replace(LAYERED, all_layers=False)
    ours, expected = (m.logits(state, m.embed(state, pixels)) for m in (LAYERED, plain))
    assert ours == pytest.approx(np.asarray(expected), abs=1e-4)


def test_a_backbone_that_shows_no_maps_gives_its_last_layer():
    plain, pixels = small(OpenACLPlus), digits().test[0].take(np.arange(5)).pixels
    last = np.asarray(plain.embed(initial(plain), pixels))
    layered = dataclasses.replace(plain, all_layers=True).embed(initial(plain), pixels)
    assert layered == pytest.approx(last / np.linalg.norm(last, axis=1, keepdims=True), abs=1e-5)


def test_the_means_follow_the_network_through_later_tasks():
    method = dataclasses.replace(MOVING, soft_label_weight=0.0)
    first, *_, last = history(method)[1:]
    images = digits().tasks[0].labeled
    truth = mean_directions(method, last, images)
    stale, moved = (
        np.linalg.norm(s.extras["gaussians"]["means"][:2] - truth) for s in (first, last)
    )
    assert moved < stale / 3
    assert same(last.extras["previous"], network(last))


def test_the_proxies_answer_until_a_task_has_its_means():
    method = dataclasses.replace(MOVING, soft_label_weight=0.0)
    state, pixels = history(method)[1], digits().test[0].take(np.arange(5)).pixels
    for data, by_proxies in zip(digits().tasks, (False, True), strict=False):
        scores = all_scores(method, state, pixels, data.task)
        assert same(method.predict(state, pixels, data.task), scores["moving_means"])
        assert same(scores["moving_means"], scores["primary"]) == by_proxies


def test_soft_labels_bring_the_means_of_a_few_images_closer_to_those_of_all():
    scenario = split_digits(label_fraction=0.03, unlabeled="current")
    data = scenario.tasks[0]
    means = []
    for weight in (0.0, 0.2):
        method = dataclasses.replace(MOVING, backbone=Transparent(), soft_label_weight=weight)
        state = method.end_task(key(), initial(method), data)
        means.append(state.extras["gaussians"]["means"][:2])
    test = scenario.test[0]
    truth = mean_directions(method, state, test)
    plain, refined = (np.linalg.norm(x - truth) for x in means)
    assert refined < 0.8 * plain


def test_soft_labels_follow_the_labeled_images_shares():
    soft = gaussians.soft_labels(np.random.default_rng(0).normal(size=(40, 2)), np.array([1, 3]))
    assert soft.sum(1) == pytest.approx(1)
    assert soft.mean(0) == pytest.approx([0.25, 0.75], abs=0.01)


def test_a_task_without_unlabeled_images_keeps_its_labeled_means():
    method, data = dataclasses.replace(MOVING, backbone=Transparent()), digits().tasks[0]
    none = ImageSet.of(np.zeros((0, 8, 8, 3), np.uint8))
    ours = method.end_task(key(), initial(method), dataclasses.replace(data, stream=none))
    plain = dataclasses.replace(method, soft_label_weight=0.0)
    assert same(ours.extras, plain.end_task(key(), initial(method), data).extras)


def test_any_method_can_add_the_moving_means_and_then_needs_no_memory():
    plain = small(Single, class_il=True)
    method = dataclasses.replace(plain, added_readouts=(MovingMeans(),))
    last, task = history(method)[-1], digits().tasks[-1].task
    scored = evaluate(method, last, digits().test[0], task, task).readouts
    assert scored["moving_means"] > scored["primary"] + 40
    assert set(MovingMeans.beyond_protocol) < set(method.disclosures())


def test_what_moving_means_cannot_do_is_refused():
    with pytest.raises(UserError, match="soft_label_weight needs moving_means"):
        small(OpenACLPlus, soft_label_weight=0.2)
    blurry = dataclasses.replace(digits().tasks[0], recurring=np.ones(8, bool))
    method = dataclasses.replace(MOVING, class_il=True)
    with pytest.raises(UserError, match="which moving_means cannot take"):
        loop.learn_task(method, initial(method), blurry)


@pytest.mark.parametrize("protocol", ["cifar100", "semi_cifar100"])
def test_the_control_has_all_that_needs_no_unlabeled_image(protocol):
    ours, control = (
        load(f"{ROOT}/configs/openacl.py:openacl_plus,few_labels,{protocol},{words}").to_dict()
        for words in ("", "supervised,labeled_contrast")
    )
    differing = {name for name, value in ours["method"].items() if control["method"][name] != value}
    assert differing == {"labeled_views", "labeled_contrast_weight"}
    assert ours["model"] == control["model"]
    assert bool(ours["method"]["soft_label_weight"]) == (protocol == "semi_cifar100")
