"""The losses against OpenACL's equations, written out as loops in float64."""

import jax
import numpy as np
import pytest

from ocl_jax import losses


def sim(a, b):
    return a @ b / (np.linalg.norm(a) * np.linalg.norm(b))


def softmax_loss(logits, labels, allowed):
    terms = []
    for row, label, classes in zip(logits, labels, allowed, strict=True):
        total = sum(np.exp(row[c]) for c in np.flatnonzero(classes))
        terms.append(-np.log(np.exp(row[label]) / total))
    return np.mean(terms)


def eq2(features, proxies, labels, allowed, s=10.0):
    logits = [[sim(g, h) * s for g in proxies] for h in features]
    return softmax_loss(logits, labels, allowed)


def eq3(features, proxies, s=10.0):
    weights = np.array([[np.exp(sim(g, h) * s) for g in proxies] for h in features])
    return weights / weights.sum(axis=1, keepdims=True)


def share(views, i, j, kappa):
    """The fraction inside Eqs. 4 and 5, for anchor i and positive j."""
    others = [k for k in range(len(views)) if k != i]
    total = sum(np.exp(sim(views[i], views[k]) / kappa) for k in others)
    return np.exp(sim(views[i], views[j]) / kappa) / total


def eq4(first, second, kappa=0.07):
    views, n = [*first, *second], len(first)
    return np.mean([-np.log(share(views, i, (i + n) % (2 * n), kappa)) for i in range(2 * n)])


def eq5(first, second, labels, kappa=0.07):
    views, labels = [*first, *second], [*labels, *labels]
    terms = []
    for i, label in enumerate(labels):
        positives = [j for j, other in enumerate(labels) if j != i and other == label]
        terms.append(-np.log(np.mean([share(views, i, j, kappa) for j in positives])))
    return np.mean(terms)


ROWS, WIDTH, PROXIES = 6, 5, 7
LABELS = np.array([0, 3, 3, 1, 3, 0], np.int32)
ALL = np.ones(ROWS, bool)
SOME = np.array([False, True, True, False, True, True])

# One signature for every loss and its reference: two views `[2, N, d]`, proxies and labels.
LOSSES = {
    "cross_entropy": lambda x, g, y, mask: losses.cross_entropy(x[0], y, mask=mask),
    "proxy_loss": lambda x, g, y, mask: losses.proxy_loss(x[0], g, y, mask=mask),
    "unlabeled_contrast": lambda x, g, y, mask: losses.unlabeled_contrast(*x, mask=mask),
    "labeled_contrast": lambda x, g, y, mask: losses.labeled_contrast(*x, y, mask=mask),
}
REFERENCES = {
    "cross_entropy": lambda x, g, y: softmax_loss(x[0], y, np.ones(x[0].shape)),
    "proxy_loss": lambda x, g, y: eq2(x[0], g, y, np.ones((len(y), len(g)))),
    "unlabeled_contrast": lambda x, g, y: eq4(*x),
    "labeled_contrast": lambda x, g, y: eq5(*x, y),
}
COMPILED = {name: jax.jit(jax.value_and_grad(loss, (0, 1))) for name, loss in LOSSES.items()}
each_loss = pytest.mark.parametrize("name", LOSSES)


def draw(seed):
    rng = np.random.default_rng(seed)
    return rng.normal(size=(2, ROWS, WIDTH)), rng.normal(size=(PROXIES, WIDTH))


def run(name, views, proxies, labels=LABELS, mask=ALL):
    """The loss, and its gradients in the views and in the proxies."""
    value, grads = jax.device_get(COMPILED[name](views, proxies, labels, mask))
    return value, *grads


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5, equal_nan=False)


@each_loss
@pytest.mark.parametrize("mask", [ALL, SOME], ids=["whole", "masked"])
@pytest.mark.parametrize("labels", [LABELS, np.full_like(LABELS, 2)], ids=["mixed", "one_class"])
def test_value_and_gradient_are_the_equations_on_the_unmasked_rows(name, mask, labels):
    def reference(views, proxies):
        return REFERENCES[name](views[:, mask], proxies, labels[mask])

    for seed in range(3):
        (views, proxies), (dv, dp), h = draw(seed), draw(100 + seed), 1e-6
        value, views_grad, proxies_grad = run(name, views, proxies, labels, mask)
        assert_close(value, reference(views, proxies))
        above = reference(views + h * dv, proxies + h * dp)
        below = reference(views - h * dv, proxies - h * dp)
        slope = (views_grad * dv).sum() + (proxies_grad * dp).sum()
        assert_close(slope, (above - below) / (2 * h))


@each_loss
@pytest.mark.parametrize("junk", [0.0, 1e30, np.inf, np.nan])
def test_masked_rows_have_no_effect_whatever_they_hold(name, junk):
    views, proxies = draw(0)
    clean = run(name, views, proxies, mask=SOME)
    views[:, ~SOME] = junk
    labels = LABELS.copy()
    labels[~SOME] = [-1, 99]
    dirty = run(name, views, proxies, labels, SOME)
    for actual, expected in zip(dirty, clean, strict=True):
        assert_close(actual, expected)
    assert not dirty[1][:, ~SOME].any()


@each_loss
def test_a_wholly_masked_batch_gives_zero_and_no_gradient(name):
    views, proxies = draw(0)
    for result in run(name, views * np.nan, proxies, mask=~ALL):
        np.testing.assert_array_equal(result, 0)


@each_loss
def test_nan_in_a_real_row_reaches_the_loss(name):
    # Training stops on a non-finite loss, so a diverged network must not look like zero vectors.
    views, proxies = draw(0)
    views[0, 2] = np.nan
    assert np.isnan(run(name, views, proxies)[0])


