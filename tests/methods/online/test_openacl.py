"""OpenACL's defining mechanisms, and each of its switches."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ocl_jax import losses
from ocl_jax.data import ImageSet
from ocl_jax.errors import UserError
from ocl_jax.evaluation.clean import evaluate
from ocl_jax.methods import OpenACL
from ocl_jax.training import learn_task
from tests.support import batches_of, digits, initial, key, same, small


@functools.cache
def trained():
    """The state after two tasks."""
    state = initial(small(OpenACL))
    for data in digits().tasks[:2]:
        state = learn_task(small(OpenACL), state, data)
    return state


class Observed(OpenACL):
    """Keeps what its last forward pass saw and gave, and what it replayed."""

    def forward(self, state, pixels, mask):
        features, state = super().forward(state, pixels, mask)
        return features, state.replace(extras=state.extras | {"rows": (pixels, features)})

    def replay(self, key, state, task):
        return batches_of(digits().tasks[0])["labeled"]


def observe(**fields):
    method, data = small(Observed, **fields), digits().tasks[1]
    loss, (state, _) = jax.jit(method.loss)(key(), trained(), batches_of(data), data.task)
    return method, batches_of(data), loss, *state.extras["rows"]


@pytest.mark.parametrize(
    "fields",
    [{}, {"class_il": True}, {"sum_labeled_contrast": True, "contrast_weight": 1.0, "scale": 5.0}],
)
def test_the_loss_is_the_papers_sum_of_terms(fields):
    method, batches, loss, _, features = observe(**fields)
    pool, labels = trained().params["head"], batches["labeled"].labels
    both = np.r_[labels, method.replay(None, None, None).labels]
    own_task = None if method.class_il else np.arange(10) // 2 == both[:, None] // 2
    supervised = jnp.concatenate([features[:10], features[-10:]])
    proxy = losses.proxy_loss(supervised, pool, both, scale=method.scale, proxy_mask=own_task)
    p = losses.proxy_distribution(features, pool, scale=method.scale)
    labeled = losses.labeled_contrast(p[:10], p[10:20], labels, temperature=method.temperature)
    unlabeled = losses.unlabeled_contrast(p[20:32], p[32:44], temperature=method.temperature)
    contrast = labeled * (20 if method.sum_labeled_contrast else 1) + unlabeled
    np.testing.assert_allclose(loss, proxy + method.contrast_weight * contrast, rtol=1e-5)


@pytest.mark.parametrize("literal", [False, True])
def test_the_forward_pass_holds_distinct_views(literal):
    _, batches, _, pixels, _ = observe(clean_labeled_view=not literal, separate_replay=literal)
    assert len(pixels) == (44 if literal else 54)
    assert np.allclose(pixels[:10], batches["labeled"].pixels, atol=1e-6) != literal
    assert not np.allclose(pixels[:10], pixels[10:20], atol=0.01)
    assert not np.allclose(pixels[20:32], pixels[32:44], atol=0.01)


def test_unlabeled_images_train_the_free_proxies():
    method, data = small(OpenACL), digits().tasks[1]
    batches, step = batches_of(data), jax.jit(method.step)
    other = {**batches, "unlabeled": data.pool.take(np.arange(100, 112))}
    free = [
        step(key(), trained(), b, data.task, 0.1)[0].params["head"][4:] for b in (batches, other)
    ]
    assert np.abs(free[0] - free[1]).max() > 1e-4


@pytest.mark.parametrize("current", [False, True])
def test_replay_reaches_the_current_task_only_if_asked(current):
    method = small(OpenACL, replay_current_task=current, replay_size=40)
    batch = method.replay(key(), trained(), digits().tasks[1].task)
    assert set(batch.labels[batch.mask].tolist()) == ({0, 1, 2, 3} if current else {0, 1})


def adapt(**fields):
    method, data = small(OpenACL, **fields), digits().tasks[2]
    state, figures = method.begin_task(key(), trained(), data)
    return np.asarray(state.params["head"]), figures


@pytest.mark.parametrize("allocate", [False, True])
@pytest.mark.parametrize("kmeans", [False, True])
def test_adaptation_moves_and_renews_the_right_proxies(allocate, kmeans):
    before = np.asarray(trained().params["head"])
    after, figures = adapt(allocate=allocate, kmeans=kmeans)
    assert np.array_equal(after[:4], before[:4])
    inherited = (after[4:, None] == before[None, 4:]).all(2).any(1)
    assert inherited.tolist() == [allocate or not kmeans] * 2 + [not kmeans] * 4
    assert ("assignment_precision" in figures) == allocate
    assert len(np.unique(after, axis=0)) == 10


def test_each_new_class_takes_the_free_proxy_that_most_of_its_images_are_nearest():
    labeled = digits().tasks[2].labeled
    (batch,) = labeled.batches(len(labeled))
    free = np.asarray(trained().params["head"])[4:]
    features = np.asarray(small(OpenACL).embed(trained(), batch.pixels))
    nearest = (features @ free.T / np.linalg.norm(free, axis=1)).argmax(1)
    votes = np.array([np.bincount(nearest[batch.labels == c], minlength=6) for c in (4, 5)])
    winners, left = [0, 0], votes.copy()
    for _ in range(2):
        row, winners[row] = np.unravel_index(left.argmax(), left.shape)
        left[row], left[:, winners[row]] = -1, -1
    after, figures = adapt()
    assert np.array_equal(after[4:6], free[winners])
    precision = np.mean(votes[[0, 1], winners] / votes[:, winners].sum(0))
    assert figures["assignment_precision"] == pytest.approx(100 * precision)


def test_adaptation_classifies_a_task_before_training_on_it():
    method, scenario = small(OpenACL), digits()
    plain = small(OpenACL, allocate=False, kmeans=False)
    accuracies = []
    for seed in range(3):
        state = initial(method)
        for last, data, images in zip(
            scenario.tasks, scenario.tasks[1:], scenario.test[1:], strict=False
        ):
            state = learn_task(method, state, last, seed=seed)
            begun = [m.begin_task(key(seed), state, data)[0] for m in (method, plain)]
            scored = (evaluate(method, s, images, data.task, data.task) for s in begun)
            untrained = evaluate(method, initial(method), images, data.task, data.task)
            accuracies.append([one.accuracy for one in (*scored, untrained)])
    adapted, unadapted, untrained = np.mean(accuracies, 0)
    assert adapted > 65
    assert adapted > unadapted + 10
    assert adapted > untrained + 10


def test_the_first_task_has_no_adaptation():
    method = small(OpenACL)
    state, figures = method.begin_task(key(), initial(method), digits().tasks[0])
    assert same(state, initial(method))
    assert figures == {"proxies": 10}


def test_without_a_pool_kmeans_uses_the_labeled_images_and_steps_get_no_unlabeled_batch():
    empty = ImageSet.of(np.zeros((0, 8, 8, 3), np.uint8))
    data = dataclasses.replace(digits().tasks[2], pool=empty, stream=empty, unlabeled_ratio=0.0)
    method = small(OpenACL, allocate=False)
    state, _ = method.begin_task(key(), trained(), data)
    assert (state.params["head"][4:] >= 0).all()  # Centroids of features after a ReLU.
    assert list(method.phases(state, data)[0].plan(np.random.default_rng(0))) == ["labeled"]


def test_a_growing_pool_adds_proxies_at_eighty_percent_and_hides_the_rest():
    method = small(OpenACL, num_proxies=5, proxy_growth=5)
    state, sizes = initial(method), []
    for data in digits().tasks:
        state, figures = method.begin_task(key(), state, data)
        scores = method.predict(state, batches_of(data)["labeled"].pixels, data.task)
        assert (scores > -100).all(0).sum() == figures["proxies"]
        sizes.append(figures["proxies"])
    assert sizes == [5, 10, 10, 15]


def test_too_few_proxies_are_refused():
    with pytest.raises(UserError, match="num_proxies must be at least 8"):
        small(OpenACL, num_proxies=7)


def test_pmap_averages_the_gradients_and_keeps_the_devices_equal():
    # Without augmentation the loss draws nothing, so each device's update can be made alone.
    plain = {"crop_area": 1.0, "color_jitter": 0.0, "grayscale": 0.0}
    method, data = small(OpenACL, **plain), digits().tasks[1]
    state, shards = initial(method), [batches_of(data), batches_of(data)]
    shards[1]["labeled"] = data.labeled.take(np.arange(10))
    alone = [jax.jit(method.step)(key(), state, shard, data.task, 0.1)[0] for shard in shards]
    step = functools.partial(method.step, axis_name="devices")
    together, _ = jax.pmap(step, "devices", in_axes=(None, None, 0, None, None))(
        jax.random.key(0), state, jax.tree.map(lambda *x: np.stack(x), *shards), data.task, 0.1
    )
    first, second = (jax.tree.map(lambda x, i=i: np.asarray(x)[i], together) for i in (0, 1))
    assert same(first, second)
    assert first.memory.filled.sum() == 20
    mean = jax.tree.map(lambda a, b: (a + b) / 2, *((s.params, s.batch_stats) for s in alone))
    close = functools.partial(np.testing.assert_allclose, atol=1e-5)
    jax.tree.map(close, (first.params, first.batch_stats), mean)
