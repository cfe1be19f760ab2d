"""The defining mechanism of the add-ons, and of each baseline that learns from unlabeled images."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ocl_jax.data import Batch, Task, load_dataset
from ocl_jax.data.scenarios import scenario as scenarios
from ocl_jax.data.scenarios.scenario import Origin
from ocl_jax.errors import UserError
from ocl_jax.methods import METHODS, add_ons, views
from ocl_jax.methods.online import autonovel, distillmatch, dvc, fact, orca
from ocl_jax.models import ResNet
from ocl_jax.training import loop
from tests.support import (
    begun,
    digit_add_on,
    digits,
    first_batches,
    history,
    key,
    same,
    small,
    stages,
    step_once,
)

SUPERVISED = ["joint", "single", "independent", "online_icarl", "der", "gem", "gss", "er"]
SUPERVISED += ["er_ace", "refresh"]


def make(name, **fields):
    return small(METHODS[name], **fields)


def inverted(batch, rows=True):
    rows = np.broadcast_to(rows, batch.mask.shape)[:, None, None, None]
    return batch.replace(images=np.where(rows, 255 - batch.images, batch.images))


@pytest.mark.parametrize(
    "method",
    [
        *(make(name) for name in ("dvc", "orca", "autonovel")),
        *(make("er", add_on=digit_add_on(name)) for name in ("fixmatch", "simclr")),
    ],
    ids=["dvc", "orca", "autonovel", "fixmatch", "simclr"],
)
def test_the_unlabeled_images_reach_the_backbone(method):
    state, data = begun(method, 1)
    batches = first_batches(method, state, data)
    other = batches | {"unlabeled": inverted(batches["unlabeled"])}
    plain, changed = (step_once(method, state, data, b).params for b in (batches, other))
    assert not same(plain["backbone"], changed["backbone"])


@pytest.mark.parametrize("name", SUPERVISED)
def test_an_add_on_joins_the_loss_of_each_supervised_method(name):
    method = make(name, class_il=name == "gss", add_on=digit_add_on("simclr"))
    state, data = jax.eval_shape(lambda: method.init(key(), (8, 8, 3))), stages(method)[0]
    batches = first_batches(method, state, data)
    assert "simclr_loss" in jax.eval_shape(method.step, key(), state, batches, data.task, 0.1)[1]


@pytest.mark.parametrize("name", sorted(set(METHODS) - set(SUPERVISED)))
def test_the_other_methods_refuse_an_add_on_with_the_reason(name):
    with pytest.raises(UserError, match=r"takes no fixmatch: \w+"):
        make(name, add_on=digit_add_on("fixmatch"))


@pytest.mark.parametrize("method", [make("er", add_on=digit_add_on("simclr")), make("fact")])
def test_an_empty_pool_is_refused_before_training(method):
    data = digits().tasks[0]
    with pytest.raises(UserError, match="no unlabeled images"):
        method.check([dataclasses.replace(data, pool=data.pool.select(slice(0)))])


def test_fixmatch_averages_the_confident_rows_over_all_rows_and_spares_the_weak_view():
    weak = jnp.array([[3.0, 0, 9], [0.5, 0, 0], [0, 9, 0], [0, 1, 0]])
    mask, classes = jnp.array([True, True, False, True]), jnp.array([True, True, False])
    both = jax.jit(jax.value_and_grad(add_ons.fixmatch, (0, 1), has_aux=True))
    (loss, share), (to_weak, to_strong) = both(weak, jnp.zeros((4, 3)), mask, classes, 0.8)
    assert (float(loss), float(share)) == pytest.approx((np.log(2) / 3, 1 / 3))
    assert not to_weak.any() and to_strong[0, 0] < 0 and not to_strong[1:].any()
    (loss, _), (_, to_strong) = both(weak, jnp.zeros((4, 3)), mask, classes, 0.99)
    assert loss == 0 and not to_strong.any()


def test_each_strong_operation_does_what_its_name_says():
    image = np.random.default_rng(0).integers(40, 200, (16, 16, 3)) / np.float32(255)
    results = jax.jit(jax.vmap(views.operate, (None, 0, None, None)))(image, np.arange(14), 0.9, 1)
    same_, contrasted, equalized, solarized, posterized, *_ = results = np.asarray(results)
    np.testing.assert_allclose(same_, image, atol=1e-6)
    assert (contrasted.min(), contrasted.max()) == pytest.approx((0, 1))
    np.testing.assert_allclose(np.sort(equalized[..., 0], None), np.linspace(0, 1, 256), atol=0.03)
    np.testing.assert_allclose(solarized, 1 - image, atol=1e-6)
    assert len(np.unique(posterized)) == 2
    np.testing.assert_allclose(results[7], np.minimum(1.72 * image, 1), atol=1e-5)
    np.testing.assert_allclose(results[12][:, :12], image[:, 4:], atol=1e-6)
    assert (results[12][:, 12:] == 0.5).all()
    assert len({x.tobytes() for x in results}) == 14


def test_every_strong_view_has_a_grey_square_and_draws_of_its_own():
    images = jnp.full((40, 16, 16, 3), 0.9)
    strong = np.asarray(jax.jit(views.strong, static_argnums=2)(key(), images, True))
    assert ((strong == 0.5).all(3).sum((1, 2)) >= 16).all()
    assert len({x.tobytes() for x in strong}) == 40


def test_dvcs_agreement_spreads_the_mean_and_pulls_the_views_to_q():
    mask, uniform = jnp.ones(4, bool), jnp.full((3, 4, 4), 0.25)
    spread, collapsed = jnp.stack([jnp.eye(4)] * 3), jnp.zeros((3, 4, 4)).at[..., 0].set(1)
    values = [float(dvc.agreement(p, mask, 4.0)) for p in (uniform, spread, collapsed)]
    assert values == pytest.approx([-np.log(4), -np.log(4), 0], abs=1e-6)
    apart = dvc.agreement(spread.at[2].set(0.25), mask, 4.0)
    assert float(apart) == pytest.approx(4 * 1.5 / 4 - np.log(4))


def test_dvc_scores_the_growth_of_each_images_head_gradient():
    method = make("dvc")
    (state, data), batch = begun(method), digits().tasks[0].labeled.take(np.arange(6))
    grads = jax.tree.map(jnp.subtract, history(method)[1].params, state.params)

    def head_gradients(rate):
        at = state.replace(params=jax.tree.map(lambda x, g: x - rate * g, state.params, grads))
        features = method.forward(at, jnp.tile(batch.pixels, (2, 1, 1, 1)), jnp.ones(12, bool))[0]

        def loss(kernel, row):
            logits = features @ kernel + at.params["head"]["bias"]
            return method.cross_entropy(logits[:6], batch.replace(mask=row), data.task)

        each = jax.vmap(jax.grad(loss), (None, 0))(at.params["head"]["kernel"], jnp.eye(6) > 0)
        return jnp.abs(each).sum((1, 2))

    scores, expected = jax.jit(
        lambda: (
            method.interference(state, grads, 0.5, batch, batch.pixels, data.task),
            head_gradients(0.5) - head_gradients(0),
        )
    )()
    np.testing.assert_allclose(scores, expected, atol=1e-4)
    assert np.abs(scores).max() > 0.01


def test_dvc_replays_the_candidates_with_the_highest_scores_and_trains_q():
    class Picky(METHODS["dvc"]):
        def interference(self, state, grads, rate, batch, view, task):
            return 1.0 * (batch.labels // 2 == 1)

    (state, data), method = begun(make("dvc")), small(Picky, candidates=80)
    batches = {"labeled": first_batches(method, state, data)["labeled"]}
    after = jax.jit(method.update)(key(), state, batches, data.task, 1.0)[0].params["head"]
    before = state.params["head"]
    assert not same(after["q"], before["q"])
    relabeled = state.memory.items | {"labels": state.memory.items["labels"] ^ 1}
    other = state.replace(memory=state.memory.replace(items=relabeled))
    kernel = jax.jit(method.update)(key(), other, batches, data.task, 1.0)[0].params["head"]
    moved = np.abs(kernel["kernel"] - after["kernel"]).max(0) > 1e-6
    assert np.flatnonzero(moved).tolist() == [2, 3]


def test_the_oracle_says_only_whether_a_class_is_past_current_or_unseen():
    truth, data = load_dataset("digits").train.labels, scenarios.stages(digits(), oracle=True)[1]
    expected = np.minimum(truth[data.stream.rows] // 2, 2)
    assert np.array_equal(data.stream.labels, expected) and set(expected) == set(Origin)
    assert (data.pool.labels == -1).all() and (digits().tasks[1].stream.labels == -1).all()
    with pytest.raises(UserError, match="oracle"):
        make("distillmatch").check(digits().tasks)


def test_distillmatch_leaves_out_unseen_classes_and_everything_in_the_first_task():
    method = make("distillmatch")

    def matters(index, origin):
        state, data = begun(method, index)
        batches = first_batches(method, state, data)
        batch = batches["unlabeled"].replace(labels=np.arange(14, dtype=np.int32) % 3)
        plain, changed = (
            step_once(method, state, data, batches | {"unlabeled": b})
            for b in (batch, inverted(batch, batch.labels == origin))
        )
        return not same(plain, changed)

    assert [matters(2, origin) for origin in Origin] == [True, True, False]
    assert not matters(0, Origin.CURRENT)


def test_distillmatchs_frozen_teacher_gives_past_images_past_labels():
    method = make("distillmatch")
    (state, data), (_, _, before, after, _) = begun(method, 2), history(method)
    assert same(after.extras["teacher"]["params"], before.params)
    assert before.extras["counts"].max() > 50 and (state.extras["counts"] == 1).all()
    batches = first_batches(method, state, data)
    batches["unlabeled"] = data.labeled.take(np.arange(14)).replace(labels=np.zeros(14, np.int32))
    counted = step_once(method, state, data, batches).extras["counts"] - state.extras["counts"]
    assert (counted[:4].sum(), counted[4:6].sum(), counted[6:].sum()) == (14, 10, 0)


def test_distillmatch_distils_within_each_past_task():
    teacher, mask = jnp.zeros((1, 6)), jnp.ones(1, bool)

    def loss(*logits):
        return float(
            distillmatch.task_distillation(jnp.array([logits]), teacher, mask, 2, (2, 2, 2))
        )

    assert loss(7.0, 7, 0, 0, 9, 0) == pytest.approx(0, abs=1e-6)
    assert loss(2 * np.log(3), 0, 0, 0, 0, 0) == pytest.approx(np.log(4 / 3) / 2 / 3, 1e-4)


def test_orcas_margin_eases_the_loss_up_to_a_cap():
    batch, task = Batch(None, jnp.array([0]), jnp.ones(1, bool)), Task.at(0, np.arange(8) // 2)
    eased = jax.jit(make("orca", class_il=True, largest_margin=0.5).eased_cross_entropy)
    values = [float(eased(jnp.zeros((1, 10)), batch, task, u)) for u in (0.0, 0.3, 0.5, 0.9)]
    assert values == pytest.approx(np.log1p(9 * np.exp([0, -3, -5, -5])), 1e-4)


def test_orca_pairs_labeled_rows_by_class_and_the_others_by_nearness():
    angles = jnp.array([0.0, 1.5, 3.0, 0.31, 1.4, 0.4, 0.3])
    features, mask = jnp.stack([jnp.cos(angles), jnp.sin(angles)], 1), jnp.arange(7) != 3
    chosen = jax.jit(orca.partners)(key(), features, jnp.array([4, 5, 4, 5]), mask)
    assert chosen[mask].tolist() == [2, 1, 0, 1, 6, 5]


def test_orca_and_autonovel_sum_their_terms():
    def rest_of(name, terms, **fields):
        method = make(name)
        loss_of = jax.jit(make(name, **fields).loss)
        state, data = begun(method)
        batches = first_batches(method, state, data)
        batches["labeled"] = batches["labeled"].replace(mask=np.zeros(10, bool))
        empty = state.replace(memory=state.memory.replace(filled=np.zeros(80, bool)))
        loss, (_, scalars) = loss_of(key(), empty, batches, data.task)
        assert all(scalars[term] > 0 for term in terms)
        return float(loss - sum(weight * scalars[term] for term, weight in terms.items()))

    terms = {"pair_loss": 0.3, "entropy": -1}
    assert rest_of("orca", terms, pair_weight=0.3) == pytest.approx(0, abs=1e-5)
    assert rest_of("autonovel", {"rank_loss": 1, "consistency": 50}) == pytest.approx(0, abs=1e-5)


def test_autonovel_pairs_rows_by_the_set_of_their_largest_features():
    features = jnp.array([[3.0, 2, 1, 0], [2, 3, 0, 1], [3, 1, 2, 0]])
    assert autonovel.same_top_features(features, 2).tolist() == [[1, 1, 0], [1, 1, 0], [0, 0, 1]]


def test_autonovels_ramp_spans_the_whole_run():
    weights = [float(make("autonovel").ramped_weight(data.task)) for data in digits().tasks]
    assert weights == pytest.approx(50 * np.exp(-5 * np.array([1, 4 / 9, 1 / 9, 0])), 1e-5)


def test_pretraining_comes_once_reads_the_whole_pool_and_lowers_its_loss():
    method, (first, second, *_) = make("fact"), digits().tasks
    assert [len(method.phases(None, data)) for data in (first, second)] == [2, 1]
    plan = method.phases(None, first)[0].plan(np.random.default_rng(0))["pool"].indices
    assert sorted(plan[plan >= 0]) == list(range(len(first.pool)))
    chunks = loop.train(method, begun(method, 0)[0], first, 0)
    values = np.concatenate([chunk.scalars["loss"] for chunk in chunks])[: len(plan) - 1]
    assert values[-3:].mean() < values[:3].mean() - 0.05
    assert "pre-training" in method.disclosures()[-1]
    assert len(make("fact", pretraining_epochs=0).phases(None, first)) == 1


def test_facts_terms_mask_the_class_that_would_win():
    logits, seen = jnp.array([[9.0, 2, 1, 0]]), jnp.array([True, True, False, False])
    batch = Batch(None, jnp.array([0]), jnp.ones(1, bool))
    terms = jax.jit(fact.virtual_losses)
    total = np.logaddexp.reduce
    expected = [total([2, 1, 0]) - 1, total([0, 1, 2, 9]) - 9, total([0, 1, 2]) - 1]
    mixed = jnp.array([[0.0, 1, 2, 9]])
    np.testing.assert_allclose(terms(logits, mixed, batch, batch.mask, seen), expected, atol=1e-5)
    assert terms(logits, mixed, batch, ~batch.mask, seen)[1:].tolist() == [0, 0]


def test_only_facts_virtual_terms_train_the_classes_to_come():
    before, after = (state.params["head"] for state in history(make("fact"))[1:3])
    assert (before != after).any(1).all()
    method = make("fact", virtual_weight=0.0, class_il=True)
    state, data = begun(make("fact"), 1)
    batches = first_batches(method, state, data)
    grads = jax.jit(lambda: method.gradient(method.loss, key(), state, batches, data.task)[0])()
    assert grads["head"].any(1).tolist() == [True] * 4 + [False] * 6


def test_the_resnet_mixes_activations_and_not_pixels_or_features():
    model, mask = ResNet(2, (1, 1)), jnp.ones(2, bool)
    images = np.random.default_rng(0).random((2, 4, 4, 3), np.float32) * [[[[1]]], [[[-9]]]]

    @jax.jit
    def features(images, mixing):
        return model.init_with_output(key(), images, mask, False, mixing)[0]

    plain, half = features(images, np.eye(2)), features(images, np.full((2, 2), 0.5))
    np.testing.assert_allclose(features(images, np.eye(2)[::-1]), plain[::-1], atol=1e-6)
    assert not np.allclose(half[0], plain.mean(0), atol=1e-4)
    assert not np.allclose(half, features(images.mean(0) + 0 * images, np.eye(2)), atol=1e-4)
