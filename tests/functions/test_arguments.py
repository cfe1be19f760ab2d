"""The public array functions refuse or handle a wrong argument, and return nothing plausible."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ocl_jax import attacks, augment, kmeans, losses, memory, metrics, neighbors

RNG, KEY = np.random.default_rng(0), jax.random.key(0)
# Square, so that an array on the wrong axis would broadcast.
Z, OTHER = RNG.normal(size=(2, 3, 3)).astype(np.float32)
Y, ALL = np.arange(3), np.ones(3, bool)
IMAGES = RNG.uniform(size=(3, 6, 6, 3)).astype(np.float32)
BYTES, EPSILON = (255 * IMAGES).astype(np.uint8), 8 / 255
ITEMS = {"x": BYTES, "y": Y}
MATRIX = [[90, None], [70, 80]]


def model(x):
    return x.mean((1, 2))


def total(x):
    return x.sum((1, 2, 3))


def judged(x):
    return total(x), jnp.zeros(len(x), bool)


def empty(rings=1):
    return memory.create({"x": BYTES[0], "y": np.int32(0)}, 5, rings=rings)


@functools.cache
@jax.ensure_compile_time_eval()
def valid():
    """Each function with arguments that it takes."""
    robust = {"key": KEY, "model": model, "images": IMAGES, "steps": 1}
    labeled, proxies = {"logits": Z, "labels": Y}, {"features": Z, "proxies": OTHER}
    views = {"first": Z, "second": OTHER}
    of_matrix = "final_accuracy anytime_accuracy backward_transfer gem_backward_transfer forgetting"
    return {
        attacks.pgd: {"key": KEY, "objective": total, "images": IMAGES, "steps": 2},
        attacks.apgd: {"key": KEY, "objective": judged, "images": IMAGES, "steps": 2},
        attacks.margin: labeled,
        attacks.dlr: labeled,
        losses.cross_entropy: labeled,
        losses.distillation: {"logits": Z, "teacher_logits": OTHER},
        losses.feature_transfer: {"features": Z, "teacher_features": OTHER},
        losses.consistency: {"logits": Z, "clean_logits": OTHER},
        losses.robust_distillation: robust | {"teacher_logits": Z},
        losses.robust_feature_transfer: robust | {"teacher_features": Z},
        losses.robust_consistency: robust,
        losses.proxy_logits: proxies,
        losses.proxy_distribution: proxies,
        losses.proxy_loss: proxies | {"labels": Y},
        losses.unlabeled_contrast: views,
        losses.labeled_contrast: views | {"labels": Y},
        augment.random_view: {"key": KEY, "images": IMAGES},
        augment.crop_and_flip: {"key": KEY, "images": IMAGES},
        kmeans.cosine_kmeans: {"points": Z, "centroids": OTHER},
        neighbors.start_query: {"anchors": Z, "k": 2},
        neighbors.offer: {
            "found": neighbors.start_query(Z, 2),
            "anchors": Z,
            "features": OTHER,
            "rows": Y,
        },
        neighbors.vote: {"features": Z, "bank": OTHER, "tags": Y, "k": 2},
        memory.create: {"example": Y, "capacity": 4},
        memory.add_to_reservoir: {"key": KEY, "memory": empty(), "items": ITEMS},
        memory.add_to_ring: {"memory": empty(2), "items": ITEMS, "ring": 0},
        memory.sample: {"key": KEY, "memory": empty(), "count": 2},
        **{getattr(metrics, name): {"matrix": MATRIX} for name in of_matrix.split()},
        metrics.pooled_accuracy: {"matrix": MATRIX, "sizes": [5, 5]},
        metrics.forward_transfer: {"before_training": [1, 2], "untrained": [1, 1]},
        metrics.assignment_precision: {"votes": np.eye(3), "assigned": Y},
        metrics.open_space_risk: {"confidence": [0.9, 0.6], "novel": [0, 1], "threshold": 0.5},
    }


def call(function, **changes):
    return function(**valid()[function] | changes)


def traced(function, **changes):
    return jax.jit(lambda changes: call(function, **changes))(changes)


MASKS = [ALL[:1], ALL[:2], ALL[:, None]]
INTEGERS = [Y[:, None], Y[:1], np.eye(3, dtype=int)]
ROWS = [Z[0], Z[None], Z[:, :2]]
# What no function may take for an argument of this name.
WRONG = {
    **dict.fromkeys(["mask", "centroid_mask", "class_mask", "proxy_mask", "eligible"], MASKS),
    **dict.fromkeys(["labels", "tags", "rows"], INTEGERS),
    "quotas": [Y[:, None], Y[:1]],
    **dict.fromkeys(["temperature", "scale"], (0, -1.0, np.nan, np.inf, np.ones(3))),
    **dict.fromkeys(["epsilon", "step_size"], (8, np.float32(-0.1), np.nan, np.full(2, 0.1))),
    **dict.fromkeys(["crop_area", "color_jitter", "grayscale"], (-0.1, 50, np.ones(3))),
    **dict.fromkeys(["steps", "padding", "count"], (-1, 2.5)),
    **dict.fromkeys(["k", "capacity"], (0, 2.5)),
    **dict.fromkeys(["teacher_logits", "teacher_features", "clean_logits", "second"], ROWS),
    **dict.fromkeys(["proxies", "centroids", "bank"], ROWS),
    **dict.fromkeys(["logits", "first", "points", "anchors"], ROWS[:2]),
    "rounds": [2.5, Y],
    "flip": [2, ALL],
    "ring": [2, -1, np.int64(2), 0.5, Y],
    "items": [
        ITEMS | {"x": IMAGES},
        ITEMS | {"x": BYTES.astype(np.int32) + 256},
        ITEMS | {"x": BYTES[..., :1]},
        ITEMS | {"x": BYTES[:1]},
        ITEMS | {"y": Y[:, None]},
        {"x": BYTES},
    ],
    "matrix": [[], [90, 80], [[[90]]], [[np.inf]]],
    "sizes": [5, [5], [5, -5], [5, np.nan]],
    "before_training": [[1], [[1], [2]]],
    "votes": [Y, -np.eye(3), np.eye(3) * np.nan],
    "assigned": [*INTEGERS, Y + 0.5, Y - 1, Y + 1],
    "confidence": [[90, 60], [[0.9], [0.6]]],
    "novel": [[1], [0, 2]],
    "threshold": [50, np.nan],
}
MODULES = attacks, augment, kmeans, losses, memory, metrics, neighbors
PUBLIC = [getattr(m, name) for m in MODULES for name in m.__all__ if name.islower()]


def refuses(function, name, value):
    # Tracing alone, which is quick, and as under `jit`.
    with pytest.raises(ValueError, match=rf"{re.escape(name)}|shape|slots"):
        jax.eval_shape(lambda: (call(function, **{name: value}), None)[1])


@pytest.mark.parametrize("function", PUBLIC, ids=lambda function: function.__name__)
def test_wrong_arguments_are_refused(function):
    jax.eval_shape(lambda: (call(function), None)[1])
    code = getattr(function, "__wrapped__", function).__code__
    names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    assert WRONG.keys() & set(names)
    for name in WRONG.keys() & set(names):
        for value in WRONG[name]:
            refuses(function, name, value)


@pytest.mark.parametrize(
    ("function", "name", "values"),
    [
        *(
            (function, "images", [BYTES, 255 * IMAGES, 2 * IMAGES - 1, IMAGES * np.nan])
            for function in (attacks.pgd, attacks.apgd, augment.random_view)
        ),
        (losses.robust_consistency, "images", [BYTES, 255 * IMAGES]),
        (losses.robust_consistency, "epsilon", [8]),
        (augment.random_view, "images", [IMAGES[0], IMAGES[..., :1]]),
        (augment.crop_and_flip, "images", [IMAGES[0], IMAGES.transpose(0, 3, 1, 2)]),
        (attacks.apgd, "objective", [lambda x: (x.sum(), ALL), lambda x: (total(x), ALL[:1])]),
        (losses.cross_entropy, "mask", [Y, ALL / 2, True]),
        *((f, "labels", [Y + 0.5, Y + 2**32]) for f in (losses.cross_entropy, attacks.margin)),
        (neighbors.vote, "tags", [Y + 0.5]),
        (neighbors.offer, "rows", [Y + 0.5]),
        (memory.sample, "eligible", [np.arange(5)]),
        (neighbors.offer, "anchors", [Z[:2]]),
        (metrics.gem_backward_transfer, "matrix", [[[10, 10], *MATRIX]]),
    ],
)
def test_what_only_some_functions_refuse(function, name, values):
    for value in values:
        refuses(function, name, value)


@pytest.mark.parametrize(
    ("function", "changes"),
    [
        (attacks.pgd, {"epsilon": 8.0}),
        (attacks.pgd, {"step_size": -0.1}),
        (attacks.pgd, {"steps": -1}),
        (attacks.apgd, {"epsilon": -0.1}),
        (attacks.margin, {"labels": Y - 3}),
        (attacks.dlr, {"labels": Y + 3}),
        (losses.cross_entropy, {"labels": Y + 0.5}),
        (losses.cross_entropy, {"labels": Y - 1}),
        (losses.cross_entropy, {"logits": np.zeros((3, 200)), "labels": np.int8(Y - 1)}),
        (losses.cross_entropy, {"class_mask": ~ALL}),
        (losses.distillation, {"temperature": -2.0}),
        (losses.proxy_loss, {"scale": 0.0}),
        (losses.proxy_distribution, {"proxy_mask": ~ALL}),
        (losses.unlabeled_contrast, {"temperature": -0.1}),
        (augment.random_view, {"images": 255 * IMAGES}),
        (augment.random_view, {"grayscale": 20.0}),
        (kmeans.cosine_kmeans, {"rounds": 0}),
    ],
)
def test_a_traced_value_out_of_range_gives_nan(function, changes):
    assert np.isnan(jax.tree.leaves(traced(function, **changes))[0]).all()


@pytest.mark.parametrize(
    ("attack", "objective"), [(attacks.pgd, total), (attacks.apgd, judged)], ids=["pgd", "apgd"]
)
def test_an_attack_stays_within_epsilon(attack, objective):
    def half_undefined(x):
        return objective(jnp.where(x > 0.5, jnp.sqrt(x - 0.5), 0))  # Its gradient is NaN below.

    run = jax.jit(lambda x: call(attack, objective=half_undefined, images=x, steps=10))
    for images in (IMAGES, 6 * IMAGES - 3):
        moves = run(images) - images
        assert np.abs(moves).max() <= EPSILON + 1e-6
        np.testing.assert_allclose(moves[(images > 0.6) & (images < 0.9)], EPSILON, atol=1e-6)


def test_a_masked_image_of_nan_does_not_reach_a_robust_gradient():
    def loss(weights):
        images, mask = np.concatenate([IMAGES[:2], IMAGES[2:] * np.nan]), Y < 2
        return losses.robust_consistency(KEY, lambda x: model(x) @ weights, images, mask=mask)

    assert np.isfinite(jax.jit(jax.grad(loss))(Z)).all()


def test_what_cannot_be_nan_is_left_out():
    lost = np.where(Y[:, None] == 1, np.nan, Z)
    for ring in (-1, 2):
        stored = traced(memory.add_to_ring, ring=ring)
        assert not stored.filled.any() and not stored.offered.any()
    too_large = ITEMS | {"x": BYTES + np.int32(256) * (Y == 1)[:, None, None, None]}
    assert traced(memory.add_to_ring, items=too_large).items["y"][:2].tolist() == [0, 2]
    assert traced(losses.distillation, class_mask=~ALL) == 0
    assert traced(kmeans.cosine_kmeans, centroid_mask=~ALL)[1].tolist() == [-1] * 3
    assert traced(kmeans.cosine_kmeans, points=lost)[1][1] == -1
    assert (traced(neighbors.vote, features=lost) < 0).tolist() == [False, True, False]
    found = call(neighbors.offer, features=lost)
    assert sorted(found.rows.ravel()) == [-1] * 4 + [0, 2]
    assert np.array_equal(call(neighbors.offer, found=found, features=lost).rows, found.rows)
    assert call(metrics.open_space_risk, confidence=[np.nan, 0.6]) is None


@pytest.mark.parametrize("function", [attacks.margin, losses.labeled_contrast])
@pytest.mark.parametrize("how", [call, traced])
def test_whole_floats_are_labels_too(function, how):
    assert np.array_equal(how(function, labels=np.float32(Y)), how(function, labels=Y))


@pytest.mark.parametrize(
    ("function", "changes"),
    [
        (attacks.pgd, {"epsilon": np.full(3, EPSILON)}),
        (losses.cross_entropy, {"class_mask": True}),
        (losses.labeled_contrast, {"labels": Y + 0.5}),
        (memory.add_to_ring, {"items": ITEMS | {"x": BYTES.astype(np.int32)}}),
    ],
)
def test_what_release_0_1_0_took_rightly_is_still_taken(function, changes):
    found, wanted = traced(function, **changes), call(function)
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(wanted), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-5)


def test_half_precision_does_not_blur_a_vote():
    bank = jnp.bfloat16(np.array([[100, 100], [100, 101]]))
    assert neighbors.vote(bank, bank, Y[:2], 1).tolist() == [0, 1]


def test_bytes_do_not_wrap_around_in_a_distance():
    bank, features = np.uint8([[16], [99]]), np.uint8([[100]])
    assert neighbors.vote(features, bank, Y[:2], 1) == 1
    found = neighbors.offer(neighbors.start_query(features, 1), features, bank, Y[:2])
    assert found.rows == 1


def test_the_checks_raise_no_false_alarm_when_nans_are_hunted():
    with jax.disable_jit(), jax.debug_nans(True):
        assert np.isfinite(call(attacks.margin)).all()
