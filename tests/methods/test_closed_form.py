"""SimpleCIL, ridge regression and RanPAC against their definitions."""

import functools

import numpy as np
import pytest

from ocl_jax.data import ImageSet
from ocl_jax.methods import METHODS
from ocl_jax.methods.frozen.ridge import best_penalty
from ocl_jax.methods.inference import logits_of
from ocl_jax.training import learn_task
from tests.support import Transparent, accuracies, digits, initial, small

LABELED = ImageSet.join(digits().labeled)
PIXELS = LABELED.take(np.arange(len(LABELED))).pixels.reshape(len(LABELED), -1).astype(float)
ONE_HOT = np.eye(8)[LABELED.labels]


def learned(name, **fields):
    method = small(METHODS[name], backbone=Transparent(), class_il=True, **fields)
    learn = functools.partial(learn_task, method)
    return method, functools.reduce(learn, digits().tasks, initial(method))


def test_simplecil_scores_by_the_cosine_to_each_mean():
    method, state = learned("simplecil")
    means = ONE_HOT.T @ PIXELS
    lengths = np.outer(np.linalg.norm(PIXELS, axis=1), np.linalg.norm(means, axis=1))
    cosines = PIXELS @ means.T / lengths
    np.testing.assert_allclose(logits_of(method, state, LABELED), 10 * cosines, atol=1e-4)


@pytest.mark.parametrize("width", [0, 200])
def test_task_by_task_ridge_regression_is_that_of_all_tasks_at_once(width):
    method, state = learned("ridge", penalty=100.0, random_features=width)
    rows = (PIXELS @ state.extras["projection"]).clip(0) if width else PIXELS
    head = np.linalg.solve(rows.T @ rows + 100 * np.eye(rows.shape[1]), rows.T @ ONE_HOT)
    np.testing.assert_allclose(logits_of(method, state, LABELED), 10 * rows @ head, atol=0.02)


def test_random_features_beat_a_linear_head_which_beats_the_means():
    found = [
        np.mean(accuracies(*learned(name, **fields)))
        for name, fields in (
            ("ranpac", {"random_features": 600}),
            ("ridge", {"random_features": 0}),
        )
    ]
    assert found[0] > found[1] > np.mean(accuracies(*learned("simplecil"))) > 80


@pytest.mark.parametrize("count", [30, 300], ids=["dual", "primal"])
@pytest.mark.parametrize("noise", [0.1, 3.0])
def test_the_penalty_is_the_one_that_predicts_the_last_fifth_best(count, noise):
    rng, known = np.random.default_rng(0), count * 4 // 5
    rows = rng.normal(size=(count, 40))
    labels = rows @ rng.normal(size=(40, 20)) / 6 + noise * rng.normal(size=(count, 20))
    x, y = rows[:known], labels[:known]

    def error(penalty):
        head = np.linalg.solve(x.T @ x + penalty * np.eye(40), x.T @ y)
        return np.square(rows[known:] @ head - labels[known:]).sum()

    expected = min(10.0 ** np.arange(-1, 6), key=error)
    assert best_penalty(rows, labels, least=0.05) == pytest.approx(expected)
