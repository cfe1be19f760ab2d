"""A model chooses the kinds of feature that tell its classes apart."""

import numpy as np
import pytest

from ocl_jax.learner import Learner
from ocl_jax.learner.classifier.arrays import unit
from ocl_jax.learner.classifier.blend import KINDS, Blend
from tests.learner.features import features
from tests.learner.pictures import latest, write_cluttered
from tests.tiny_backbones import write_dinov2

LABELS = np.repeat(np.arange(8), 10)


def kinds_with(*noises, labels=LABELS):
    rng = np.random.default_rng(1)
    return np.concatenate([features(rng, labels, noise) for noise in noises], 1)


@pytest.mark.parametrize(
    ("noises", "chosen"),
    [((9, 9, 1), KINDS[2:]), ((30, 2.2, 2.2), KINDS[1:]), ((2.2, 2.2, 30), KINDS[:2])],
)
def test_the_kinds_that_classify_clearly_better_are_chosen(noises, chosen):
    assert Blend.fit(kinds_with(*noises), LABELS, 3).kinds == chosen


@pytest.mark.parametrize(
    ("noises", "labels"),
    [
        ((0.9, 0.1, 0.1), LABELS),
        ((30, 30, 30), LABELS),
        ((9, 9, 1), np.arange(8)),
        ((9, 9, 1), np.zeros(10, int)),
        ((9, 9, 1), np.zeros(0, int)),
    ],
    ids=["all right", "all noise", "one label a class", "one class", "no label"],
)
def test_without_clear_evidence_the_backbones_own_features_stay(noises, labels):
    given = kinds_with(*noises, labels=labels)
    assert np.array_equal(Blend.fit(given, labels, 3)(given), unit(given[:, :48]))


def test_images_that_are_all_alike_give_finite_features():
    given = np.ones((len(LABELS), 12), np.float32)
    assert np.isfinite(Blend.fit(given, LABELS, 3)(given)).all()


def test_a_model_turns_to_the_centre_of_cluttered_images_and_keeps_its_pile(tmp_path):
    learner, backbone = Learner("model"), write_dinov2(tmp_path / "vit", 64, patch=2, image_size=32)
    pile = write_cluttered("pile", range(5), seed=1)
    assert learner.update(unlabeled=pile, backbone=backbone).features == KINDS[:1]
    report = learner.update(write_cluttered("labeled", range(4)))
    assert KINDS[0] not in report.features and report.features[0] in str(report)
    assert np.sum(~latest("model").examples.labeled) == 50
    assert learner.evaluate(write_cluttered("test", range(4), seed=2)).accuracy > 95
    (group,) = learner.discover(pile).groups
    assert {path.split("/")[-2] for path in group.paths} == {"4"}
    assert learner.suspects() == []
