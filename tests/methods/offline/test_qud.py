"""What defines CIL-QUD and RCIL-QUD: the batches, the loss, the query and CEM."""

import dataclasses
import logging

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ocl_jax import losses
from ocl_jax.data import ImageSet, load_dataset
from ocl_jax.errors import UserError
from ocl_jax.methods import CILQUD, METHODS, RCILQUD
from ocl_jax.methods.inference import features_of, logits_of
from ocl_jax.methods.qud import anchors, cem
from ocl_jax.methods.readouts import all_scores
from ocl_jax.training import learn_task
from tests.support import begun, digits, first_batches, history, key, same, small, stages

QUD, ROBUST = small(CILQUD), small(RCILQUD)
AUTHORS = small(CILQUD, separate_passes=True, frozen_views=True, first_batch_size=32)


def variant(method=QUD, **fields):
    return dataclasses.replace(method, **fields)


@pytest.fixture(scope="module")
def step():
    """The state, the batches and the task of the last task's first step."""
    state, data = begun(QUD)
    return state, first_batches(QUD, state, data), data.task


@pytest.fixture(scope="module")
def final():
    return history(QUD)[-1], stages(QUD)[-1]


def test_a_step_has_a_balanced_a_random_and_a_queried_batch():
    state, data = begun(QUD)
    plan = QUD.plan(state, data)(np.random.default_rng(0))
    balanced, random, distilled = plan["balanced"], plan["random"], plan["distilled"]
    assert (np.sort(balanced.images.labels[balanced.indices]) == np.arange(16) // 2).all()
    assert sorted(random.indices[random.indices >= 0]) == [*range(len(data.labeled) + 6 * 6)]
    fetched = np.asarray(state.extras["queried"])
    assert sorted(distilled.images.rows) == sorted(data.pool.rows[fetched[fetched >= 0]])
    assert len(distilled.images) == 6 * QUD.queried_per_class
    assert set(first_batches(QUD, *begun(QUD, 0))) == {"balanced", "random"}


def test_the_authors_batches_round_down_and_share_the_first_task():
    labels = [first_batches(AUTHORS, *begun(AUTHORS, i))["balanced"] for i in (1, 2, 3)]
    counts = [(int((b.labels >= 2 * i).sum()), int(b.mask.sum())) for i, b in enumerate(labels, 1)]
    assert counts == [(8, 16), (5, 15), (4, 16)]
    assert {n: len(b.mask) for n, b in first_batches(AUTHORS, *begun(AUTHORS, 0)).items()} == {
        "random": 32
    }


def test_the_vanilla_baselines_get_as_many_rows_and_more_memory(step):
    for name in ("vanilla", "vanilla_auxiliary"):
        method = small(METHODS[name])
        state, data = begun(method)
        batches = first_batches(method, state, data)
        assert same(*(jax.tree.map(np.shape, b) for b in (batches, step[1])))
        assert batches["distilled"].labels.max() < 6
        assert len(state.memory.filled) == 8 * 6 + 16
        assert ("auxiliary" in state.params["head"]) == (name == "vanilla_auxiliary")


@pytest.mark.parametrize(("sampling", "even"), [("both", 1), ("balanced", 2), ("random", 0)])
def test_the_one_headed_baseline_samples_as_told(sampling, even):
    state, data = begun(small(METHODS["vanilla"]))
    batches = first_batches(small(METHODS["vanilla"], sampling=sampling), state, data)
    assert (
        sum(np.bincount(batches[name].labels).max() == 2 for name in ("balanced", "random")) == even
    )


def test_the_terms_are_weighed_as_the_paper_or_the_code_says():
    terms = {"balanced": 1.0, "random": 10.0, "primary": 100.0, "auxiliary": 1000.0}
    assert QUD.weigh(terms) == 1 + 10 + 0.5 * 1100
    assert variant(regularizer_weight=1.0, primary_weight=0.5).weigh(terms) == 1010 + 0.5 * 101
    assert ROBUST.weigh(terms | {"consistency": 1e4}) == pytest.approx(11 + 0.05 * 1100 + 2000)


@pytest.mark.parametrize("regularizer", ["kd", "ft"])
def test_each_term_is_its_equation_and_trains_only_its_own_head(regularizer, step):
    method, (state, batches, task) = variant(regularizer=regularizer), step

    def terms(params):
        return method.loss(key(), state.replace(params=params), batches, task)[1][1]

    values, gradients = jax.jit(lambda p: (terms(p), jax.jacrev(terms)(p)))(state.params)
    pixels = jnp.concatenate([batches[n].pixels for n in ("balanced", "random", "distilled")])
    balanced, random, queried = jnp.split(method.forward(state, pixels, jnp.ones(48, bool))[0], 3)
    taught = method.embed(state, batches["distilled"].pixels)
    for name, head, features in (
        ("balanced", "primary", balanced),
        ("random", "auxiliary", random),
    ):
        error = losses.cross_entropy(method.logits(state, features, head), batches[name].labels)
        logits = (method.logits(state, f, head)[:, :6] for f in (queried, taught))
        kd, ft = losses.distillation(*logits), losses.feature_transfer(queried, taught)
        np.testing.assert_allclose(values[f"{name}_loss"], error, 1e-4)
        np.testing.assert_allclose(values[f"{head}_loss"], kd if regularizer == "kd" else ft, 1e-4)
        for term, expected in ((name, [head]), (head, [head] * (regularizer == "kd"))):
            heads = gradients[f"{term}_loss"]["head"]
            assert [h for h in heads if heads[h]["kernel"].any()] == expected


def test_the_authors_five_passes_each_move_the_statistics():
    state, data = begun(AUTHORS)
    batches = first_batches(AUTHORS, state, data)
    balanced, expected = batches["balanced"], state
    new, old = (balanced.replace(mask=(balanced.labels >= 6) == flag) for flag in (True, False))
    for batch in (batches["random"], new, old, batches["distilled"], batches["distilled"]):
        _, expected = AUTHORS.forward(expected, batch.pixels, batch.mask)
    loss = jax.jit(lambda batches: AUTHORS.loss(key(), state, batches, data.task)[1])
    after, terms = loss(batches)
    jax.tree.map(
        lambda *x: np.testing.assert_allclose(*x, 1e-4, 1e-6),
        after.batch_stats,
        expected.batch_stats,
    )
    _, other = loss(batches | {"distilled": batches["random"]})
    assert {name for name in terms if terms[name] == other[name]} == {
        "balanced_loss",
        "random_loss",
    }


def test_frozen_views_belong_to_the_image_and_not_to_the_step():
    state, data = begun(AUTHORS)
    batches = first_batches(AUTHORS, state, data)
    backwards = jax.tree.map(lambda x: x[::-1], batches)
    for frozen in (True, False):
        views = jax.jit(variant(AUTHORS, crop_padding=2, frozen_views=frozen).views)
        first, second = views(key(0), state, batches), views(key(1), state, backwards)
        assert same(first["distilled"], second["distilled"][::-1]) == frozen
        assert not same(first["distilled"], batches["distilled"].pixels)


@pytest.mark.parametrize(
    ("regularizer", "weight", "raised"),
    [
        ("kd", 0.0, set()),
        ("rkd", 0.2, {"primary", "auxiliary", "consistency"}),
        ("rft", 0.0, {"primary", "auxiliary"}),
        ("ft", 0.2, {"consistency"}),
    ],
)
def test_the_steps_attack_raises_the_robust_terms_above_noise(regularizer, weight, raised, step):
    method = variant(ROBUST, regularizer=regularizer, consistency_weight=weight, attack_steps=5)
    state, batches, task = step  # The student equals the teacher.
    views = method.views(key(), state, batches)
    taught = method.embed(state, views["distilled"])

    def terms(views):
        return features_terms({name: method.embed(state, x) for name, x in views.items()})

    def features_terms(features):
        return method.terms(state, features, taught, batches, task)

    worst = jax.jit(
        lambda: method.perturb(key(), state, views, lambda f: method.weigh(features_terms(f)))
    )()
    rng, noisy = np.random.default_rng(0), {}
    for name, pixels in worst.items():
        change = np.asarray(pixels - views.get(name, views["distilled"]))
        assert np.abs(change).max() <= method.epsilon + 1e-6
        noisy[name] = np.clip(
            pixels - change + method.epsilon * change.any() * rng.choice([-1, 1], change.shape),
            0,
            1,
        )
    attacked, noise = terms(worst), terms(noisy)
    assert {name for name in attacked if attacked[name] > noise[name] + 1e-4} == raised | {
        "balanced",
        "random",
    }


def test_the_robust_step_trains_on_what_the_attack_found(step):
    plain, robust = (jax.jit(m.loss)(key(), *step)[1][1] for m in (QUD, ROBUST))
    assert robust.pop("consistency_loss") > 0
    assert all(robust[name] > plain[name] for name in plain)


def hidden_labels(data):
    """The pool's true classes, which no method sees."""
    return load_dataset("digits").train.labels[data.pool.rows]


@pytest.mark.parametrize(
    ("query", "low", "high"), [("knn", 0.85, 1), ("largest_logit", 0.6, 1), ("random", 0, 0.75)]
)
def test_the_query_takes_its_quota_of_distinct_images_that_suit_the_class(query, low, high, final):
    state, data = final
    found, own = variant(query=query).run_query(key(), state, data)
    rows = np.asarray(found.rows)
    assert (rows >= 0).sum(1).tolist() == [3, 3, 2, 2, 2, 2] * 8
    assert len(set(rows[rows >= 0])) == 8 * 14
    assert (
        low <= (hidden_labels(data)[rows] == np.arange(48)[:, None] // 6)[rows >= 0].mean() <= high
    )
    features, first = features_of(QUD, state, data.pool), rows[0].tolist()
    assert (first == np.linalg.norm(features - own[0], axis=1).argsort()[:3].tolist()) == (
        query == "knn"
    )
    by_logit = (-logits_of(QUD, state, data.pool)[:, 0]).argsort()[:3].tolist()
    assert (first == by_logit) == (query == "largest_logit")


def test_a_random_pick_is_dealt_to_the_classes_in_turns(final):
    state, data = final
    found, own = variant(query="random").run_query(key(), state, data)
    rows, features = np.asarray(found.rows), features_of(QUD, state, data.pool)
    # Each class's first anchor chooses before any class's second, even the last class's.
    left = np.setdiff1d(rows[rows >= 0], rows[:42:6])
    nearest = left[np.linalg.norm(features[left] - own[42], axis=1).argsort()[:3]]
    assert rows[42].tolist() == nearest.tolist()


def test_a_small_pool_is_refused_or_warned_about(caplog):
    with caplog.at_level(logging.WARNING, "ocl_jax"):
        QUD.check(stages(QUD))
        assert not caplog.text
        variant(queried_per_class=40, neighbors=93).check(stages(QUD))
    assert "93 voters, but a task has only 92" in caplog.text
    assert "the query takes 37% of the pool" in caplog.text
    with pytest.raises(UserError, match=r"takes 1,600 .* the pool has 8\d\d"):
        learn_task(variant(queried_per_class=200), history(QUD)[-2], stages(QUD)[-1])


def test_entropy_anchors_are_each_classs_most_uncertain_images(final):
    state, data = final
    assert anchors.entropy(np.array([[0.0, 0], [0, 1e4]])).tolist() == [pytest.approx(np.log(2)), 0]
    stored = QUD.stored(variant(anchors="entropy").store(key(), state, data), np.arange(8) == 7)
    sevens = data.labeled.select(data.labeled.labels == 7)
    chosen, every = (anchors.entropy(logits_of(QUD, state, images)) for images in (stored, sevens))
    np.testing.assert_allclose(chosen, np.sort(every)[::-1][:6], rtol=1e-4)


def test_forgetting_events_count_turns_to_wrong_and_never_right_comes_first():
    correct = np.array([[1, 0, 1, 0], [0, 0, 0, 0], [0, 0, 1, 1], [1, 1, 0, 1]], bool).T
    assert anchors.forgetting_events(correct).tolist() == [2, 4, 0, 1]


def test_svp_prefers_the_images_that_its_proxy_cannot_learn(final):
    state, data = final
    labels = data.labeled.labels.copy()
    labels[:3] ^= 1
    data = dataclasses.replace(data, labeled=dataclasses.replace(data.labeled, labels=labels))
    method = variant(anchors="svp", svp_width=4, svp_blocks=1, svp_epochs=12)
    ranks = (-method.priorities(key(), state, data)).argsort().argsort()
    assert np.median(ranks[:3]) < len(ranks) / 4


def test_cem_is_algorithm_one(final):
    state, data = final
    bank = jax.device_get(state.extras["bank"])
    assert np.bincount(bank["tasks"] + 1)[1:].tolist() == [2 * (6 + 14)] * 4
    filled = bank["tasks"] >= 0
    stored = QUD.stored(state, data.task.seen)
    members = ImageSet.join([stored, QUD.queried_images(state, data, data.task.seen)])
    np.testing.assert_allclose(
        bank["features"][filled], features_of(QUD, state, members), atol=1e-4
    )

    pixels = ImageSet.join(digits().test).take(np.arange(0, 280, 4)).pixels
    scores, features = jax.device_get(
        (all_scores(QUD, state, pixels, data.task), QUD.embed(state, pixels))
    )
    for row, feature in enumerate(features):
        nearest = np.linalg.norm(bank["features"][filled] - feature, axis=1).argsort()[:5]
        voters = bank["tasks"][filled][nearest].tolist()
        task = max(voters, key=voters.count)
        block = scores["auxiliary" if task == 3 else "primary"][row, 2 * task : 2 * task + 2]
        assert (scores["cem"][row].argmax(), scores["cem"][row].max()) == (
            2 * task + block.argmax(),
            block.max(),
        )
    assert same(variant(readout="cem").predict(state, pixels, data.task), scores["cem"])
    assert not same(scores["auxiliary_il2m"], scores["auxiliary"])


def test_soft_votes_become_the_real_counts_and_keep_a_slope_far_away():
    bank = {
        "features": jnp.array([[1.0], [2], [3], [4], [0], [90]]),
        "tasks": jnp.array([0, 1, 1, 0, -1, 2]),
    }
    votes = cem.log_soft_votes(jnp.zeros((1, 1)), bank, 3, 3, 1e-3)
    np.testing.assert_allclose(np.exp(votes), [[1, 2, 0]], atol=1e-4)
    assert jax.grad(lambda x: cem.log_soft_votes(x, bank, 3, 3, 0.1)[0, 2])(jnp.zeros((1, 1))) > 0
