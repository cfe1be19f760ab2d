"""The defining mechanism of each supervised online baseline."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize

from ocl_jax.data import Batch, Task
from ocl_jax.errors import UserError
from ocl_jax.methods import METHODS
from ocl_jax.methods.online import gem, gss, icarl, vr_mcl
from ocl_jax.methods.state import network
from ocl_jax.training import loop
from tests.support import (
    Transparent,
    begun,
    digits,
    first_batches,
    history,
    initial,
    key,
    same,
    small,
    step_once,
)


def make(name, **fields):
    return small(METHODS[name], **fields)


def class_il(name):
    return make(name, class_il=True, updates_per_batch=2)


def with_items(state, **items):
    return state.replace(
        memory=state.memory.replace(items=state.memory.items | jax.device_put(items))
    )


def loss_of(method, state, data):
    return method.loss(key(), state, first_batches(method, state, data), data.task)


@pytest.mark.parametrize(
    ("classes", "others", "dvc", "refresh", "openacl"),
    [
        (6, 1094106, 1096544, 2188212, (10, 1094740)),
        (80, 1106020, 1136948, 2212040, (100, 1109140)),
        (120, 1112460, 1158788, 2224920, (200, 1125140)),
    ],
)
def test_parameter_counts_are_those_of_table_7(classes, others, dvc, refresh, openacl):
    def count(name, extra=None, **fields):
        method = METHODS[name](num_classes=classes, num_tasks=2, **fields)
        state = jax.eval_shape(lambda: method.init(key(), (32, 32, 3)))
        return sum(x.size for x in jax.tree.leaves((state.params, state.extras.get(extra))))

    assert (count("gem"), count("dvc"), count("refresh", "fisher")) == (others, dvc, refresh)
    assert count("openacl", num_proxies=openacl[0]) == openacl[1]


def test_a_method_refuses_a_setting_in_which_it_is_not_defined():
    with pytest.raises(UserError, match="Task-IL method"):
        class_il("independent")
    with pytest.raises(UserError, match="Class-IL method"):
        make("gss")


def test_independent_changes_only_the_current_tasks_network():
    before, after = (state.extras["networks"] for state in history(make("independent"))[2:4])
    for old, new in zip(*map(jax.tree.leaves, (before, after)), strict=True):
        assert [not np.array_equal(a, b) for a, b in zip(old, new, strict=True)] == [0, 0, 1, 0]


def test_independent_starts_warm_with_fresh_statistics_and_only_at_its_first_step():
    method = make("independent")
    (state, data), (untrained, previous, *_) = begun(method, 1), history(method)
    fresh = jax.tree.map(lambda x: x[1], untrained.extras["networks"])
    assert same(network(state), {"params": previous.params, "batch_stats": fresh["batch_stats"]})
    assert same(state.extras, previous.extras)
    cold, _ = dataclasses.replace(method, warm_start=False).begin_task(key(), previous, data)
    assert same(network(cold), fresh)


@pytest.mark.parametrize(
    ("gradient", "margin", "expected"),
    [([-0.1, 1], 0.5, [0.4, 1]), ([-1.0, 1], 0.0, [-0.001, 1]), ([0.1, 1], 0.5, [0.1, 1])],
)
def test_gems_projection_by_hand(gradient, margin, expected):
    rows = jnp.array([[1.0, 0], [0, 0]])
    projected, _ = jax.jit(gem.project)(jnp.array(gradient), rows, margin, 1e-3)
    np.testing.assert_allclose(projected, expected, atol=1e-5)


def test_gems_projection_agrees_with_an_exact_solver():
    rng = np.random.default_rng(0)
    for _ in range(10):
        rows = rng.normal(size=(6, 40)) + rng.normal(size=40)
        gradient = rng.normal(size=40) - 5 * rows.mean(0)
        # As least squares in the dual's excess over the margin.
        design = np.vstack([rows.T, 1e-3**0.5 * np.eye(6)])
        target = -np.append(gradient, np.zeros(6)) - design @ np.full(6, 0.5)
        dual = 0.5 + scipy.optimize.nnls(design, target)[0]
        projected, figures = jax.jit(gem.project)(gradient, rows, 0.5, 1e-3)
        np.testing.assert_allclose(projected, gradient + dual @ rows, atol=2e-3)
        assert figures["projected"] == 1 and figures["dual_residual"] <= 1e-5


def test_gem_steps_against_no_earlier_tasks_gradient_where_a_plain_step_would():
    method = class_il("gem")
    state, data = begun(method)

    @jax.jit
    def overlaps(batches):
        def gradient(batch):
            return method.gradient(method.loss, key(), state, {"labeled": batch}, data.task)[0]

        items, flat = state.memory.items, lambda tree: jax.flatten_util.ravel_pytree(tree)[0]
        rings = Batch(items["images"], items["labels"], state.memory.filled)
        rings = jax.tree.map(lambda x: x.reshape(4, 20, *x.shape[1:])[:3], rings)
        rows = jax.vmap(lambda ring: flat(gradient(ring)))(rings)
        after, _ = method.update(key(), state, batches, data.task, 1.0)
        taken = flat(state.params) - flat(after.params)
        return rows @ flat(gradient(batches["labeled"])), rows @ taken

    plain, projected = overlaps(first_batches(method, state, data))
    assert plain.min() < -0.01 and projected.min() > -0.01


def test_herding_keeps_the_running_mean_nearest():
    assert icarl.herding(np.array([[0.0], [1], [5]]), 9).tolist() == [1, 2, 0]


def test_icarl_cuts_old_classes_to_their_first_exemplars():
    first, second = (state.memory for state in history(make("online_icarl"))[1:3])
    assert np.bincount(second.items["labels"][second.filled]).tolist() == [20] * 4
    assert np.array_equal(second.items["images"][20:40], first.items["images"][40:60])


def test_icarl_predicts_by_the_nearest_mean_whatever_the_bias():
    method, data = class_il("online_icarl"), digits().tasks[-1]
    state, pixels = history(method)[-2], next(data.labeled.batches(50)).pixels
    head = state.params["head"]
    biased = state.replace(params=state.params | {"head": head | {"bias": head["bias"] + 9}})
    biased.params["head"]["bias"] = biased.params["head"]["bias"].at[0].add(50)
    plain, shifted = (
        method.predict(method.end_task(key(), s, data), pixels, data.task).argmax(1)
        for s in (state, biased)
    )
    assert np.array_equal(plain, shifted) and set(plain.tolist()) >= {6, 7}


def test_icarl_distils_from_the_stored_logits_of_each_old_task_alone():
    method = make("online_icarl")
    state, data = begun(method)
    logits, loss = state.memory.items["logits"], jax.jit(lambda s: loss_of(method, s, data)[0])
    elsewhere = logits.at[:, 6].add(5) + 3
    assert loss(with_items(state, logits=elsewhere)) == pytest.approx(float(loss(state)), 1e-4)
    assert loss(with_items(state, logits=-logits)) > loss(state) + 1


def test_gss_evicts_redundant_slots_and_never_the_most_distinct():
    stored = jnp.array([-0.5, 0.1, 0.5, 0.9])
    contest = jax.jit(jax.vmap(gss.contest, (0, None, None)))
    slots, wins = contest(jax.random.split(key(), 2000), stored, jnp.array([-1.0, 0.9]))
    shares = np.bincount(slots[:, 0], minlength=4) / 2000
    np.testing.assert_allclose(shares, [0, 0.6 / 3, 1 / 3, 1.4 / 3], atol=0.03)
    assert (slots != 0).all() and (slots[:, 0] != slots[:, 1]).all() and wins[:, 0].all()
    assert wins[slots[:, 1] == 3, 1].mean() == pytest.approx(0.5, abs=0.06)


def test_a_full_gss_memory_takes_opposing_images_but_no_copies():
    method, data = class_il("gss"), digits().tasks[0]
    state, one = initial(method), data.labeled.take(np.zeros(80, int))
    state = with_items(state, images=one.images, labels=one.labels, scores=np.linspace(0, 1, 80))
    state = state.replace(memory=state.memory.replace(filled=one.mask))
    store = jax.jit(method.store)

    def taken(label):
        items = {"images": one.images[:10], "labels": np.full(10, label, np.int32)}
        return store(key(), state, items, one.mask[:10], data.task).extras["replaced"]

    assert taken(one.labels[0]) == 0 and taken(one.labels[0] + 1) >= 3


def test_der_matches_raw_logits_by_their_mean_square():
    method = make("der", backbone=Transparent())
    state, data = initial(method), digits().tasks[0]
    images = data.labeled.take(np.arange(80)).images
    logits = method.predict(state, images / 255, data.task)
    state = with_items(state, images=jnp.asarray(images))
    state = state.replace(memory=state.memory.replace(filled=np.ones(80, bool)))
    loss = jax.jit(lambda shift: loss_of(method, with_items(state, logits=logits + shift), data)[0])
    assert loss(2.0) - loss(0.0) == pytest.approx(0.3 * 2**2, 1e-4)


def test_only_der_plus_plus_reads_the_stored_labels():
    for method, reads in ((make("der"), False), (make("der", label_weight=0.5), True)):
        state, data = begun(method)
        scrambled = with_items(state, labels=state.memory.items["labels"] ^ 1)
        plain, other = (step_once(method, s, data).params for s in (state, scrambled))
        assert same(plain, other) != reads


def test_der_stores_the_logits_from_before_the_update_and_never_renews_them():
    method = make("der")
    state, data = begun(method)
    batch, stored = first_batches(method, state, data)["labeled"], state.memory.items["logits"]
    after = step_once(method, state, data).memory.items["logits"]
    expected = method.logits(state, method.forward(state, batch.pixels, batch.mask)[0])
    np.testing.assert_allclose(after[60:70], expected, atol=1e-5)
    assert np.array_equal(after[:60], stored[:60])


def test_er_ace_spares_absent_old_classes_except_in_the_replay():
    method, data = class_il("er_ace"), digits().tasks[1]
    state = history(method)[2]
    batches = {"labeled": data.labeled.take(np.flatnonzero(data.labeled.labels == 2)[:10])}

    @jax.jit
    def moved(filled):
        at = state.replace(memory=state.memory.replace(filled=filled))
        return method.gradient(method.loss, key(), at, batches, data.task)[0]["head"]["kernel"]

    assert state.extras["highest"] == 3
    assert moved(np.zeros(80, bool)).any(0).tolist() == [False] * 2 + [True] * 6
    assert moved(state.memory.filled).any(0).all()


def test_refresh_moves_each_tensor_up_the_gradient_by_a_share_of_its_norm():
    method = make("refresh", unlearning_rate=1e-2, noise=0.0, backbone=Transparent())
    state, data = initial(method), digits().tasks[0]
    batches, update = first_batches(method, state, data), jax.jit(method.update)
    grads = jax.jit(lambda: method.gradient(method.loss, key(), state, batches, data.task)[0])()
    for fisher, share in ((0.0, 1), (1000.0, 0.5)):
        at = state.keeping(fisher=jax.tree.map(lambda x, f=fisher: x + f, state.extras["fisher"]))
        after = update(key(), at, batches, data.task, 0.0)[0].params["head"]
        for name, x in state.params["head"].items():
            ascent = grads["head"][name] / np.linalg.norm(grads["head"][name])
            expected = x + share * 1e-2 * np.linalg.norm(x) * ascent
            np.testing.assert_allclose(after[name], expected, atol=1e-6)


def test_refresh_squares_each_stored_images_own_gradient():
    method, data = make("refresh"), digits().tasks[0]
    state = history(method)[1]
    images, labels = (state.memory.items[name][:20] for name in ("images", "labels"))
    p = np.asarray(jax.nn.softmax(method.predict(state, images / 255, data.task)[:, :2]))
    expected = (p[np.arange(20), labels, None] * (p - np.eye(2)[labels]) ** 2).mean(0)
    np.testing.assert_allclose(state.extras["fisher"]["head"]["bias"][:2], expected, 1e-3)


def test_vr_mcl_differentiates_through_every_inner_step():
    curvature, start = np.array([0.5, 0.8], np.float32), np.array([0.6, -0.9], np.float32)

    def gradient(scale):
        def inner(x, _):
            return scale * (curvature * x * x).sum() / 2

        return jax.grad(vr_mcl.meta_loss)(start, 0.3, jnp.zeros(2), inner, lambda x: x.sum())

    shrink = 1 - 0.3 * curvature
    np.testing.assert_allclose(gradient(1), (shrink + shrink**2) / 2, 1e-5)
    np.testing.assert_allclose(gradient(100), 1, 1e-5)  # Every entry is clipped.


def test_vr_mcl_corrects_its_direction_by_the_previous_weights_gradient_on_the_same_batch():
    method = make("vr_mcl")
    state, data = begun(method)
    earlier, bias = history(method)[-3].params, lambda tree: np.asarray(tree["head"]["bias"])

    def direction(**extras):
        return bias(step_once(method, state.keeping(**extras), data).extras["direction"])

    now = direction(started=np.False_)
    before = step_once(method, state.replace(params=earlier).keeping(started=np.False_), data)
    expected = now + 0.15 * (bias(state.extras["direction"]) - bias(before.extras["direction"]))
    np.testing.assert_allclose(direction(previous=earlier), expected, atol=1e-6)
    after = step_once(method, state, data)
    np.testing.assert_allclose(
        bias(after.params), bias(state.params) - 0.05 * bias(after.extras["direction"]), atol=1e-6
    )
    assert same(after.extras["previous"], state.params)
    assert not same(after.extras["rates"], state.extras["rates"])


def test_vr_mcls_incoming_rows_meet_no_past_class_and_replayed_ones_no_future_class():
    query = Batch(None, jnp.array([2, 0]), jnp.ones(2, bool))
    task = Task.at(1, np.arange(8) // 2)
    loss = class_il("vr_mcl").query_loss(jnp.zeros((2, 8)), query, 1, task)
    assert float(loss) == pytest.approx((np.log(6) + 0.5 * np.log(4)) / 2)


def test_every_method_gets_the_same_labeled_batches_and_memory_budget():
    data, reference = digits().tasks[1], None
    for name in ("single", "er", "gem", "online_icarl", "dvc", "orca", "fact", "openacl"):
        method = make(name)
        plan = method.phases(None, data)[-1].plan(np.random.default_rng(0))["labeled"].indices
        reference = plan if reference is None else reference
        assert np.array_equal(plan, reference)
        memory = jax.eval_shape(lambda m=method: m.init(key(), (8, 8, 3))).memory
        assert name == "single" or len(memory.filled) == 80
    assert loop.count_steps(method, None, data) == 2 * len(reference)
