"""The unknown flag and its calibration, on made-up features."""

import functools

import jax
import numpy as np
import pytest

from ocl_jax.learner.classifier import fitting
from ocl_jax.learner.classifier.calibration import calibrated, looks
from ocl_jax.learner.classifier.flag import THRESHOLD, Flag
from tests.learner.features import features, look_alikes

LABELS = np.repeat(np.arange(6), 15)


def fitted(labeled, labels, pile):
    """Returns the function from features to their novelty."""
    trials = [(Flag.fit(labeled[~f], labels[~f]), labeled[f]) for f in looks(labeled, labels)]
    flag = calibrated(Flag.fit(labeled, labels), trials, pile, 0.05)[0]
    return functools.partial(flag.novelty, head=fitting.fit(labeled, labels, pile, 6))


def flagged(novelty, points):
    return novelty(points) > THRESHOLD


@pytest.mark.parametrize("seed", range(5))
def test_no_pile_lowers_any_images_novelty(seed):
    rng = np.random.default_rng(seed)
    labeled, test = features(rng, LABELS, 1.3), features(rng, np.arange(600) % 12, 1.3)
    pile = features(rng, rng.zipf(1.5, rng.choice([3, 30, 600])) % 12, rng.choice([0.1, 1.3, 3]))
    without, after = (fitted(labeled, LABELS, p) for p in (pile[:0], np.vstack([pile, test[:60]])))
    assert 0 < flagged(without, test).mean() < 1
    assert (after(test) >= without(test)).all()


def test_a_pile_exposes_the_new_classes_that_it_holds():
    rng = np.random.default_rng(0)
    labels = LABELS.repeat(3)
    labeled, pile = features(rng, labels, 1.5), features(rng, np.arange(360) % 9, 1.5)
    known, new = features(rng, np.arange(600) % 6, 1.5), features(rng, 6 + np.arange(300) % 3, 1.5)
    without, after = (fitted(labeled, labels, p) for p in (pile[:0], pile))
    assert flagged(after, new).mean() > flagged(without, new).mean() + 0.02
    assert flagged(after, known).mean() < 0.05


def test_the_new_classes_of_a_pile_are_more_novel_than_the_known_ones():
    rng, labels = np.random.default_rng(1), np.repeat(np.arange(6), 2)
    novelty = fitted(features(rng, labels), labels, features(rng, np.repeat(np.arange(9), 60)))
    rng = np.random.default_rng(2)
    known, novel = (features(rng, np.repeat(k, 50)) for k in (np.arange(6), np.arange(6, 9)))
    assert np.quantile(novelty(novel), 0.01) > np.quantile(novelty(known), 0.95)


def test_a_class_that_fills_the_pile_is_not_called_unknown():
    rng = np.random.default_rng(0)
    pile = features(rng, rng.permutation(np.repeat(np.arange(9), [900, 9, 4, 2, 2, 2, 20, 8, 3])))
    flag = fitted(features(rng, LABELS), LABELS, pile)
    assert flagged(flag, features(rng, np.zeros(300, int))).mean() < 0.1
    assert flagged(flag, features(rng, np.full(100, 8))).mean() > 0.9


@pytest.mark.parametrize(("count", "asked"), [(3, 0.3), (19, 0.05), (60, 0.1)])
def test_the_stated_false_alarm_rate_is_the_true_one(count, asked):
    rng, rates = np.random.default_rng(0), []
    labeled, pile = features(rng, LABELS), features(rng, np.arange(90) % 6, 1.5)
    flag, head = Flag.fit(labeled, LABELS), fitting.fit(labeled, LABELS, pile, 6)
    for _ in range(200 if count > 19 else 2000):
        unseen, later = np.split(features(rng, rng.integers(0, 6, count + 100)), [count])
        ready, stated, _ = calibrated(flag, [(flag, unseen)], pile[: 90 * (count > 19)], asked)
        rates.append(np.mean(ready.novelty(later, head) > THRESHOLD))
    assert stated <= asked
    # With a pile, the two scores' false alarms overlap, so the stated rate is only a bound.
    assert (0.7 if count > 19 else 0.9) * stated < np.mean(rates) < 1.1 * stated
    assert calibrated(flag, [(flag, later[:18])], pile, 0.05)[1:] == (None, 18)


def test_the_rate_holds_for_other_shoots_than_the_labeled_ones():
    rng, rates = np.random.default_rng(0), []
    for _ in range(10):
        shoots = features(rng, LABELS[::3]).repeat(3, 0)
        labeled = shoots + 0.2 * rng.normal(size=shoots.shape).astype("f4")
        later = features(rng, np.arange(300) % 6, 0.92)
        rates.append(flagged(fitted(labeled, LABELS, labeled[:0]), later).mean())
    assert np.mean(rates) < 0.06


def test_an_image_between_look_alikes_is_unsure_and_a_new_look_alike_is_unknown():
    rng, kinds = np.random.default_rng(1), np.repeat(np.arange(10), 10)
    labeled = look_alikes(rng, kinds)
    head, flag = fitting.fit(labeled, kinds, labeled[:0], 10), Flag.fit(labeled, kinds)
    loose, tight, twin, far = (look_alikes(rng, np.full(100, kind)) for kind in (0, 6, 10, 0))
    between = (tight + look_alikes(rng, np.full(100, 7))) / 2
    assert np.median(head.classify(between)[1]) < np.quantile(head.classify(tight)[1], 0.05)
    novelty = functools.partial(flag.novelty, head=head)
    assert novelty(between).max() < novelty(rng.normal(size=far.shape)).min()
    # By the distance alone, the twin would pass for more familiar than the loose class.
    cosines = [(flag.project(x) @ flag.means.T).max(1) for x in (loose, twin)]
    assert np.median(cosines[1]) > np.median(cosines[0])
    assert np.median(novelty(twin)) > np.quantile(novelty(loose), 0.75)


def test_jax_gives_the_novelty_that_numpy_does():
    rng = np.random.default_rng(0)
    pile = features(rng, np.arange(90) % 9)
    novelty = fitted(features(rng, LABELS), LABELS, pile)
    assert novelty.keywords["head"].trusted.any()
    np.testing.assert_allclose(jax.jit(novelty)(pile), novelty(pile), atol=1e-5)
