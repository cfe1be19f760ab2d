"""The split into tasks, and the batches that are drawn from it."""

import dataclasses

import numpy as np
import pytest

from ocl_jax.configuration.config import complete
from ocl_jax.data import Dataset, ImageSet, Split
from ocl_jax.data.scenarios import scenario as scenarios
from ocl_jax.data.scenarios.options import DataOptions
from ocl_jax.data.scenarios.splitting import by_class
from ocl_jax.errors import UserError
from ocl_jax.methods import OpenACL
from ocl_jax.presets import online_config
from tests.support import digits


def dataset(name, classes, per_class, test_per_class=2):
    """Images of one pixel, which holds the class's number."""

    def split(count):
        labels = np.tile(np.arange(classes, dtype=np.int32), count)
        return Split(
            np.broadcast_to(labels.astype(np.uint8)[:, None, None, None], (len(labels), 1, 1, 3)),
            labels,
        )

    return Dataset(
        name, tuple(map(str, range(classes))), split(per_class), split(test_per_class), ""
    )


def true_classes(images):
    return images.take(np.arange(len(images))).images[:, 0, 0, 0]


def split(data, seed=0, external=None, **options):
    return by_class(data, DataOptions(name=data.name, **options), seed, external)


def plan_of(data):
    method = OpenACL(num_classes=1, num_tasks=1)
    return method.phases(None, data)[0].plan(np.random.default_rng(0))


