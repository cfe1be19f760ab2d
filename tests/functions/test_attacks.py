"""The attacks and the robust regularisers, on functions whose worst case is known."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ocl_jax import attacks, losses
from ocl_jax.attacks.apgd import review_windows
from ocl_jax.attacks.search import random_search
from tests.support import key

RNG = np.random.default_rng(0)
IMAGES = RNG.choice([0, 0.02, 0.5, 0.7, 1], (6, 4, 4, 3)).astype(np.float32)
SLOPES = RNG.normal(size=IMAGES.shape[1:]).astype(np.float32)
WEIGHTS = RNG.normal(size=(48, 5)).astype(np.float32)
CORNER = np.clip(IMAGES + 0.1 * np.sign(SLOPES), 0, 1)
NEVER = np.zeros(len(IMAGES), bool)


def linear(x):
    return (x * SLOPES).sum((1, 2, 3))


def model(x, weights=WEIGHTS):
    return 3 * jnp.tanh((x - 0.5).reshape(len(x), -1) @ weights / 3)


def test_pgd_and_apgd_reach_a_linear_functions_corner():
    found = attacks.pgd(key(), linear, IMAGES, epsilon=0.1, steps=8)
    np.testing.assert_allclose(found, CORNER, atol=1e-6)
    found = attacks.apgd(key(), lambda x: (linear(x), NEVER), IMAGES, epsilon=0.1, steps=3)
    np.testing.assert_allclose(found, CORNER, atol=1e-6)


def test_pgd_starts_from_noise_stays_in_the_ball_and_takes_steps_of_the_given_size():
    attack = jax.jit(functools.partial(attacks.pgd, key(), linear, IMAGES))
    start, moved = (attack(epsilon=0.1, steps=steps, step_size=0.01) for steps in (0, 2))
    assert 0.09 < np.abs(start - IMAGES).max() <= 0.1 + 1e-6
    low, high = np.maximum(IMAGES - 0.1, 0), np.minimum(IMAGES + 0.1, 1)
    np.testing.assert_allclose(moved, np.clip(start + 0.02 * np.sign(SLOPES), low, high), atol=1e-6)
    assert np.array_equal(attack(epsilon=0.0, steps=5, step_size=0.01), IMAGES)


@pytest.mark.parametrize(
    ("images", "epsilon", "message"),
    [(IMAGES.astype(np.uint8), 0.1, "floats"), (IMAGES, 8, "8 / 255")],
)
def test_pixel_levels_are_refused(images, epsilon, message):
    with pytest.raises(ValueError, match=message):
        attacks.pgd(key(), linear, images, epsilon=epsilon)


def test_apgd_reviews_its_step_when_the_paper_says():
    assert np.flatnonzero(review_windows(100)).tolist() == [22, 41, 57, 70, 80, 87, 93, 99]


def test_apgd_halves_its_step_to_find_a_maximum_inside_the_ball():
    images = np.full((6, 20), 0.5, np.float32)
    peak = images + RNG.uniform(-0.08, 0.08, images.shape)
    found = attacks.apgd(key(), lambda x: (-((x - peak) ** 2).sum(1), NEVER), images, epsilon=0.1)
    assert np.abs(found - peak).max() < 0.003  # The first step is 0.2.


def test_apgd_keeps_a_misclassified_iterate_over_a_later_one_of_higher_value():
    def objective(x):
        at_corner = jnp.abs(x - CORNER).max((1, 2, 3)) < 1e-6
        return linear(x), ~at_corner & (jnp.arange(6) < 3)

    found = attacks.apgd(key(), objective, IMAGES, epsilon=0.1, steps=5)
    assert objective(found)[1].tolist() == [True] * 3 + [False] * 3
    np.testing.assert_allclose(found[3:], CORNER[3:], atol=1e-6)


def test_the_search_climbs_where_there_is_no_gradient():
    def objective(x):
        return jax.lax.stop_gradient(linear(x)), NEVER

    found = random_search(key(), objective, IMAGES, epsilon=0.1, steps=200)
    assert np.abs(found - IMAGES).max() <= 0.1 + 1e-6
    assert (linear(found) - linear(IMAGES) > 0.8 * (linear(CORNER) - linear(IMAGES))).all()


def test_dlr_ignores_scale_and_masked_classes_and_is_positive_exactly_on_errors():
    logits, labels = RNG.normal(size=(40, 5)).astype(np.float32), RNG.integers(4, size=40)
    values = attacks.dlr(logits[:, :4], labels)
    assert np.array_equal(values > 0, logits[:, :4].argmax(1) != labels)
    masked = attacks.dlr(7 * logits + 3, labels, class_mask=np.arange(5) < 4)
    np.testing.assert_allclose(masked, values, rtol=1e-3, atol=1e-5)


def test_dlr_is_the_margin_with_two_classes():
    logits, labels = jnp.array([[1.0, 3.0, 9.0]]), jnp.array([0])
    assert attacks.dlr(logits, labels, class_mask=np.arange(3) < 2) == 2
    assert attacks.dlr(logits[:, :2], labels) == 2


# Each regulariser at its worst case, and its plain form; the student equals the teacher.
REGULARIZERS = {
    "rkd": (
        functools.partial(losses.robust_distillation, teacher_logits=model(IMAGES)),
        losses.distillation,
    ),
    "rft": (
        functools.partial(losses.robust_feature_transfer, teacher_features=model(IMAGES)),
        losses.feature_transfer,
    ),
    "rtc": (losses.robust_consistency, losses.consistency),
}


@pytest.mark.parametrize(("robust", "plain"), REGULARIZERS.values(), ids=REGULARIZERS)
def test_each_regularisers_attack_beats_noise_when_student_equals_teacher(robust, plain):
    noisy = np.clip(IMAGES + 0.1 * np.sign(RNG.normal(size=IMAGES.shape)), 0, 1)
    clean, noise = (plain(model(x), model(IMAGES)) for x in (IMAGES, noisy))
    worst = jax.jit(lambda epsilon: robust(key(), model, IMAGES, epsilon=epsilon))
    assert worst(0.1) - clean > 2 * (noise - clean) > 0
    assert worst(0.0) == pytest.approx(float(clean), abs=1e-5)


def test_rtcs_gradient_has_both_branches_and_treats_the_attack_as_fixed():
    def fixed(weights, images):
        return losses.consistency(model(images, weights), model(IMAGES, weights))

    def robust(weights):
        return losses.robust_consistency(key(), lambda x: model(x, weights), IMAGES, epsilon=0.1)

    found = attacks.pgd(key(), lambda x: fixed(WEIGHTS, x), IMAGES, epsilon=0.1)
    gradient, direction = jax.jit(jax.grad(robust))(WEIGHTS), RNG.normal(size=WEIGHTS.shape)
    ahead, behind = (fixed(WEIGHTS + step * direction, found) for step in (1e-2, -1e-2))
    assert (gradient * direction).sum() == pytest.approx(float(ahead - behind) / 2e-2, rel=0.02)