@pytest.mark.parametrize(
    ("name", "choices"),
    [
        ("cross_entropy", WIDTH),
        ("proxy_loss", PROXIES),
        ("unlabeled_contrast", 2 * ROWS - 1),
        ("labeled_contrast", 2 * ROWS - 1),
    ],
)
def test_zero_vectors_give_the_loss_of_a_uniform_guess(name, choices):
    value, *grads = run(name, *(0 * array for array in draw(0)))
    assert_close(value, np.log(choices))
    assert all(np.isfinite(grad).all() for grad in grads)


@each_loss
@pytest.mark.parametrize("length", [0.0, 1e-30, 1e-11, 1e15])
def test_one_vector_of_extreme_length_leaves_everything_finite(name, length):
    views, proxies = draw(0)
    views[0, 1] *= length
    proxies[3] *= length
    assert all(np.isfinite(result).all() for result in run(name, views, proxies))


@pytest.mark.parametrize("name", ["unlabeled_contrast", "labeled_contrast"])
def test_a_lone_image_has_nothing_to_contrast_with(name):
    for result in run(name, *draw(0), mask=np.arange(ROWS) == 4):
        assert_close(result, 0)


def test_one_class_gives_a_constant_labeled_contrast():
    # Every other view is a positive, so their mean share is 1 / (2N - 1). A mean outside the
    # logarithm would depend on the views.
    value, grad, _ = run("labeled_contrast", *draw(0), labels=np.zeros_like(LABELS))
    assert_close(value, np.log(2 * ROWS - 1))
    assert_close(grad, 0)


def test_the_whole_objective_with_other_temperatures():
    def objective(views, proxies):
        p = [losses.proxy_distribution(view, proxies, scale=4.0) for view in views]
        return p[0], [
            losses.proxy_loss(views[0], proxies, LABELS, scale=4.0),
            losses.unlabeled_contrast(*p, temperature=0.5),
            losses.labeled_contrast(*p, LABELS, temperature=0.005),
        ]

    views, proxies = draw(1)
    distribution, terms = jax.jit(objective)(views, proxies)
    p = [eq3(view, proxies, s=4.0) for view in views]
    supervised = eq2(views[0], proxies, LABELS, np.ones((ROWS, PROXIES)), s=4.0)
    assert_close(distribution, p[0])
    # exp(1 / 0.005) overflows float32.
    assert_close(terms, [supervised, eq4(*p, kappa=0.5), eq5(*p, LABELS, kappa=0.005)])


@pytest.mark.parametrize("per_row", [False, True])
def test_a_proxy_mask_takes_proxies_out_of_the_softmax(per_row):
    (features, _), proxies = draw(2)
    allowed = np.isin(np.arange(PROXIES), [0, 1, 3, 5])
    if per_row:
        tasks = np.array([0, 1, 0, 1, 2, 0, 2])
        allowed = tasks[LABELS, None] == tasks

    def masked(g):
        p = losses.proxy_distribution(features, g, proxy_mask=allowed)
        return losses.proxy_loss(features, g, LABELS, proxy_mask=allowed), p

    (value, p), grad = jax.device_get(jax.jit(jax.value_and_grad(masked, has_aux=True))(proxies))
    rows = np.broadcast_to(allowed, (ROWS, PROXIES))
    weights = eq3(features, proxies) * rows
    assert_close(value, eq2(features, proxies, LABELS, rows))
    assert_close(p, weights / weights.sum(axis=1, keepdims=True))
    np.testing.assert_array_equal(grad.any(axis=1), rows.any(axis=0))


def test_half_precision_inputs_are_computed_in_float32():
    views, proxies = (np.float16(300 * array) for array in draw(3))  # Their squares overflow.
    names = ["proxy_loss", "unlabeled_contrast", "labeled_contrast"]
    values = jax.jit(lambda x, g: [LOSSES[n](x, g, LABELS, None) for n in names])(views, proxies)
    for name, value in zip(names, values, strict=True):
        assert (value.shape, value.dtype) == ((), np.float32)
        assert_close(value, REFERENCES[name](np.float64(views), np.float64(proxies), LABELS))


def test_vmap_within_pmap_with_gradients_averaged_over_the_devices():
    def step(views, proxies, mask):
        results = {}
        for name, loss in LOSSES.items():
            value, grads = jax.value_and_grad(loss, (0, 1))(views, proxies, LABELS, mask)
            results[name] = value, grads[0], jax.lax.pmean(grads[1], "devices")
        return results

    views = np.array([[draw(4)[0], draw(5)[0]], [draw(6)[0], draw(7)[0]]])
    proxies, masks = draw(4)[1], np.array([[ALL, SOME], [~SOME, ~ALL]])
    mapped = jax.pmap(jax.vmap(step, (0, None, 0)), "devices", in_axes=(0, None, 0))
    results = jax.device_get(mapped(views, proxies, masks))
    for name, (values, views_grads, proxies_grads) in results.items():
        for i in range(2):
            a, b = (run(name, views[d, i], proxies, mask=masks[d, i]) for d in range(2))
            assert_close(values[:, i], [a[0], b[0]])
            assert_close(views_grads[:, i], [a[1], b[1]])
            assert_close(proxies_grads[:, i], [(a[2] + b[2]) / 2] * 2)


@pytest.mark.parametrize("name", ["cross_entropy", "proxy_loss", "labeled_contrast"])
def test_a_column_of_labels_is_refused_not_broadcast(name):
    with pytest.raises(ValueError, match=r"\(6, 1\)"):
        run(name, *draw(0), labels=LABELS[:, None])


def test_views_of_unequal_length_are_refused():
    (first, second), _ = draw(0)
    with pytest.raises(ValueError, match=r"\(6, 5\), \(4, 5\)"):
        jax.jit(losses.unlabeled_contrast)(first, second[:4])