@pytest.mark.parametrize(
    ("name", "classes", "per_class", "fraction", "tasks", "labeled", "pool", "unlabeled_batch"),
    [
        ("cifar10", 10, 5000, 0.2, 3, 2000, 44_000, 73),
        ("cifar10", 10, 5000, 0.5, 3, 5000, 35_000, 23),
        ("cifar100", 100, 500, 0.2, 16, 500, 42_000, 52),
        ("cifar100", 100, 500, 0.5, 16, 1250, 30_000, 15),
        ("tiny_imagenet", 200, 500, 0.2, 20, 600, 88_000, 73),
    ],
)
def test_the_papers_sizes(
    name, classes, per_class, fraction, tasks, labeled, pool, unlabeled_batch
):
    scenario = split(dataset(name, classes, per_class), label_fraction=fraction)
    assert [len(data.labeled) for data in scenario.tasks] == [labeled] * tasks
    assert len(scenario.tasks[0].pool) == pool
    plans = [plan_of(data)["unlabeled"] for data in scenario.tasks]
    assert {plan.indices.shape for plan in plans} == {(labeled // 10, unlabeled_batch)}
    used = np.concatenate([plan.images.rows[plan.indices.ravel()] for plan in plans])
    assert len(np.unique(used)) == len(used)


def test_stanford_cars_learns_the_semantic_shift_benchmarks_known_classes():
    scenario = split(dataset("stanford_cars", 196, 4))
    assert np.bincount(scenario.class_tasks).tolist() == [7] * 14
    assert scenario.class_names[:7] == ("0", "1", "2", "7", "9", "11", "16")
    assert set(true_classes(scenario.novel)) >= {23, 42, 83, 94, 113, 126, 190}  # Its hard set.
    for images in (scenario.tasks[5].labeled, scenario.test[5]):
        names = [scenario.class_names[label] for label in images.labels]
        assert names == [str(number) for number in true_classes(images)]


def test_labeled_validation_and_unlabeled_images_are_disjoint_and_hidden_labels_are_gone():
    data = dataset("cifar10", 10, 40)
    scenario = split(data, validation_fraction=0.25, evaluate_on="validation")
    pool = scenario.tasks[0].pool
    parts = [pool, *(task.labeled for task in scenario.tasks), *scenario.test]
    assert sorted(np.concatenate([part.rows for part in parts])) == list(range(400))
    assert all(part.sources[0] is data.train.images for part in parts)
    assert [len(images) for images in scenario.test] == [10] * 3
    assert not len(scenarios.never_learned(scenario))
    assert set(pool.labels) == {-1} == set(scenario.tasks[1].stream.labels)


def test_test_labels_and_unknown_classes_labels_do_not_reach_a_method():
    data = dataset("cifar10", 10, 20)
    labels = np.where(data.train.labels >= 6, 9, data.train.labels).astype(np.int32)
    changed = dataclasses.replace(
        data,
        train=Split(data.train.images, labels),
        test=Split(data.test.images, data.test.labels[::-1]),
    )
    for a, b in zip(split(data).tasks, split(changed).tasks, strict=True):
        for name in ("labeled", "pool", "stream"):
            assert np.array_equal(getattr(a, name).rows, getattr(b, name).rows)
            assert np.array_equal(getattr(a, name).labels, getattr(b, name).labels)


def test_the_seed_alone_chooses_the_labeled_images():
    data = dataset("cifar10", 10, 20)
    rows = [
        split(data, seed, unlabeled=pool).tasks[1].labeled.rows.tolist()
        for seed, pool in [(0, "all"), (0, "none"), (1, "all")]
    ]
    assert rows[0] == rows[1] != rows[2]


@pytest.mark.parametrize(
    ("unlabeled", "known", "unknown", "outside"),
    [
        ("all", 60, 80, 0),
        ("none", 0, 0, 0),
        ("unknown", 0, 80, 0),
        ("external", 0, 0, 140),
        ("mixed", 60, 80, 35),
    ],
)
def test_unlabeled_sources_are_sized_as_in_the_paper(unlabeled, known, unknown, outside):
    external, fields = None, {}
    if outside:
        images = Split(np.full((500, 1, 1, 3), 255, np.uint8), np.zeros(500, np.int32))
        external, fields = Dataset("svhn", (), images, images, ""), {"external_name": "svhn"}
    scenario = split(dataset("cifar10", 10, 20), 0, external, unlabeled=unlabeled, **fields)
    counts, _ = np.histogram(true_classes(scenario.tasks[0].pool), [0, 6, 10, 256])
    assert counts.tolist() == [known, unknown, outside]


def test_a_set_without_a_test_part_holds_a_fifth_out():
    scenario = split(dataset("custom", 10, 20, test_per_class=0), label_fraction=1.0)
    assert np.bincount(scenario.class_tasks).tolist() == [2] * 4
    assert [len(images) for images in scenario.test] == [8] * 4
    assert not set(scenario.test[0].rows) & set(scenario.tasks[0].labeled.rows)


def test_a_task_gets_two_classes_where_there_are_enough():
    assert split(dataset("custom", 6, 4), num_tasks=3).class_tasks.tolist() == [0, 0, 1, 1, 2, 2]


def test_joint_training_mixes_all_tasks_and_sees_each_image_once():
    (merged,) = scenarios.stages(digits(), merged=True)
    column = plan_of(merged)["labeled"]
    batch = column.images.take(column.indices)
    assert len(set(batch.labels[:2].ravel() // 2)) > 2
    assert sorted(column.indices[batch.mask]) == list(range(len(merged.labeled)))
    assert len(merged.labeled) == sum(len(data.labeled) for data in digits().tasks)


def test_image_sets_join_select_and_pad():
    a, b = (ImageSet.of(np.full((2, 1, 1, 3), v, np.uint8), [v, v + 1]) for v in (3, 7))
    first, second = ImageSet.join([a, b]).select(np.array([3, 0, 2])).batches(2)
    assert (first.images[:, 0, 0, 0].tolist(), first.labels.tolist()) == ([7, 3], [8, 3])
    assert (second.images[:, 0, 0, 0].tolist(), second.mask.tolist()) == ([7, 0], [True, False])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_tasks": 6, "classes_per_task": 2}, "need 12 classes, but cifar10 has 10"),
        ({"num_tasks": 11}, "need 11 classes"),
        ({"task_sizes": (6, 5)}, r"tasks of 6 \+ 5 classes need 11 classes"),
        ({"task_sizes": (2, 0)}, "whole numbers above 0"),
        ({"task_sizes": (2, 3), "num_tasks": 3}, "has 2 tasks, but num_tasks is 3"),
        ({"task_sizes": (2, 3), "classes_per_task": 2}, "exclude each other"),
        ({"blur": 0.1, "num_tasks": 1}, "at least two tasks"),
        ({"unlabeled": "current", "label_fraction": 1.0}, "all is labeled"),
        ({"domains": "a,b"}, "add the config word custom"),
        ({"class_order": "0,1,1,2,3,4"}, "the class '1' twice"),
        ({"class_order": "0,1,2"}, "has 3 classes, but the tasks take 6"),
        ({"class_order": "0,1,2,3,4,10"}, "from 0 to 9, but it has '10'"),
        ({"class_order": "icrl"}, "did you mean icarl"),
        ({"label_fraction": 0.01}, "class '0' has 20 training images.*no labeled image"),
        ({"validation_fraction": 0.01}, "no validation image"),
        ({"label_fraction": 1.5}, "label_fraction must be at most 1"),
        ({"evaluate_on": "validation"}, "needs a validation_fraction"),
        ({"unlabeled": "mixed"}, "external_name"),
        (
            {"unlabeled": "unknown", "num_tasks": 5, "classes_per_task": 2},
            "every class is in a task",
        ),
    ],
)
def test_impossible_splits_are_refused(options, message):
    with pytest.raises(UserError, match=message):
        split(dataset("cifar10", 10, 20), **options)


@pytest.mark.parametrize(("tasks", "size"), [(0, 20), (10, 10), (20, 5)])
def test_all_classes_are_shared_out_in_an_order_that_follows_the_seed(tasks, size):
    data, options = dataset("cifar100", 100, 2), {"all_classes": True, "class_order": "random"}
    first, second = (split(data, seed, num_tasks=tasks, **options) for seed in (0, 1))
    assert np.bincount(first.class_tasks).tolist() == [size] * (100 // size)
    assert sorted(first.class_names) == sorted(data.class_names)
    assert first.class_names != second.class_names


@pytest.mark.parametrize(
    ("options", "sizes"),
    [
        ({"task_sizes": (5, 1, 3)}, (5, 1, 3)),
        ({"all_classes": True, "num_tasks": 3}, (4, 3, 3)),
        ({"all_classes": True, "classes_per_task": 4}, (4, 4, 2)),
        ({"all_classes": True, "num_tasks": 3, "classes_per_task": 3}, (3, 3, 3)),
    ],
)
def test_tasks_may_differ_in_size_and_any_class_left_over_is_counted(options, sizes, caplog):
    scenario = split(dataset("custom", 10, 4), **options)
    ends = np.cumsum(sizes)
    for data, test, start, end in zip(
        scenario.tasks, scenario.test, [0, *ends], ends, strict=False
    ):
        assert set(true_classes(data.labeled)) == set(true_classes(test)) == set(range(start, end))
    assert scenarios.task_sizes(scenario) == sizes
    assert ("leave out 1 of the 10 classes" in caplog.text) == (sizes == (3, 3, 3))


@pytest.mark.parametrize(
    "order",
    [
        "4, 2,0,1,3",
        "4,2,0,1",
        'eel, "cod, salted",ant,bee',
        "['eel', 'cod, salted', 'ant', 'bee']",
        [4, 2, 0, 1],
        np.array([4, 2, 0, 1, 3]),
        ("eel", "cod, salted", "ant", "bee"),
    ],
    ids=str,
)
def test_classes_come_in_an_order_of_numbers_or_of_names(order):
    names = ("ant", "bee", "cod, salted", "dog", "eel")
    data = dataclasses.replace(dataset("custom", 5, 4), class_names=names)
    config = online_config("er", "custom")
    config.data.class_order = order
    scenario = split(data, class_order=complete(config)["data"]["class_order"])
    assert scenario.class_names == ("eel", "cod, salted", "ant", "bee")
    assert set(true_classes(scenario.test[0])) == {2, 4}


def test_classes_that_are_named_by_numerals_go_by_their_names():
    data = dataclasses.replace(dataset("custom", 5, 4), class_names=tuple("12345"))
    assert split(data, class_order="4,3,2,1").class_names == tuple("4321")
    assert split(data, class_order="4,3,2,1,0").class_names == tuple("5432")  # As in 0.1.0.


def test_icarls_order_is_the_published_one_whatever_the_seed():
    first = split(dataset("cifar100", 100, 2), 7, class_order="icarl").class_names[:10]
    assert list(map(int, first)) == [68, 56, 78, 8, 23, 84, 90, 65, 74, 76]


def test_unlabeled_images_can_be_those_of_the_current_task_alone():
    scenario = split(dataset("cifar10", 10, 20), unlabeled="current")
    for index, data in enumerate(scenario.tasks):
        assert sorted(true_classes(data.pool)) == [2 * index] * 10 + [2 * index + 1] * 10
        assert np.array_equal(data.pool.rows, data.stream.rows) and set(data.pool.labels) == {-1}
        assert not set(data.pool.rows) & set(data.labeled.rows)
    assert len(scenarios.stages(scenario, merged=True)[0].pool) == 60


def test_blur_deals_a_share_of_each_class_evenly_to_the_other_tasks():
    sharp, blurry = (split(dataset("cifar10", 10, 40), blur=blur) for blur in (0.0, 0.2))
    counts = [np.bincount(true_classes(data.labeled)).tolist() for data in blurry.tasks]
    assert counts == [[16, 16, 2, 2, 2, 2], [2, 2, 16, 16, 2, 2], [2, 2, 2, 2, 16, 16]]
    rows = [sorted(np.concatenate([x.rows for x in s.labeled])) for s in (sharp, blurry)]
    assert rows[0] == rows[1]
    assert all(np.array_equal(a.rows, b.rows) for a, b in zip(sharp.test, blurry.test, strict=True))
    assert blurry.classes_recur and not sharp.classes_recur
    assert [int(data.recurring.sum()) for data in blurry.tasks] == [0, 6, 6]
    assert blurry.tasks[0].task.seen.all()


def test_a_whole_external_pool_needs_no_hidden_labels():
    options = {"unlabeled": "whole_external", "external_name": "svhn", "label_fraction": 1.0}
    pool = split(dataset("cifar10", 10, 4), 0, dataset("svhn", 10, 30), **options).tasks[0].pool
    assert sorted(pool.rows) == [*range(300)] and set(pool.labels) == {-1}
