"""The offline protocol, and what defines each of its baselines."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ocl_jax import augment
from ocl_jax.data import ImageSet, Task, plans
from ocl_jax.errors import UserError
from ocl_jax.methods import METHODS
from ocl_jax.methods.inference import features_of
from ocl_jax.methods.offline import dmc, icarl, il2m
from ocl_jax.methods.offline.base import OfflineMethod
from ocl_jax.methods.readouts import all_scores
from ocl_jax.methods.state import network
from ocl_jax.presets import offline_config
from ocl_jax.training import loop
from tests.support import (
    accuracies,
    begun,
    first_batches,
    history,
    initial,
    key,
    same,
    small,
    stages,
)

CASES = {name: small(cls) for name, cls in METHODS.items() if issubclass(cls, OfflineMethod)}
TASK = Task.at(1, [0, 0, 1, 1, 2, 2])


def old_accuracy(method):
    return np.mean(accuracies(method, history(method)[-1])[:-1])


@pytest.mark.parametrize(("ratio", "repeats"), [(0, 1), (0.01, 1), (0.5, 2), (2, 5)])
def test_an_epoch_repeats_the_stored_images_up_to_their_ratio(ratio, repeats):
    state, data = begun(CASES["il2m"])
    data = dataclasses.replace(data, labeled=data.labeled.select(slice(80)))  # 36 are stored.
    method = dataclasses.replace(CASES["il2m"], stored_ratio=ratio)
    counts = np.bincount(method.training_images(state, data).labels)
    assert counts[:6].tolist() == [6 * repeats] * 6 and counts[6:].sum() == 80
    assert len(method.training_images(*begun(CASES["il2m"], 0))) == len(stages(method)[0].labeled)


@pytest.mark.parametrize("name", sorted(set(CASES) - {"lwf_mc"}))
def test_every_method_with_old_images_or_a_pool_remembers(name):
    assert old_accuracy(CASES[name]) > (30 if name == "dmc" else 55)


def test_the_rate_drops_at_the_papers_epochs():
    method = METHODS["mt_upper"](num_classes=8, num_tasks=4)
    rates = method.rates(np.array([0, 59.99, 60, 79.99, 80]) / method.epochs)
    np.testing.assert_allclose(rates, [1e-2, 1e-2, 1e-3, 1e-3, 1e-4])


def test_a_task_starts_without_momentum():
    before, after = history(CASES["lwf_mcmb"])[-2], begun(CASES["lwf_mcmb"])[0]
    assert all(x.any() for x in jax.tree.leaves(before.opt_state))
    assert not any(x.any() for x in jax.tree.leaves(after.opt_state))


@pytest.mark.parametrize(("name", "moved"), [("cil_qud", 2), ("lwf_mc", 8)])
def test_future_outputs_are_spared_the_decay_unless_they_are_trained(name, moved):
    heads = (jax.tree.leaves(state.params["head"]) for state in history(CASES[name])[:2])
    for before, after in zip(*heads, strict=True):
        assert np.flatnonzero((before != after).reshape(-1, 8).any(0)).tolist() == [*range(moved)]


@pytest.mark.parametrize(
    ("fields", "index", "picked"),
    [
        ({}, 3, 1),
        ({"pick_last_task": False}, 2, 1),
        ({"pick_last_task": False}, 3, 3),
        ({"pick_model": False}, 2, 3),
    ],
)
def test_the_earliest_best_epoch_is_picked_with_its_statistics(fields, index, picked, monkeypatch):
    method = small(OfflineMethod, **fields)
    state, data = initial(CASES["mt_upper"]), stages(method)[index]
    assert set(data.validation.labels) == set(range(2 * index + 2))
    right = iter([5, 9, 9, 7])

    def scripted(self, state, images):
        return np.eye(8)[images.labels ^ (np.arange(len(images)) >= next(right))]

    monkeypatch.setattr("ocl_jax.methods.offline.base.logits_of", scripted)
    (phase,) = method.phases(state, data)
    for epoch in range(4):
        stamped = jax.tree.map(lambda x, e=epoch: np.full_like(x, e), network(state))
        state = phase.after_epoch(key(), state.replace(**stamped), epoch)
    final = network(method.end_task(key(), state, data))
    assert all((x == picked).all() for x in jax.tree.leaves(final))


@pytest.mark.parametrize("name", ["lwf_mcmb", "icarl", "cil_qud", "vanilla"])
def test_exemplars_are_distinct_training_images_of_their_class_and_never_change(name):
    method = CASES[name]
    states, data = history(method), stages(method)[0]
    first, last = (method.stored(state, data.task.seen) for state in (states[1], states[-1]))
    images = last.take(np.arange(len(last))).images
    assert np.array_equal(first.take(np.arange(len(first))).images, images)
    own = data.labeled.take(np.arange(len(data.labeled)))
    matches = (images[:, None] == own.images).all((2, 3, 4)).argmax(1)
    assert np.array_equal(own.images[matches], images)
    assert len(set(matches)) == 2 * method.stored_per_class
    assert np.array_equal(own.labels[matches], last.labels)


def with_few_ones(method, count):
    """Its first two tasks, in which the class 1 has only `count` images."""
    first, second = stages(method)[:2]
    labels = first.labeled.labels
    labeled = first.labeled.select((labels == 0) | (np.cumsum(labels == 1) <= count))
    tasks = dataclasses.replace(first, labeled=labeled), second
    return [
        dataclasses.replace(data, class_sizes=np.where(np.arange(8) == 1, count, data.class_sizes))
        for data in tasks
    ]


@pytest.mark.parametrize("name", ["icarl", "il2m", "vanilla", "cil_qud"])
def test_a_class_below_its_quota_stores_each_of_its_images_once(name, caplog):
    method, quota = CASES[name], CASES[name].stored_per_class
    first, second = with_few_ones(method, 4)
    state = loop.learn_task(method, history(method)[0], first)
    assert "has only 4 images" in caplog.text
    assert state.memory.filled.sum() == quota + 4
    replayed = method.training_images(state, second).select(slice(len(second.labeled), None))
    assert replayed.labels.tolist() == [0] * quota + [1] * 4
    ones = first.labeled.select(first.labeled.labels == 1)
    stored, given = replayed.take(quota + np.arange(4)), ones.take(np.arange(4))
    assert sorted(map(bytes, stored.images)) == sorted(map(bytes, given.images))
    foreseen = method.training_images(history(method)[0], second)
    assert len(foreseen) == len(second.labeled) + quota + 4
    assert loop.learn_task(method, state, second).memory.filled.sum() == 3 * quota + 4
    if name == "icarl":
        features = features_of(method, state, ones)
        mean = (features / np.linalg.norm(features, axis=1, keepdims=True)).mean(0)
        np.testing.assert_allclose(state.extras["means"][1], mean / np.linalg.norm(mean), atol=1e-5)


def test_a_class_without_images_is_refused():
    with pytest.raises(UserError, match="task 1 has no labeled training image"):
        CASES["icarl"].check(with_few_ones(CASES["icarl"], 0))


def test_no_epoch_is_picked_on_a_handful_of_images():
    method = CASES["lwf_mc"]
    state, data = history(method)[0], stages(method)[0]
    few = dataclasses.replace(data, validation=data.validation.select(slice(4)))
    assert method.keep_if_best(state, data, data.task.seen).extras["best_accuracy"] >= 0
    assert method.keep_if_best(state, few, data.task.seen).extras["best_accuracy"] < 0


def test_balanced_batches_give_classes_equal_turns_and_cycle_through_their_images():
    images = ImageSet.of(np.zeros((45, 1, 1, 3), np.uint8), [0] * 40 + [3] * 2 + [5] * 3)
    indices = plans.balanced(np.random.default_rng(0), images, 6, 10).indices
    assert (np.sort(images.labels[indices]) == [0, 0, 3, 3, 5, 5]).all()
    counts = np.bincount(indices.ravel())
    assert counts[:40].max() == 1 and counts[40:42].tolist() == [10, 10]


def test_a_view_is_a_shift_on_black_and_a_flip():
    image = np.zeros((1, 5, 5, 3), np.float32)
    image[0, 2, 0] = 1
    views = np.asarray(augment.crop_and_flip(key(), image.repeat(400, 0), padding=1))
    places = {(int(row), int(column)) for _, row, column in np.argwhere(views[..., 0])}
    assert places == {(row, column) for row in (1, 2, 3) for column in (0, 1, 3, 4)}
    assert set(views[..., 0].sum((1, 2))) == {0, 1}


def test_lwf_takes_old_targets_from_the_teacher_whatever_the_label():
    method = CASES["lwf_mcmb"]
    state, data = begun(method)
    batch = first_batches(method, state, data)["labeled"]
    loss = jax.jit(lambda s, b: method.loss(key(), s, {"labeled": b}, data.task)[0])
    zeros, threes, sevens = (
        loss(state, batch.replace(labels=0 * batch.labels + c)) for c in (0, 3, 7)
    )
    assert zeros == threes != sevens
    assert loss(state.keeping(teacher=network(initial(method))), batch) != loss(state, batch)
    assert same(state.extras["teacher"], network(history(method)[-2]))


def test_only_lwf_mcmb_trains_on_stored_images():
    for name, classes in (("lwf_mc", {6, 7}), ("lwf_mcmb", set(range(8)))):
        assert set(CASES[name].training_images(*begun(CASES[name])).labels) == classes


def test_herding_keeps_the_running_mean_nearest_the_classs():
    features = np.random.default_rng(0).normal(1, 1, (60, 8))
    features /= np.linalg.norm(features, axis=1, keepdims=True)
    picks = []
    for count in range(1, 11):
        errors = np.linalg.norm(
            (features[picks].sum(0) + features) / count - features.mean(0), axis=1
        )
        picks.append(next(row for row in errors.argsort() if row not in picks))
    assert icarl.herding(features, 10).tolist() == picks


def test_icarl_stores_the_herd_and_predicts_by_the_means_of_the_final_network():
    method = CASES["icarl"]
    state, data = history(method)[-1], stages(method)[-1]

    def directions(images):
        features = features_of(method, state, images)
        return features / np.linalg.norm(features, axis=1, keepdims=True)

    sevens = data.labeled.select(data.labeled.labels == 7)
    herd = sevens.take(icarl.herding(directions(sevens), 6))
    assert np.array_equal(state.memory.items["images"][-6:], herd.images)
    means = directions(method.stored(state, data.task.seen)).reshape(8, 6, -1).mean(1)
    means /= np.linalg.norm(means, axis=1, keepdims=True)
    nearest = np.linalg.norm(directions(data.validation)[:, None] - means, axis=2).argmin(1)
    headless = state.replace(params={**state.params, "head": initial(method).params["head"]})
    pixels = data.validation.take(np.arange(len(nearest))).pixels
    assert np.array_equal(method.predict(headless, pixels, data.task).argmax(1), nearest)


def test_il2m_scales_old_logits_only_when_a_new_class_wins():
    statistics = il2m.measure(
        il2m.no_statistics(6),
        np.array([[8.0, 0, 0, 0, 99, 0], [0, 4, 0, 0, 0, 0]]),
        np.array([0, 1]),
        Task.at(0, TASK.class_tasks),
    )
    later = np.array(
        [[2.0, 0, 9, 0, 0, 0], [0, 0, 0, 0, 0, 0], [0, 0, 3, 0, 0, 0], [0, 0, 0, 3, 0, 0]]
    )
    statistics = il2m.measure(statistics, later, np.arange(4), TASK)
    logits = jnp.array([[1.0, 1, 1.5, 0, 9, 0], [2, 1, 1.5, 0, 9, 0]])
    # Class 0: (8 / 2) * (3 / 6). Class 1's mean is now 0, so it is left alone.
    expected = [[2, 1, 1.5, 0, 9, 0], [2, 1, 1.5, 0, 9, 0]]
    np.testing.assert_allclose(il2m.rectify(logits, statistics, TASK), expected)


def test_il2m_renews_its_head_slows_down_and_uses_its_statistics():
    method = CASES["il2m"]
    (state, data), (*_, before, after) = begun(method), history(method)
    assert (state.params["head"]["kernel"] != before.params["head"]["kernel"]).all()
    assert method.phases(state, data)[0].learning_rates(np.zeros(1)) == method.learning_rate / 4
    assert same(after.extras["il2m"]["then"][:6], before.extras["il2m"]["then"][:6])
    scores = all_scores(method, after, data.labeled.take(np.arange(9)).pixels, data.task)
    assert (scores["il2m"] != scores["primary"]).any(0).tolist() == [True] * 6 + [False] * 2


@pytest.mark.parametrize("name", ["icarl", "il2m"])
def test_an_epoch_is_judged_by_the_readout_that_is_reported(name):
    method = small(METHODS[name], memory_per_class=200)  # So that herding keeps every image.
    state, data = history(method)[-1], stages(method)[-1]
    images = data.validation
    scores = all_scores(method, state, images.take(np.arange(len(images))).pixels, data.task)
    assert not np.allclose(scores["primary"], scores[method.main_readout], atol=1e-3)
    judged = method.picking_scores(state, data, images)
    np.testing.assert_allclose(judged, scores[method.main_readout], atol=1e-4)


@pytest.mark.parametrize("words", ["digits", "fast", "cifar100", "cifar10,imagenet32"])
def test_dmc_gets_as_many_unlabeled_images_as_the_query(words):
    ours, theirs = (offline_config(name, words).method for name in ("cil_qud", "dmc"))
    assert theirs.unlabeled_per_class == ours.queried_per_class


def test_the_word_fast_gives_every_method_one_network_optimiser_and_schedule():
    for name in CASES:
        config = offline_config(name, "fast").to_dict()
        assert config["optimizer"] == {"name": "muon", "momentum": 0, "weight_decay": 0}, name
        assert (config["model"]["name"], config["data"]["name"]) == ("fast", "cifar10")
        attacks = "attack_steps" in config["method"]
        has_two_batches = "regularizer" in config["method"]
        assert config["method"]["epochs"] == (1 if attacks else 2 if has_two_batches else 3), name
    assert offline_config("icarl", "fast,cifar100").data.name == "cifar100"
    with pytest.raises(UserError, match="fast and resnet32 exclude each other"):
        offline_config("icarl", "fast,resnet32")


def test_dmcs_targets_are_centred_for_each_image_and_teacher():
    old, new = (
        jnp.array([[1.0, 3, 7, 7, 7, 7], [0, 8, 1, 2, 3, 4]]),
        jnp.array([[9.0, 9, 10, 14, 9, 9]] * 2),
    )
    assert dmc.targets(old, new, TASK).tolist() == [[-1, 1, -2, 2, 0, 0], [-4, 4, -2, 2, 0, 0]]


def test_dmcs_student_starts_afresh_and_sees_unlabeled_images_alone():
    method = CASES["dmc"]
    state, data = begun(method)
    assert same(state.extras["teacher"], network(history(method)[-2]))
    assert list(first_batches(method, state, data)) == ["unlabeled"]
    student = method.phases(state, data)[0].after_epoch(key(), state, method.epochs - 1)
    assert same(student.extras["expert"], network(state))
    assert not same(student.params, state.params)
    with pytest.raises(UserError, match="pool is empty"):
        method.check([dataclasses.replace(data, pool=data.pool.select(slice(0)))])


def test_the_lower_bound_learns_from_the_memory_and_the_upper_from_everything():
    sizes = [len(CASES[n].training_images(*begun(CASES[n]))) for n in ("mt_lower", "mt_upper")]
    assert sizes == [8 * 6, len(stages(CASES["mt_upper"])[0].labeled)]


def test_mtat_trains_on_attacked_images():
    state, data = history(CASES["mt_lower"])[-1], stages(CASES["mt_lower"])[0]
    batches = first_batches(CASES["mt_lower"], state, data)
    plain, attacked = (
        jax.jit(CASES[name].loss)(key(), state, batches, data.task)[0]
        for name in ("mt_lower", "mtat_lower")
    )
    assert attacked > 1.1 * plain


def test_the_robust_upper_bound_adds_trades_on_queried_images():
    method = CASES["mtat_upper"]
    state, data = history(method)[-1], stages(method)[0]
    assert len(np.unique(state.extras["queried"])) == 8 * method.queried_per_class + 1
    batches, loss = first_batches(method, state, data), jax.jit(method.loss)
    heavier = jax.jit(dataclasses.replace(method, consistency_weight=5.0).loss)
    assert heavier(key(), state, batches, data.task)[0] > loss(key(), state, batches, data.task)[0]
