"""The metrics against values worked by hand, and against their definitions as loops."""

from statistics import fmean

import numpy as np
import pytest

from ocl_jax import metrics

MATRIX = [[90], [70, 80], [60, 75, 85]]
BACKWARD = [metrics.backward_transfer, metrics.gem_backward_transfer, metrics.forgetting]


@pytest.mark.parametrize(
    "matrix",
    [
        MATRIX,
        [[90, None, None], [70, 80, None], [60, 75, 85]],
        np.array([[90, np.nan, np.nan], [70, 80, np.nan], [60, 75, 85]]),
        [[90, 99, 1], [70, 80, 99], [60, 75, 85]],
    ],
    ids=["ragged", "none", "nan", "future_tasks_measured"],
)
@pytest.mark.parametrize(
    ("metric", "expected"),
    [
        (metrics.final_accuracy, 73.33),
        (metrics.anytime_accuracy, 79.44),
        (metrics.forgetting, 17.5),
        (metrics.gem_backward_transfer, -17.5),
        (metrics.backward_transfer, -10.83),
    ],
)
def test_worked_example(matrix, metric, expected):
    value = metric(matrix)
    assert type(value) is float
    assert value == pytest.approx(expected, abs=0.005)


def test_forgetting_after_two_tasks():
    assert metrics.forgetting(MATRIX[:2]) == 20


def test_forgetting_counts_from_the_best_stage_and_gem_from_the_first():
    matrix = [[50], [90, 80], [60, 80, 85]]
    assert metrics.forgetting(matrix) == 15
    assert metrics.gem_backward_transfer(matrix) == 5


def test_forgetting_is_negative_when_the_last_stage_is_the_best():
    assert metrics.forgetting([[50], [70, 80]]) == -20


def test_forgetting_keeps_a_task_that_one_stage_did_not_measure():
    matrix = [[90], [None, 80], [60, 75, 85]]
    assert metrics.gem_backward_transfer(matrix) == -17.5
    assert metrics.forgetting(matrix) == 17.5


@pytest.mark.parametrize("tasks", [2, 3, 7, 20])
def test_random_matrices_match_the_definitions(tasks):
    rng = np.random.default_rng(tasks)
    r, untrained = rng.uniform(0, 100, (tasks, tasks)), rng.uniform(0, 100, tasks)
    last, later = tasks - 1, range(1, tasks)
    expected = {
        metrics.final_accuracy: [r[last, j] for j in range(tasks)],
        metrics.anytime_accuracy: [fmean(r[i, j] for j in range(i + 1)) for i in range(tasks)],
        metrics.backward_transfer: [fmean(r[i, j] - r[j, j] for j in range(i + 1)) for i in later],
        metrics.gem_backward_transfer: [r[last, j] - r[j, j] for j in range(last)],
        metrics.forgetting: [
            max(r[i, j] for i in range(j, last)) - r[last, j] for j in range(last)
        ],
    }
    for metric, terms in expected.items():
        assert metric(r) == pytest.approx(fmean(terms)), metric.__name__
    before = [None, *(r[i - 1, i] for i in later)]
    gains = [r[i - 1, i] - untrained[i] for i in later]
    assert metrics.forward_transfer(before, untrained) == pytest.approx(fmean(gains))


def test_one_task_has_an_accuracy_but_no_transfer():
    assert metrics.final_accuracy([[90]]) == metrics.anytime_accuracy([[90]]) == 90
    assert [metric([[90]]) for metric in BACKWARD] == [None] * 3
    assert metrics.forward_transfer([40], [20]) is None


def test_joint_training_has_a_final_accuracy_only():
    matrix = [[60, 75, 90]]
    assert metrics.final_accuracy(matrix) == 75
    assert [metric(matrix) for metric in [*BACKWARD, metrics.anytime_accuracy]] == [None] * 4


def test_task_mean_and_pooled_accuracy_differ():
    matrix = [[100], [0, 100]]  # In the end, 0 of 100 right and 1 of 1.
    assert metrics.final_accuracy(matrix) == 50
    assert metrics.pooled_accuracy(matrix, [100, 1]) == pytest.approx(0.99, abs=0.001)


def test_a_task_without_test_images_is_left_out_not_counted_as_zero():
    matrix = [[90], [70, None], [60, None, 80]]
    assert metrics.final_accuracy(matrix) == 70
    assert metrics.pooled_accuracy(matrix, [30, 0, 10]) == 65
    assert metrics.anytime_accuracy(matrix) == pytest.approx((90 + 70 + 70) / 3)
    assert [metric(matrix) for metric in BACKWARD] == [-17.5, -30, 30]
    assert metrics.forward_transfer([20, None, 50], [20, None, 30]) == 20


def test_nothing_measured_gives_no_accuracy():
    assert metrics.final_accuracy([[None, None]]) is None
    assert metrics.pooled_accuracy([[None, None]], [0, 0]) is None


def test_forward_transfer_skips_the_first_task():
    assert metrics.forward_transfer([99, 40, 15], [0, 20, 25]) == 5


def test_assignment_precision_is_over_each_proxys_voters():
    votes = [[1, 0, 0, 9], [4, 5, 0, 3]]
    assert metrics.assignment_precision(votes, [3, 0]) == (75 + 80) / 2


def test_assignment_precision_of_evenly_spread_votes_is_the_papers_lower_bound():
    assert metrics.assignment_precision(np.full((5, 8), 3), [7, 1, 2, 0, 4]) == pytest.approx(20)


def test_assignment_precision_skips_proxies_without_votes():
    votes = [[6, 0, 0], [4, 0, 0]]
    assert metrics.assignment_precision(votes, [0, 1]) == 60
    assert metrics.assignment_precision(votes, [1, 2]) is None


@pytest.mark.parametrize(
    ("threshold", "expected"), [(0.25, 100 * 0.75 / 2.5), (0.5, 100 * 0.5 / 2.25), (0.6, 0)]
)
def test_open_space_risk_is_the_novel_share_of_the_confident_mass(threshold, expected):
    confidence, novel = [1.0, 0.75, 0.5, 0.25, 0.0], [0, 0, 1, 1, 1]
    assert metrics.open_space_risk(confidence, novel, threshold) == pytest.approx(expected)


def test_open_space_risk_needs_a_novel_image_and_a_confident_one():
    assert metrics.open_space_risk([0.9, 0.1], [True, False], 0.5) == pytest.approx(100)
    assert metrics.open_space_risk([0.9, 0.8], [False, False], 0.5) is None
    assert metrics.open_space_risk([0.2, 0.1], [True, False], 0.5) is None
    assert metrics.open_space_risk([], [], 0.5) is None
