"""Averaged weights and the class-mean readout, which every method offers."""

import dataclasses

import numpy as np
import pytest

from ocl_jax import testing
from ocl_jax.errors import UserError
from ocl_jax.methods import ER, METHODS, Single, class_means
from ocl_jax.methods.averaging import averaged_step
from ocl_jax.training import learn_task, loop, run
from ocl_jax.training.evaluation import evaluate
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

AVERAGED = small(ER, averaging=0.05, class_means=True)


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
    state, data = history(AVERAGED)[1], digits().tasks[1]
    head = {**state.params["head"], "bias": state.params["head"]["bias"].at[3].set(7)}
    changed = state.replace(params={**state.params, "head": head})
    after, _ = averaged_step(lambda _, state, *rest: (state, {}), key(), changed, data.task)
    assert after.average.trained["params"]["head"]["bias"][3] == 7
    assert same(kernel(after.average.trained), kernel(state.average.trained))


@pytest.mark.parametrize("clause", testing.CLAUSES, ids=lambda clause: clause.__name__)
def test_the_contract_holds_with_both(clause):
    clause(trial(AVERAGED))


@pytest.mark.parametrize("name", ["der", "vr_mcl", "online_icarl", "cil_qud", "dmc"])
def test_methods_with_steps_and_boundaries_of_their_own_learn_with_both(name):
    method = small(METHODS[name], averaging=0.3, class_means=True)
    state = initial(method)
    for data in stages(method)[:2]:
        state = learn_task(method, state, data)
    outcome = evaluate(method, state, digits().evaluation[1], data.task, data.task)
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
    scores = class_means.readouts(
        AVERAGED, state, items["images"][own] / 255, digits().tasks[1].task
    )
    assert np.mean(scores["class_means"].argmax(1) == 1) > 0.8

    first, second = history(small(Single, class_means=True))[1:3]
    assert same(first.class_means[:2], second.class_means[:2])
    assert np.any(second.class_means, 1).tolist() == [True] * 4 + [False] * 4


def test_a_run_reports_both(tmp_path):
    config = TINY_RUN | {"method": TINY_RUN["method"] | {"averaging": 0.1, "class_means": True}}
    results = run(config, tmp_path, progress=False)
    assert results["metrics"]["class_means_acc"] > 60
    assert "a moving average of its network" in results["beyond_protocol"]
