"""No test image is trained on, under whatever name: in a data set, a domain or a pool."""

import numpy as np
import pytest

from ocl_jax.data.scenarios import splitting
from ocl_jax.data.scenarios.options import DataOptions
from ocl_jax.errors import UserError
from tests.data.miniatures import load, noise

IMAGES, LABELS = noise(40), np.arange(40) % 2


def arrays(path, train, test=None, name="custom", images=IMAGES, **options):
    parts = {"x": images[train], "y": LABELS[train]}
    np.savez(path, **parts, **({"x_test": images[test], "y_test": LABELS[test]} if test else {}))
    return load(path, name, **options)


def contents(*sets):
    return {x.tobytes() for one in sets for x in one.take(np.arange(len(one))).images}


@pytest.mark.parametrize("name", ["custom", "features"])
def test_a_copy_of_a_training_image_is_not_tested_on(data, name, caplog):
    images = IMAGES if name == "custom" else np.float32(IMAGES.reshape(40, -1))
    dataset = arrays(data / "a.npz", [0, 1, 2, 3], [5, 2, 4], name, images)
    np.testing.assert_array_equal(dataset.train.images, images[:4])
    np.testing.assert_array_equal(dataset.test.images, images[[5, 4]])
    assert dataset.test.labels.tolist() == [1, 0]
    assert "copies of training images, left out: 1" in caplog.text
    with pytest.raises(UserError, match="All 2 test images are copies"):
        arrays(data / "b.npz", [0, 1], [1, 0], name, images)


def test_a_published_set_stays_whole_and_has_the_same_fingerprint(data):
    images = noise(11, side=8)
    np.savez(data / "a.npz", x=images[:10], y=range(10), x_test=images[9:], y_test=[9, 0])
    published, own = load(data, "digits"), load(data)
    assert (len(published.test.labels), len(own.test.labels)) == (2, 1)
    assert published.fingerprint == own.fingerprint


def test_the_held_out_fifth_has_no_copy_in_training(data):
    dataset = arrays(data / "a.npz", [*range(40), *range(20)])
    options = DataOptions(name="custom", num_tasks=1, all_classes=True, label_fraction=1.0)
    scenario = splitting.by_class(dataset, options, 0)
    assert 0 < len(scenario.test[0]) < 12 and len(scenario.labeled[0]) == 48
    assert contents(*scenario.test).isdisjoint(contents(*scenario.labeled))


def test_a_domain_is_not_tested_on_another_ones_training_images(data):
    day = arrays(data / "day.npz", [0, 1, 2, 3], [4, 5])
    night = arrays(data / "night.npz", [4, 6, 7, 9], [10, 11])
    options = DataOptions(name="custom", domains="all", label_fraction=1.0)
    scenario = splitting.by_domain({"day": day, "night": night}, options, 0)
    assert contents(*scenario.test) == {x.tobytes() for x in IMAGES[[5, 10, 11]]}


@pytest.mark.parametrize("test", [None, [30, 31]])
def test_a_pool_loses_the_test_images(data, test):
    dataset = arrays(data / "a.npz", list(range(30)), test)
    pool = arrays(data / "pool.npz", list(range(40)), need_labels=False)
    options = DataOptions(
        name="custom",
        num_tasks=1,
        all_classes=True,
        unlabeled="whole_external",
        external_name="custom",
    )
    scenario = splitting.by_class(dataset, options, 0, pool)
    assert contents(scenario.unlabeled) == {x.tobytes() for x in IMAGES} - contents(*scenario.test)
    assert len(scenario.unlabeled) == (38 if test else 34)


def test_a_task_without_test_images_is_named(data, caplog):
    np.savez(data / "a.npz", x=IMAGES[:14], y=[0] * 5 + [1] * 5 + [7, 7, 8, 8])
    splitting.by_class(load(data), DataOptions(name="custom", num_tasks=2, all_classes=True), 0)
    assert "task 2 (7, 8) has no test image" in caplog.text
