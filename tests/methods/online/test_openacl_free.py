"""What defines OpenACL-Free: no image is kept, and the unlabeled stream does a memory's work."""

import dataclasses
import pickle

import jax
import numpy as np
import pytest

from ocl_jax import testing
from ocl_jax.configuration import flags
from ocl_jax.configuration.blueprint import build_blueprint
from ocl_jax.data import ImageSet
from ocl_jax.errors import UserError
from ocl_jax.methods import OpenACLFree
from ocl_jax.methods.gaussians import Gaussians
from ocl_jax.methods.inference import features_of
from ocl_jax.methods.moving_means import directions, gaussians_of
from ocl_jax.methods.readouts import all_scores
from ocl_jax.training import loop
from tests.learner.pictures import write_classes, write_pile
from tests.support import (
    accuracies,
    batches_of,
    begun,
    digits,
    history,
    key,
    mean_directions,
    same,
    small,
    stages,
    trial,
)

FREE = small(OpenACLFree, class_il=True, updates_per_batch=2)
ONCE = dataclasses.replace(FREE, second_look=False, epochs=1)


def holds_an_image(state, images):
    """Whether any array has the first rows of one of these images, as bytes or as floats."""
    content, batch = pickle.dumps(jax.device_get(state)), images.take(np.arange(len(images)))
    forms = batch.images, batch.images.astype(np.float32), np.asarray(batch.pixels)
    return any(image[:4].tobytes() in content for form in forms for image in form[::3])


@pytest.mark.parametrize("method", [FREE, ONCE], ids=["twice", "once"])
def test_the_state_holds_no_pixels(method):
    data, state = stages(method)[-1], history(method)[-1]
    seen = ImageSet.join([data.labeled, data.stream])
    assert state.memory is None and not holds_an_image(state, seen)
    assert holds_an_image(state.keeping(some=seen.take(np.arange(1)).pixels), seen)
    # Nor could any hide there: wider images change the shape of no array but the first layer's.
    wider = jax.eval_shape(lambda: method.init(key(), (8, 16, 3)))
    changed = jax.tree.map(lambda a, b: a.shape != b.shape, state, wider)
    paths = [jax.tree_util.keystr(p) for p, x in jax.tree.leaves_with_path(changed) if x]
    assert paths and all("Dense_0" in path for path in paths)


@pytest.mark.parametrize(
    ("spec", "copies"),
    [
        ("openacl.py:openacl_free", 0),
        ("cil_qud.py:cil_qud_plus,no_memory", 0),
        ("cil_qud.py:cil_qud_plus", 2),
    ],
)
def test_no_copy_of_the_users_images_stays_in_the_cache(spec, copies, monkeypatch, tmp_path):
    monkeypatch.setenv("OCL_JAX_CACHE", str(tmp_path / "cache"))
    config = flags.load(f"configs/{spec},custom")
    labeled = write_classes(tmp_path / "labeled", {"cat": 0, "dog": 1, "hen": 2}, count=10)
    pile = write_pile(tmp_path / "pile", [3], count=160)
    config.data.update(path=str(labeled), external_path=str(pile), image_size=8, all_classes=True)
    config.data.update(unlabeled="whole_external", external_name="custom")
    data = build_blueprint(config).stages[0]
    assert len(list(tmp_path.glob("cache/**/*.bin"))) == copies
    assert all(images.take(np.arange(2)).images.any() for images in (data.labeled, data.pool))


def test_the_means_follow_the_drift_that_the_stream_shows():
    first, *_, last = history(FREE)[1:]
    truth = mean_directions(FREE, last, stages(FREE)[0].labeled)
    stayed, moved = (np.linalg.norm(gaussians_of(s).means[:2] - truth) for s in (first, last))
    assert moved < stayed / 2

    before, data = last.keeping(gaussians=history(FREE)[-2].extras["gaussians"]), stages(FREE)[-1]
    blind = dataclasses.replace(data, stream=data.stream.select(slice(0)))
    without = gaussians_of(FREE.end_task(key(), before, blind)).means[:2]
    assert moved < np.linalg.norm(without - truth)


