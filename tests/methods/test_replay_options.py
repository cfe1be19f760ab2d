"""SCR, augmented replay, replay with many epochs, and a memory of a fixed total."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ocl_jax.methods import ER, METHODS, ReplayMethod
from ocl_jax.methods.online.scr import supervised_contrast
from ocl_jax.training import learn_task, loop
from tests.support import (
    Transparent,
    accuracies,
    begun,
    first_batches,
    history,
    initial,
    key,
    same,
    small,
    stages,
)

SCR = small(METHODS["scr"], class_il=True, crop_area=0.7, replay_size=30)


def test_the_contrast_averages_over_positives_outside_the_logarithm():
    points = jnp.array([[1.0, 0], [1, 0], [0, 1], [-1, 0], [5, 5]])
    labels, mask = jnp.array([0, 0, 0, 1, 0]), jnp.arange(5) < 4
    first = np.log(np.e + 1 + 1 / np.e) - 0.5  # Its positives have cosines of 1 and 0.
    expected = (2 * first + np.log(3)) / 4  # The last real row has no positive.
    assert float(supervised_contrast(points, labels, mask, 1.0)) == pytest.approx(expected, 1e-5)


def test_scr_remembers_by_its_class_means():
    assert min(accuracies(SCR, history(SCR)[-1])) > 70


def test_scrs_review_passes_once_over_the_memory_at_a_tenth_of_the_rate():
    state, data = history(SCR)[-1], stages(SCR)[-1]
    review = SCR.phases(state, data)[-1]
    column = review.plan(np.random.default_rng(0))["reviewed"]
    assert len(np.unique(column.indices)) == column.indices.size == 60  # Two whole batches of 80.
    assert np.array_equal(column.images.labels, state.memory.items["labels"])
    assert review.learning_rates(np.zeros(1)) == pytest.approx(0.01)
    assert int(state.memory.offered[0]) == sum(2 * len(data.labeled) for data in stages(SCR))


@pytest.mark.parametrize("augmentation", ["crop", "crop_flip", "simclr"])
def test_augmentation_changes_what_an_update_sees_and_not_what_is_stored(augmentation):
    class Spy(ER):
        def loss(self, key, state, batches, task):
            shown = batches["labeled"].images, self.replay(key, state, task).images
            changed = [(x != original).any((1, 2, 3)).mean() for x in shown]
            return 0.0, (state, dict(zip(("incoming", "replayed"), changed, strict=True)))

    method = small(Spy, class_il=True, backbone=Transparent(), augmentation=augmentation)
    data = stages(method)[0]
    batch = data.labeled.take(np.zeros(10, int))
    original, step = batch.images[0], jax.jit(method.step)
    state, _ = step(key(), initial(method), {"labeled": batch}, data.task, 0.1)
    state, scalars = step(key(1), state, {"labeled": batch}, data.task, 0.1)
    assert min(scalars["incoming"], scalars["replayed"]) > 0.5
    assert (state.memory.items["images"][:20] == original).all()


@pytest.mark.parametrize("name", [n for n, c in METHODS.items() if issubclass(c, ReplayMethod)])
def test_every_replay_method_augments_both_incoming_and_stored_images(name, monkeypatch):
    calls = []
    views = {"crop": lambda key, images: calls.append(len(images)) or images}
    monkeypatch.setattr("ocl_jax.methods.replay._AUGMENTATIONS", views)
    method = small(METHODS[name], class_il=True, augmentation="crop", batch_size=9)
    state, data = jax.eval_shape(lambda: method.init(key(), (8, 8, 3))), stages(method)[-1]
    batches = {"labeled": data.labeled.take(np.arange(9)), "unlabeled": data.pool.take([0, 1])}
    jax.eval_shape(method.step, key(), state, batches, data.task, 0.1)
    assert 9 in calls
    assert set(calls) - {9}


def test_offline_replay_crops_and_der_stores_logits():
    method = small(METHODS["offline_der"])
    state, data = begun(method)
    assert state.memory.items["logits"].any(1).all()
    batch = first_batches(method, state, data)["labeled"]
    assert same(method._augmented(key(), batch), batch)
    cropping = small(METHODS["offline_er"], crop_padding=1)
    assert not same(cropping._augmented(key(), batch), batch)


def test_a_fixed_total_is_shared_by_the_classes_so_far_which_keep_their_first_exemplars():
    method = small(METHODS["icarl"], fixed_total=True, epochs=1)
    states, steps = [initial(method)], []
    for data in stages(method):
        steps.append(loop.count_steps(method, states[0], data))
        states.append(learn_task(method, states[-1], data))
    counts = [np.bincount(s.memory.items["labels"][s.memory.filled]).tolist() for s in states[1:]]
    assert counts == [[24] * 2, [12] * 4, [8] * 6, [6] * 8]
    first, last = (np.asarray(state.memory.items["images"]) for state in (states[1], states[-1]))
    assert np.array_equal(last[:12], first[np.r_[:6, 24:30]])
    assert len(np.unique(first, axis=0)) == 48
    assert len(method.training_images(states[1], stages(method)[1])) == 48 + len(
        stages(method)[1].labeled
    )
    assert steps == np.diff([int(state.step) for state in states]).tolist()
