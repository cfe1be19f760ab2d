"""What defines CIL-QUD+, and the fast backbone."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks.accelerators import cases
from ocl_jax.configuration import flags
from ocl_jax.configuration.blueprint import build_blueprint
from ocl_jax.errors import UserError
from ocl_jax.methods import METHODS, gaussians
from ocl_jax.methods.inference import features_of
from ocl_jax.methods.moving_means import directions
from ocl_jax.methods.qud.plus import turned
from ocl_jax.models import fast
from ocl_jax.training import results
from tests.support import (
    accuracies,
    begun,
    first_batches,
    history,
    key,
    mean_directions,
    small,
    stages,
)

PLUS = small(METHODS["cil_qud_plus"])


def test_the_gaussians_follow_a_drift_that_other_images_show():
    rng = np.random.default_rng(0)
    labels, centres = np.repeat(np.arange(3), 200), 2 * rng.normal(size=(3, 12))
    points, others = centres[labels] + rng.normal(size=(600, 12)), 2 * rng.normal(size=(500, 12))
    turn = rng.permutation(12)
    empty = gaussians.Gaussians.empty(4, 12)
    before, measured = (empty.with_classes(x, labels, False) for x in (points, points[:, turn]))
    after = before.moved([(1.0, others, others[:, turn])], 1e-4)
    assert np.abs(before.means - measured.means).max() > 0.3
    for moved, expected in zip(after, measured, strict=True):
        np.testing.assert_allclose(moved, expected, atol=2e-3)
    assert not after.means[3].any()


def test_old_means_are_nearer_the_truth_than_if_they_had_stayed():
    first, *_, last = history(PLUS)[1:]
    images = stages(PLUS)[0].labeled
    truth = mean_directions(PLUS, last, images)
    stayed, moved = (
        np.linalg.norm(s.extras["gaussians"]["means"][:2] - truth) for s in (first, last)
    )
    assert moved < stayed / 2


def test_half_of_the_unlabeled_images_are_queried_and_the_first_task_has_the_others():
    state, data = begun(PLUS)
    plan = PLUS.plan(state, data)(np.random.default_rng(0))
    sizes = {name: column.indices.shape[1] for name, column in plan.items()}
    assert sizes == {"labeled": 16, "stored": 17, "queried": 8, "pool": 8}
    assert (len(plan["queried"].images), len(plan["pool"].images)) == (6 * 14, len(data.pool))
    assert set(first_batches(PLUS, *begun(PLUS, 0))) == {"labeled", "pool"}


def test_the_loss_discounts_each_classs_share_and_holds_old_images_to_the_teacher():
    state, data = begun(PLUS)
    head = {"kernel": jnp.zeros_like(state.params["head"]["kernel"])}
    blank = state.replace(params={**state.params, "head": head})
    blank = blank.keeping(teacher={**state.extras["teacher"], "params": blank.params})
    blank = blank.replace(params={**history(PLUS)[-1].params, "head": head})
    batches = first_batches(PLUS, state, data)
    loss, (_, terms) = jax.device_get(jax.jit(PLUS.loss)(key(), blank, batches, data.task))
    # With equal logits, a class's probability is its share: 16 rows are of 2 new classes, 17 of 6
    # old ones, and the background counts for half as many as both.
    new, old, background = np.array([16 / 2, 17 / 6, 33 / 2]) / (33 + 33 / 2)
    labeled = -(16 * np.log(new) + 17 * np.log(old)) / 33
    guessed = -(17 * np.log(old) + 16.5 * np.log(background)) / 33.5
    assert terms["labeled_loss"] == pytest.approx(labeled, rel=1e-5)
    assert terms["guess_loss"] == pytest.approx(guessed, rel=1e-5)
    assert terms["logit_loss"] == pytest.approx(4 * np.log(7), rel=1e-5)
    weights = {"logit": PLUS.regularizer_weight, "feature": PLUS.feature_weight}
    weights |= {"labeled": 1, "guess": PLUS.background_weight}
    assert terms["feature_loss"] > 0 and min(weights.values()) > 0
    assert loss == pytest.approx(sum(w * terms[f"{k}_loss"] for k, w in weights.items()), rel=1e-5)


def test_the_background_takes_images_of_classes_to_come_and_is_never_the_answer():
    state, (first, *_, last) = history(PLUS)[1], stages(PLUS)

    def in_background(images):
        outputs = PLUS.outputs(state, features_of(PLUS, state, images))
        return np.mean(outputs[:, [0, 1, -1]].argmax(1) == 2)

    assert in_background(first.labeled) < 0.1 and in_background(last.labeled) > 0.7
    assert PLUS.predict(state, next(last.labeled.batches(4)).pixels, first.task).shape == (4, 8)


def test_without_a_memory_the_class_means_query_the_pool_and_old_classes_stay():
    method = dataclasses.replace(PLUS, memory_per_class=0)
    (first, *_, last), data = history(method)[1:], stages(method)[0]
    assert last.memory is None and min(accuracies(method, last)) > 70
    assert set(first_batches(method, *begun(method))) == {"labeled", "queried", "pool"}
    points = directions(features_of(method, first, data.pool))
    cosines = np.asarray(points @ directions(first.extras["gaussians"]["means"][0]))
    assert set(first.extras["queried"][0].tolist()) == set(np.argsort(-cosines)[:14])
    assert method.contact_sheet(first, data) is None


def test_turned_images_of_the_task_are_learned_as_the_background():
    turning = dataclasses.replace(PLUS, turned_batch_size=9)

    def in_background(method):
        state, images = history(method)[1], stages(method)[0].labeled
        pixels = images.take(np.arange(60)).pixels
        outputs = (method.outputs(state, method.embed(state, x)) for x in (pixels, turned(pixels)))
        return [np.mean(x[:, [0, 1, -1]].argmax(1) == 2) for x in outputs]

    (upright, on_its_side), (_, untaught) = in_background(turning), in_background(PLUS)
    # Some 0s and 1s look the same on their head.
    assert upright < 0.1 and on_its_side > 0.8 and untaught < on_its_side - 0.2


def test_no_image_stays_upright_or_changes_its_shape():
    square = np.tile(np.arange(4.0).reshape(1, 2, 2, 1), (3, 1, 1, 1))
    assert turned(square).reshape(3, 4).tolist() == [[1, 3, 0, 2], [3, 2, 1, 0], [2, 0, 3, 1]]
    assert turned(square[:, :1]).reshape(3, 2).tolist() == [[1, 0]] * 3


def test_without_a_pool_only_the_turned_images_are_the_background():
    method = dataclasses.replace(PLUS, query="current", turned_batch_size=9)
    state, data = begun(PLUS)
    batches = first_batches(method, state, data)

    def guess_loss(hidden):
        shown = batches | {hidden: batches[hidden].replace(mask=0 * batches[hidden].mask > 0)}
        return jax.jit(method.loss)(key(), state, shown, data.task)[1][1]["guess_loss"]

    assert guess_loss("turned") == 0 < guess_loss("pool")


def test_the_robust_variant_takes_one_step_from_noise_twice_as_large():
    robust = small(METHODS["rcil_qud_plus"])
    moves = robust.attack(key(), jnp.sum, jnp.full(2000, 0.5)) - 0.5
    np.testing.assert_allclose([moves.min(), moves.max()], [-0.05, 0.15], atol=1e-3)
    state, data = history(PLUS)[-1], stages(PLUS)[-1]
    batches = first_batches(PLUS, state, data)
    plain, attacked = (
        jax.jit(m.loss)(key(), state, batches, data.task)[1][1] for m in (PLUS, robust)
    )
    assert attacked["labeled_loss"] > 1.5 * plain["labeled_loss"]


def test_a_mirrored_image_gets_the_same_scores():
    state, data = history(PLUS)[-1], stages(PLUS)[-1]
    pixels = next(data.labeled.batches(4)).pixels
    for method, same in ((PLUS, False), (dataclasses.replace(PLUS, flip=True), True)):
        pair = (method.predict(state, x, data.task) for x in (pixels, pixels[:, :, ::-1]))
        assert np.allclose(*pair, atol=1e-3) == same


def test_the_control_distils_on_the_current_task_and_has_no_pool():
    blueprint = build_blueprint(flags.load("configs/cil_qud.py:cil_qud_plus,current_images"))
    method, data = blueprint.method, blueprint.stages[1]
    state = jax.jit(method.init, static_argnums=1)(key(), (8, 8, 3))
    batches = first_batches(method, state, data)
    assert {*batches["queried"].labels, *batches["pool"].labels} == {2, 3}
    assert not len(data.pool) and isinstance(method.backbone, fast.FastNet)


@pytest.mark.parametrize(("word", "weight"), [("", 0.5), ("no_turning", 0), ("no_background", 0)])
def test_the_control_has_a_background_only_if_it_turns_images(word, weight):
    config = flags.load(f"configs/cil_qud.py:cil_qud_plus,cifar10,current_images,{word}")
    assert config.method.background_weight == weight


def test_results_say_which_network_and_pool_are_not_the_papers():
    def caveat(spec):
        return results._caveat(cases.experiment(f"configs/{spec}"))

    assert "stands in for the paper's pool" in caveat("cil_qud.py:cifar10")
    assert caveat("cil_qud.py:cil_qud_plus,current_images,cifar10") == "Not the paper's network."
    assert caveat("offline.py:icarl,cifar10") is None


def test_the_fast_backbone_starts_as_the_identity_and_takes_any_size():
    network, images = (
        fast.FastNet(width=32, blocks=(2,)),
        np.random.default_rng(0).random((3, 7, 5, 3)),
    )
    features, variables = jax.jit(network.init_with_output, static_argnums=3)(
        key(), images, None, False
    )
    padded = np.pad(images - 0.47, [(0, 0), (0, 1), (0, 1), (0, 0)])
    brightness = padded.reshape(3, 4, 2, 3, 2, 3).sum((2, 4, 5)) / np.sqrt(12 * (0.65 + 5e-4))
    cells = np.pad(brightness.clip(0), [(0, 0), (0, 0), (0, 1)]).reshape(3, 2, 2, 2, 2)
    np.testing.assert_allclose(features[:, 0], cells.max((2, 4)).mean((1, 2)), atol=1e-4)
    assert features.shape == (3, 32) and len(variables["params"]) == 4
    with pytest.raises(UserError, match="blocks must be whole numbers"):
        fast.FastNet(blocks=(2, 0))


def test_its_max_pool_has_the_gradient_of_a_maximum():
    cells = np.random.default_rng(0).normal(size=(3, 2, 2, 2, 4, 5)).astype(np.float32)
    cells[0] = cells[0].round()  # Ties share the gradient.
    ours, theirs = (
        jax.grad(lambda x, pool=pool: (pool(x) ** 2).sum())(cells)
        for pool in (fast._largest, lambda x: x.max((1, 3)))
    )
    assert np.array_equal(ours, theirs)


def test_patches_at_stride_2_are_every_other_one_at_stride_1():
    x = np.random.default_rng(0).normal(size=(6, 4, 2, 3)).astype(np.float32)
    assert np.array_equal(fast._patches(x, 1)[::2, ::2], fast._patches(x, 2))


def test_the_current_images_are_never_learned_as_the_background():
    with pytest.raises(UserError, match="use the config word current_images"):
        dataclasses.replace(PLUS, query="current").check([])


def test_the_authors_network_is_not_the_fast_one():
    with pytest.raises(UserError, match="authors and fast exclude each other"):
        flags.load("configs/cil_qud.py:fast,authors")
