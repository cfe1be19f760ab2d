"""OpenACL+'s defining mechanisms, and the protocol that it keeps."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

from ocl_jax.configuration.flags import load
from ocl_jax.errors import UserError
from ocl_jax.methods import OpenACLPlus
from ocl_jax.methods.openacl.small_views import view_contrast
from ocl_jax.methods.readouts import all_scores
from tests.support import ROOT, batches_of, digits, history, key, same, small

PLUS = small(OpenACLPlus)


class Observed(OpenACLPlus):
    """Keeps what each forward pass saw and gave, and counts the rows in its statistics."""

    def forward(self, state, pixels, mask):
        features = pixels.reshape(len(pixels), -1)[:, :48] - 0.2
        self.passes.append((pixels, features))
        return features, state.replace(batch_stats=state.batch_stats + len(pixels))

    def replay(self, key, state, task):
        return batches_of(digits().tasks[0])["labeled"]


def observe(**fields):
    method, data = small(Observed, view_shrink=2, **fields), digits().tasks[1]

    @jax.jit
    def run(state):
        Observed.passes = []
        return method.loss(key(), state, batches_of(data), data.task), Observed.passes

    (loss, (state, scalars)), passes = run(history(PLUS)[1].replace(batch_stats=0))
    return method, loss, state, scalars, passes


def cross_entropy(logits, labels, allowed):
    log_p = scipy.special.log_softmax(np.where(allowed, logits, -np.inf), axis=-1)
    return -log_p[..., np.arange(len(labels)), labels].mean()


@pytest.mark.parametrize("class_il", [False, True])
def test_the_loss_is_the_sum_of_its_terms(class_il):
    weights = {"seen_weight": 0.7, "contrast_weight": 0.3, "view_label_weight": 0.4}
    method, loss, state, scalars, passes = observe(class_il=class_il, **weights)
    labels = np.concatenate([batches_of(digits().tasks[i])["labeled"].labels for i in (1, 0)])
    seen = np.arange(8) < 4
    own = seen if class_il else np.arange(8) // 2 == labels[:, None] // 2
    full, views, _ = (np.asarray(method.logits(state, features)) for _, features in passes)
    expected = (
        cross_entropy(full, labels, own)
        + 0.7 * cross_entropy(full, labels, seen)
        + 0.4 * cross_entropy(views.reshape(4, 20, 8), labels, own)
        + 0.3 * scalars["contrast_loss"]
    )
    assert scalars["contrast_loss"] > 0.1
    assert loss == pytest.approx(float(expected), rel=1e-5)


def test_every_image_has_distinct_small_views_which_leave_the_statistics_alone():
    _, _, state, _, passes = observe()
    assert [pixels.shape[:2] for pixels, _ in passes] == [(20, 8), (4 * 20, 4), (8 * 12, 4)]
    first, second = passes[2][0].reshape(8, 12, -1)[:2]
    assert np.abs(first - second).max(1).min() > 0.005
    assert state.batch_stats == 20


def test_unlabeled_images_move_the_backbone_through_the_contrast_alone():
    data = digits().tasks[1]
    other = batches_of(data) | {"unlabeled": data.pool.take(np.arange(100, 112))}

    def gradients(method):
        def loss(state, batches):
            return method.gradient(method.loss, key(), state, batches, data.task)[0]["backbone"]

        return [jax.jit(loss)(history(PLUS)[1], b) for b in (batches_of(data), other)]

    assert not same(*gradients(PLUS))
    assert same(*gradients(dataclasses.replace(PLUS, contrast_weight=0.0)))


def test_the_labeled_views_are_contrasted_only_on_request():
    assert observe(labeled_contrast_weight=1.0)[1] > observe()[1] + 0.1


def test_the_contrast_matches_each_view_with_the_other_views_of_its_image():
    points = np.random.default_rng(0).normal(size=(3, 5, 4))
    unit = points / np.linalg.norm(points, axis=-1, keepdims=True)
    terms = []
    for view in range(3):
        others = np.delete(unit, view, 0).mean(0)[:4]
        others /= np.linalg.norm(others, axis=-1, keepdims=True)
        terms.append(cross_entropy(unit[view, :4] @ others.T / 0.2, np.arange(4), True))
    found = view_contrast(jnp.asarray(points), jnp.arange(5) < 4, 0.2)
    assert found == pytest.approx(np.mean(terms), rel=1e-5)


def test_the_proxies_answer_until_the_discriminant_has_been_fitted_to_the_task():
    state, (learned, new) = history(PLUS)[1], digits().tasks[:2]
    pixels = batches_of(learned)["labeled"].pixels
    for data, by_proxies in ((learned, False), (new, True)):
        scores = all_scores(PLUS, state, pixels, data.task)
        assert same(PLUS.predict(state, pixels, data.task), scores["primary"]) == by_proxies


def test_only_labeled_images_are_stored():
    state = history(PLUS)[-1]
    labeled = {
        image.tobytes()
        for data in digits().tasks
        for image in data.labeled.take(np.arange(len(data.labeled))).images
    }
    assert {image.tobytes() for image in np.asarray(state.memory.items["images"])} <= labeled
    assert state.extras == {}


@pytest.mark.parametrize("setting", ["task_il", "class_il"])
def test_it_has_openacls_data_backbone_and_budget(setting):
    ours, theirs = (
        load(f"{ROOT}/configs/openacl.py:cifar100,{setting},{word}")
        for word in ("openacl_plus", "")
    )
    assert (ours["method"]["name"], ours["optimizer"]["name"]) == ("openacl_plus", "muon")
    assert (ours["data"], ours["model"]) == (theirs["data"], theirs["model"])
    for name in ("epochs", "batch_size", "updates_per_batch", "memory_size", "replay_size"):
        assert ours["method"][name] == theirs["method"][name]


def test_views_without_pixels_are_refused():
    with pytest.raises(UserError, match="view_shrink must be at most 8"):
        small(OpenACLPlus, view_shrink=9).check(digits().tasks)
