"""The recipe and the memory, on made-up features."""

import numpy as np
import pytest

from ocl_jax.learner.classifier import clusters, fitting
from ocl_jax.learner.inputs.features import Embedded
from ocl_jax.learner.storage import examples
from ocl_jax.learner.storage.examples import UNLABELED, Examples


def features(rng, kinds, noise=0.9):
    centres = np.random.default_rng(0).normal(size=(12, 48))
    return (centres[kinds] + noise * rng.normal(size=(len(kinds), 48))).astype(np.float32)


def fitted(unlabeled_kinds, noise=0.9, labels=2):
    rng, kinds = np.random.default_rng(1), np.repeat(np.arange(6), labels)
    pile = np.repeat(np.array(unlabeled_kinds, int), 60)
    return fitting.fit(features(rng, kinds, noise), kinds, features(rng, pile, noise), 6)


def test_unlabeled_images_raise_the_accuracy():
    kinds = np.repeat(np.arange(6), 200)
    test = features(np.random.default_rng(2), kinds, 1.7)
    alone, helped = (np.mean(fitted(p, 1.7).classify(test)[0] == kinds) for p in ([], range(6)))
    assert helped > alone + 0.08


def test_unseen_classes_get_novel_proxies_and_leave_the_known_ones_alone():
    assert len(fitted(range(6)).novel) == 0
    head = fitted(range(9))
    assert len(head.novel) == 3
    rng = np.random.default_rng(2)
    known, novel = (features(rng, np.repeat(k, 50)) for k in (np.arange(6), np.arange(6, 9)))
    assert np.mean(head.classify(known)[0] == np.repeat(np.arange(6), 50)) > 0.98
    assert np.quantile(head.classify(novel)[1], 0.99) < np.quantile(head.classify(known)[1], 0.05)


def test_the_metric_plays_down_what_varies_within_classes():
    rng, kinds = np.random.default_rng(1), np.repeat(np.arange(2), 200)
    points = features(rng, kinds, 0.3)
    points[:, 0] += rng.normal(0, 5, len(points))
    metric = fitting.fit(points, kinds, points[:0], 2).metric
    between = clusters.unit(points[kinds == 0].mean(0) - points[kinds == 1].mean(0))
    assert np.linalg.norm(metric[0]) < np.linalg.norm(between @ metric) / 2


def test_smoothing_draws_a_class_together():
    points = clusters.unit(features(np.random.default_rng(1), np.repeat(np.arange(3), 30)))
    before, after = ((x[:30] @ x[:30].T).mean() for x in (points, clusters.smoothed(points)))
    assert before < 0.7 < 0.9 < after


@pytest.mark.parametrize(("count", "asked"), [(3, 0.05), (19, 0.05), (60, 0.1)])
def test_the_stated_false_alarm_rate_is_the_true_one(count, asked):
    rng = np.random.default_rng(0)
    thresholds, stated = zip(
        *(fitting.threshold(rng.random(count), asked) for _ in range(2000)), strict=True
    )
    assert np.mean(thresholds) == pytest.approx(stated[0], rel=0.1)  # Scores are uniform.
    assert stated[0] <= max(asked, 1 / (count + 1))


def rows(numbers, label):
    images = [Embedded("", np.random.default_rng(n).bytes(16), np.array([n])) for n in numbers]
    return Examples.of(images, [label] * len(images), 1)


def test_the_memory_keeps_its_rules_through_random_updates(monkeypatch):
    monkeypatch.setattr(examples, "MOST_PER_CLASS", 20)
    monkeypatch.setattr(examples, "MOST_UNLABELED", 30)
    rng, memory = np.random.default_rng(0), rows([], 0)
    for _ in range(300):
        new = rows(rng.integers(0, 200, rng.choice([1, 3, 40])), rng.integers(-1, 4))
        merged = examples.merge(memory, new)
        assert len(set(merged.key_list())) == len(merged)
        assert not merged[merged.held_out].among(memory[memory.replay]).any()
        assert np.sum(merged.labels == UNLABELED) <= 30
        for label in set(merged.labels) - {UNLABELED}:
            own = merged[merged.labels == label]
            assert len(own) <= 20
            assert own.replay.any()
        if new.labeled.all():
            assert set(merged.labels[merged.among(new)]) <= {new.labels[0]}
        memory = merged