def test_each_term_counts_and_the_stream_reaches_those_that_stand_in_for_a_memory():
    state, data = begun(FREE)
    state, batches = state.replace(params=history(FREE)[-1].params), batches_of(data)
    other = batches | {"unlabeled": data.pool.take(np.arange(12) + 200)}
    method = dataclasses.replace(FREE, view_label_weight=0.7)
    compiled = jax.jit(method.loss)

    def loss(*arguments):
        return jax.device_get(compiled(*arguments))

    (total, (_, terms)), (_, (_, others)) = (
        loss(key(), state, b, data.task) for b in (batches, other)
    )
    weights = {"labeled": 1, "guess": 0.5, "logit": 0.5, "feature": 3, "contrast": 2}
    weights |= {"view_label": 0.7}
    assert min(terms.values()) > 0 and len(terms) == len(weights)
    assert total == pytest.approx(sum(w * terms[f"{k}_loss"] for k, w in weights.items()), rel=1e-5)
    for name in ("guess_loss", "logit_loss", "feature_loss", "contrast_loss"):
        assert abs(others[name] / terms[name] - 1) > 0.01, name
    first = loss(key(), state, batches_of(digits().tasks[0]), digits().tasks[0].task)[1][1]
    assert first["logit_loss"] == first["feature_loss"] == 0


def test_the_rate_falls_with_the_steps_of_the_run():
    state = history(FREE)[1]

    @jax.jit
    def moved(step):
        after = FREE.descend(state.replace(step=step), state.params, 0.01)
        return abs(after.params["head"]["kernel"] - state.params["head"]["kernel"]).sum()

    assert moved(150) / moved(0) == pytest.approx(0.5, rel=1e-3)


@pytest.mark.parametrize("clause", testing.CLAUSES, ids=lambda clause: clause.__name__)
def test_the_single_look_keeps_the_contract(clause):
    clause(trial(ONCE))


def test_the_single_look_measures_with_the_previous_network_and_never_reads_the_task_again():
    (state, data), last = begun(ONCE), history(ONCE)[-1]
    points = np.asarray(directions(features_of(ONCE, state, data.labeled)))
    expected = [points[data.labeled.labels == label].mean(0) for label in (6, 7)]
    np.testing.assert_allclose(gaussians_of(last).means[6:], expected, atol=1e-5)

    *_, chunk = loop.train(ONCE, jax.tree.map(jax.numpy.copy, state), data, 0)
    assert same(ONCE.end_task(key(), chunk.state, None), last)
    pixels, untrained = batches_of(data)["labeled"].pixels, history(ONCE)[0].params
    assert same(
        *(all_scores(ONCE, s, pixels, data.task) for s in (last, last.replace(params=untrained)))
    )
    assert min(accuracies(ONCE, last)) > 70
    assert not any("second look" in used for used in ONCE.disclosures())
    assert any("second look" in used for used in FREE.disclosures())


def test_sums_give_the_gaussians_that_points_give():
    rng = np.random.default_rng(0)
    labels, points = rng.integers(2, 4, 50), rng.normal(size=(50, 6))
    known = Gaussians.empty(5, 6).with_classes(points[:20], np.arange(20) % 2, True)
    members = np.eye(5)[labels].T
    summed = known.with_sums(members.sum(1), members @ points, points.T @ points)
    for found, expected in zip(summed, known.with_classes(points, labels, True), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-12)


def test_a_background_without_unlabeled_images_is_refused():
    config = flags.load("configs/openacl.py:openacl_free")
    config.data.unlabeled = "none"
    with pytest.raises(UserError, match="use the config word supervised"):
        build_blueprint(config)


@pytest.mark.parametrize("word", ["supervised", "lwf", "untrained"])
def test_the_control_and_the_baselines_get_no_unlabeled_image(word):
    blueprint = build_blueprint(flags.load(f"configs/openacl.py:openacl_free,{word}"))
    assert not any(len(data.pool) for data in blueprint.stages)


def test_an_ablation_applies_to_the_control_too():
    method = flags.load("configs/openacl.py:openacl_free,supervised,no_settling,no_views").method
    assert method.settling == method.view_label_weight == 0


@pytest.mark.parametrize(
    "words",
    ["openacl_free,dinov2_small", "openacl_free,features", "openacl_plus,few_labels,vit_b16"],
)
def test_another_backbones_word_is_not_ignored(words):
    with pytest.raises(UserError, match=f"leave {words.rpartition(',')[2]} out"):
        flags.load(f"configs/openacl.py:{words}")


def test_the_single_look_refuses_a_run_whose_network_would_never_answer():
    with pytest.raises(UserError, match="needs two tasks"):
        dataclasses.replace(ONCE, num_tasks=1)
