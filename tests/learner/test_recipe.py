"""The recipe and the memory, on made-up features."""

import dataclasses

import numpy as np

from ocl_jax.learner.classifier import candidates, clusters, fitting, grouping, suspects
from ocl_jax.learner.classifier.arrays import unit
from ocl_jax.learner.features import Embedded
from ocl_jax.learner.storage import examples
from ocl_jax.learner.storage.examples import UNLABELED, Examples
from tests.learner.features import features, look_alikes


def fitted(unlabeled_kinds, noise=0.9, labels=2):
    rng, kinds = np.random.default_rng(1), np.repeat(np.arange(6), labels)
    pile = np.repeat(np.array(unlabeled_kinds, int), 60)
    return fitting.fit(features(rng, kinds, noise), kinds, features(rng, pile, noise), 6)


def accuracy(head, points, kinds):
    return np.mean(head.classify(points)[0][:, 0] == kinds)


def test_unlabeled_images_raise_the_accuracy():
    kinds = np.repeat(np.arange(6), 200)
    test = features(np.random.default_rng(2), kinds, 1.7)
    alone, helped = (accuracy(fitted(p, 1.7), test, kinds) for p in ([], range(6)))
    assert helped > alone + 0.08


def test_unseen_classes_get_novel_proxies_and_leave_the_known_ones_alone():
    assert len(fitted(range(6)).novel) == 0
    head = fitted(range(9))
    assert len(head.novel) == 3
    rng = np.random.default_rng(2)
    known, novel = (features(rng, np.repeat(k, 50)) for k in (np.arange(6), np.arange(6, 9)))
    assert accuracy(head, known, np.repeat(np.arange(6), 50)) > 0.98
    known, novel = (head.classify(x)[1] for x in (known, novel))
    assert np.quantile(novel, 0.99) < np.quantile(known, 0.05)


def test_a_rare_look_of_a_class_is_not_given_to_its_neighbour():
    rng, looks = np.random.default_rng(1), np.array([0] * 27 + [6] * 3 + [7] * 30 + [1] * 30)
    head = fitting.fit(look_alikes(rng, looks), np.arange(90) // 30, np.zeros((0, 48), "f4"), 3)
    rare = look_alikes(rng, np.full(100, 6))
    plain = dataclasses.replace(head, weights=0 * head.weights)
    assert accuracy(plain, rare, 0) < 0.2 < 0.6 < accuracy(head, rare, 0)


def evidence(known, new, shift=0.0):
    rng, labels = np.random.default_rng(1), np.repeat(np.arange(len(known)), 10)
    pile = np.repeat([*known, *new], 20)
    other_day = shift * rng.normal(size=(12, 48))[pile].astype("f4")
    other_day[pile >= 6] *= 0.3
    labeled = look_alikes(rng, np.repeat(known, 10))
    found = fitting.group(labeled, labels, look_alikes(rng, pile) + other_day, len(known))
    groups = candidates.candidates(found, labels, len(known))
    return {frozenset(pile[c.rows]): c.evidence for c in groups}


def test_new_look_alikes_get_groups_of_their_own():
    assert set(evidence(range(8), [8, 9])) == {frozenset([8]), frozenset([9])}


def test_a_new_class_convinces_and_known_ones_on_another_day_do_not():
    assert evidence(range(6, 10), [10])[frozenset([10])] > candidates.STRONG
    shifted = evidence(range(8), [], shift=1.0)
    assert shifted
    assert max(shifted.values()) < candidates.STRONG


def test_a_groups_core_has_no_member_that_fits_a_class_about_as_well():
    rng, centres = (
        np.random.default_rng(1),
        unit(features(np.random.default_rng(1), np.arange(2), 0)),
    )
    pile = unit(features(rng, np.ones(12, int), 0.3))
    pile[:2] = unit(pile[:2] + 0.95 * centres[0])
    whole = candidates.Candidate(np.arange(12), np.ones(12), np.zeros(1), 1.0)
    assert sorted(candidates.core(whole, pile, centres[:1]).rows) == list(range(2, 12))


def test_wrong_labels_are_the_first_suspects():
    rng, kinds = np.random.default_rng(1), np.repeat(np.arange(6), 10)
    labels = np.append(kinds, 6)  # A class of one image cannot be judged.
    labels[[3, 25]] = 4, 0
    found = suspects.suspects(unit(features(rng, np.append(kinds, 0))), labels)
    assert {row: suggestion for row, suggestion, _ in found} == {3: 0, 25: 2}


def test_the_metric_plays_down_what_varies_within_classes():
    rng, kinds = np.random.default_rng(1), np.repeat(np.arange(2), 200)
    points = features(rng, kinds, 0.3)
    points[:, 0] += rng.normal(0, 5, len(points))
    metric = fitting.fit(points, kinds, points[:0], 2).metric
    between = unit(points[kinds == 0].mean(0) - points[kinds == 1].mean(0))
    assert np.linalg.norm(metric[0]) < np.linalg.norm(between @ metric) / 2


def test_smoothing_draws_a_class_together():
    points = unit(features(np.random.default_rng(1), np.repeat(np.arange(3), 30)))
    before, after = ((x[:30] @ x[:30].T).mean() for x in (points, clusters.smoothed(points)))
    assert before < 0.7 < 0.9 < after


def test_thinning_takes_from_the_crowded_classes_only():
    rng = np.random.default_rng(1)
    kinds = rng.permutation(np.repeat(np.arange(6), [3000, 1000, 500, 8, 5, 5]))
    kept = clusters.thinned(unit(features(rng, kinds, 0.3)), 300)
    assert len(set(kept)) == 300
    assert np.bincount(kinds[kept])[3:].tolist() == [8, 5, 5]


def test_a_pile_beyond_the_tree_gives_whole_groups_of_common_and_rare_new_classes(monkeypatch):
    monkeypatch.setattr(grouping, "_MOST_IN_TREE", 200)
    rng, labels = np.random.default_rng(1), np.repeat(np.arange(4), 10)
    kinds = np.repeat([4, 0, 1, 2, 3, 5], [600, 600, 300, 50, 50, 12])
    found = grouping.group(features(rng, labels, 0.3), labels, features(rng, kinds, 0.3), 4)
    groups = sorted(kinds[c.rows].tolist() for c in candidates.candidates(found, labels, 4))
    assert groups == [[4] * 600, [5] * 12]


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
