"""Averaged weights and the further readouts, which are options of other methods."""

import dataclasses

import jax
import numpy as np
import pytest
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.preprocessing import normalize

from ocl_jax import testing
from ocl_jax.errors import UserError
from ocl_jax.evaluation.clean import evaluate
from ocl_jax.methods import ER, METHODS, Single
from ocl_jax.methods.averaging import swap_in, swap_out
from ocl_jax.methods.readouts import all_scores
from ocl_jax.training import learn_task, loop, run
from tests.support import (
    TINY_RUN,
    digits,
    history,
    initial,
    key,
    same,
    small,
    stages,
    trial,
)

AVERAGED = small(ER, averaging=0.05, class_means=True, discriminant=True)


def kernel(network):
    return np.array(network["params"]["head"]["kernel"])


def test_the_state_holds_the_average_of_an_unchanged_training():
    data, plain = digits().tasks[0], small(ER)
    steps = [kernel(vars(c.state)) for c in loop.train(plain, initial(plain), data, 0, 0, 1)]
    state = learn_task(AVERAGED, initial(AVERAGED), data)
    assert kernel(state.average.trained) == pytest.approx(steps[-1], abs=1e-5)
    expected = np.average(steps, 0, 0.95 ** np.arange(len(steps))[::-1])
    assert kernel(vars(state)) == pytest.approx(expected, abs=1e-5)
    assert np.abs(expected - steps[-1]).max() > 0.005


def test_a_change_between_steps_reaches_the_trained_network():
    state = history(AVERAGED)[1]
    head = {**state.params["head"], "bias": state.params["head"]["bias"].at[3].set(7)}
    changed = state.replace(params={**state.params, "head": head})
    after = swap_out(swap_in(changed))
    assert after.average.trained["params"]["head"]["bias"][3] == 7
    assert same(kernel(after.average.trained), kernel(state.average.trained))


@pytest.mark.parametrize("clause", testing.CLAUSES, ids=lambda clause: clause.__name__)
def test_the_contract_holds_with_both(clause):
    clause(trial(AVERAGED))


@pytest.mark.parametrize("name", ["der", "vr_mcl", "online_icarl", "cil_qud", "dmc"])
@pytest.mark.slow
def test_methods_with_steps_and_boundaries_of_their_own_learn_with_both(name):
    method = small(METHODS[name], averaging=0.3, class_means=True)
    state = initial(method)
    for data in stages(method)[:2]:
        state = learn_task(method, state, data)
    outcome = evaluate(method, state, digits().test[1], data.task, data.task)
    assert min(outcome.accuracy, outcome.readouts["class_means"]) > 70


def test_independent_keeps_each_tasks_average():
    method = small(METHODS["independent"], averaging=0.05)
    state = learn_task(method, initial(method), digits().tasks[0])
    assert same(kernel(state.extras["networks"])[0], kernel(vars(state)))
    with pytest.raises(UserError, match="one network"):
        dataclasses.replace(method, class_means=True)


def test_class_means_follow_the_memory_or_else_stay():
    state = history(AVERAGED)[2]
    items, own = state.memory.items, state.memory.filled & (state.memory.items["labels"] == 1)
    features = np.array(AVERAGED.embed(state, items["images"][own] / 255))
    mean = (features / np.linalg.norm(features, axis=1, keepdims=True)).sum(0)
    assert state.class_means[1] == pytest.approx(mean / np.linalg.norm(mean), abs=1e-5)
    scores = all_scores(AVERAGED, state, items["images"][own] / 255, digits().tasks[1].task)
    assert np.mean(scores["class_means"].argmax(1) == 1) > 0.8

    first, second = history(small(Single, class_means=True))[1:3]
    assert same(first.class_means[:2], second.class_means[:2])
    assert np.any(second.class_means, 1).tolist() == [True] * 4 + [False] * 4


def stored(state):
    filled = np.asarray(state.memory.filled)
    return [np.asarray(state.memory.items[name])[filled] for name in ("images", "labels")]


def test_the_discriminant_is_scikit_learns_with_the_same_shrinkage():
    state = history(AVERAGED)[2]
    images, labels = stored(state)
    features = normalize(np.array(AVERAGED.embed(state, images / 255)))
    # It scales the covariance by 1 - s and adds s times the mean variance.
    theirs = LinearDiscriminantAnalysis("lsqr", shrinkage=0.3 / 1.3).fit(features, labels)
    scores = all_scores(AVERAGED, state, images / 255, digits().tasks[1].task)["discriminant"]
    expected = (theirs.decision_function(features) - np.log(theirs.priors_)) / 1.3
    assert np.array(scores[:, :4]) == pytest.approx(expected, rel=1e-3, abs=0.02)
    assert scores[:, 4:].max() < -1e8


def test_a_discriminant_of_one_image_a_class_is_finite():
    method = small(ER, discriminant=True, memory_size=4)
    state = loop.end_task(method, with_one_image(method), digits().tasks[0], 0)
    assert np.isfinite(state.discriminant).all() and np.any(state.discriminant[:-1])


def with_one_image(method):
    state, data = initial(method), digits().tasks[0]
    batch = data.labeled.take(np.arange(1))
    return method.store(key(), state, method.items(state, batch), batch.mask, data.task)


def test_an_average_has_the_norm_statistics_of_its_own_weights_on_the_memory():
    state = history(AVERAGED)[2]
    dense = state.params["backbone"]["Dense_0"]
    inputs = stored(state)[0].reshape(40, -1) / 255 @ dense["kernel"] + dense["bias"]
    stale = state.replace(batch_stats=jax.tree.map(lambda x: x + 1, state.batch_stats))
    stats = loop.end_task(AVERAGED, stale, digits().tasks[1], 0).batch_stats
    np.testing.assert_allclose(stats["BatchNorm_0"]["mean"], inputs.mean(0), atol=0.07)
    plain = dataclasses.replace(AVERAGED, averaging=0.0)
    assert same(loop.end_task(plain, stale, digits().tasks[1], 0).batch_stats, stale.batch_stats)


@pytest.mark.slow
def test_a_run_reports_both(tmp_path):
    config = TINY_RUN | {"method": TINY_RUN["method"] | {"averaging": 0.1, "class_means": True}}
    results = run(config, tmp_path, progress=False)
    assert results["metrics"]["class_means_acc"] > 60
    assert "a moving average of its network" in results["beyond_protocol"]
