import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ocl_jax.data import ImageSet, Task
from ocl_jax.evaluation.clean import evaluate
from ocl_jax.methods import Method, State, inference
from ocl_jax.models import ResNet
from ocl_jax.models.pretrained import Pretrained

EMPTY = State(0, {}, {}, (), None, {})
TASKS = [Task.at(index, [0, 0, 1, 1, 2, 2]) for index in range(3)]
IMAGES = ImageSet.of(np.zeros((3, 64, 64, 3), np.uint8), [1, 1, 0])


@dataclasses.dataclass(frozen=True, kw_only=True)
class Fixed(Method):
    odds: tuple

    def predict(self, state, pixels, task):
        return jnp.log(jnp.tile(jnp.array(self.odds), (len(pixels), 1)))


def score(odds, class_il, latest, images=IMAGES):
    method = Fixed(num_classes=6, num_tasks=3, class_il=class_il, odds=odds)
    return evaluate(method, EMPTY, images, TASKS[0], TASKS[latest])


def test_task_il_chooses_within_the_task_and_class_il_among_the_seen_classes():
    odds = (1, 2, 3, 1, 9, 1)
    assert score(odds, False, latest=2).accuracy == pytest.approx(200 / 3)
    assert score(odds, True, latest=0).accuracy == pytest.approx(200 / 3)
    assert score(odds, True, latest=1).accuracy == 0


def test_confidence_spans_every_output_and_is_zero_unless_a_seen_class_wins():
    np.testing.assert_allclose(score((1, 1, 13, 1, 1, 1, 2), False, 1).confidence, [0.65] * 3, 1e-5)
    assert not score((1, 1, 13, 1, 1, 1, 2), False, 0).confidence.any()
    assert not score((1, 1, 2, 1, 1, 1, 13), False, 2).confidence.any()


def test_a_task_without_test_images_has_no_accuracy():
    assert score((1,) * 6, False, 0, IMAGES.select(slice(0))).accuracy is None


@pytest.mark.parametrize("threads", [1, 3])
def test_batches_come_back_in_order_however_many_run_at_once(threads, monkeypatch):
    monkeypatch.setattr(inference, "_threads", lambda: threads)
    images = np.random.default_rng(0).integers(256, size=(321, 32, 32, 3), dtype=np.uint8)
    corners = inference.map_images(lambda pixels: pixels[:, 0, 0], ImageSet.of(images), ResNet())
    np.testing.assert_allclose(corners, images[:, 0, 0] / 255, atol=1e-6)


@pytest.mark.parametrize(("backend", "plain", "enlarged"), [("cpu", 50, 8), ("gpu", 500, 10)])
def test_a_batch_is_sized_by_what_the_backbone_sees(backend, plain, enlarged, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    images = ImageSet.of(np.zeros((1, 32, 32, 3), np.uint8))
    assert inference.batch_size(images, ResNet()) == plain
    assert inference.batch_size(images, Pretrained(None, True, 224)) == enlarged
