"""The split into tasks, and the batches that are drawn from it."""

import dataclasses

import numpy as np
import pytest

from ocl_jax.data import Dataset, ImageSet, Split
from ocl_jax.data.scenarios.benchmark import DataOptions, make_benchmark
from ocl_jax.errors import UserError
from ocl_jax.methods import OpenACL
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
    return make_benchmark(data, DataOptions(name=data.name, **options), seed, external)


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
    benchmark = split(dataset(name, classes, per_class), label_fraction=fraction)
    assert [len(data.labeled) for data in benchmark.tasks] == [labeled] * tasks
    assert len(benchmark.tasks[0].pool) == pool
    plans = [plan_of(data)["unlabeled"] for data in benchmark.tasks]
    assert {plan.indices.shape for plan in plans} == {(labeled // 10, unlabeled_batch)}
    used = np.concatenate([plan.images.rows[plan.indices.ravel()] for plan in plans])
    assert len(np.unique(used)) == len(used)


def test_stanford_cars_learns_the_semantic_shift_benchmarks_known_classes():
    benchmark = split(dataset("stanford_cars", 196, 4))
    assert np.bincount(benchmark.class_tasks).tolist() == [7] * 14
    assert benchmark.class_names[:7] == ("0", "1", "2", "7", "9", "11", "16")
    assert set(true_classes(benchmark.novel)) >= {23, 42, 83, 94, 113, 126, 190}  # Its hard set.
    for images in (benchmark.tasks[5].labeled, benchmark.evaluation[5]):
        names = [benchmark.class_names[label] for label in images.labels]
        assert names == [str(number) for number in true_classes(images)]


def test_labeled_validation_and_unlabeled_images_are_disjoint_and_hidden_labels_are_gone():
    data = dataset("cifar10", 10, 40)
    benchmark = split(data, validation_fraction=0.25, evaluate_on="validation")
    pool = benchmark.tasks[0].pool
    parts = [pool, *(task.labeled for task in benchmark.tasks), *benchmark.evaluation]
    assert sorted(np.concatenate([part.rows for part in parts])) == list(range(400))
    assert all(part.sources[0] is data.train.images for part in parts)
    assert [len(images) for images in benchmark.evaluation] == [10] * 3
    assert not len(benchmark.novel)
    assert set(pool.labels) == {-1} == set(benchmark.tasks[1].stream.labels)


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
    benchmark = split(dataset("cifar10", 10, 20), 0, external, unlabeled=unlabeled, **fields)
    counts, _ = np.histogram(true_classes(benchmark.tasks[0].pool), [0, 6, 10, 256])
    assert counts.tolist() == [known, unknown, outside]


def test_a_set_without_a_test_part_holds_a_fifth_out():
    benchmark = split(dataset("custom", 10, 20, test_per_class=0), label_fraction=1.0)
    assert np.bincount(benchmark.class_tasks).tolist() == [2] * 4
    assert [len(images) for images in benchmark.evaluation] == [8] * 4
    assert not set(benchmark.evaluation[0].rows) & set(benchmark.tasks[0].labeled.rows)


def test_a_task_gets_two_classes_where_there_are_enough():
    assert split(dataset("custom", 6, 4), num_tasks=3).class_tasks.tolist() == [0, 0, 1, 1, 2, 2]


def test_joint_training_mixes_all_tasks_and_sees_each_image_once():
    merged = digits().merged()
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
        ({"first_tasks": 4}, "there are 3 tasks"),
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


def test_classes_can_come_in_a_given_order_and_any_left_over_are_named(caplog):
    data = dataset("custom", 5, 4)
    benchmark = split(data, all_classes=True, class_order="4, 2,0,1,3")
    assert benchmark.class_names == ("4", "2", "0", "1")
    assert set(true_classes(benchmark.evaluation[0])) == {2, 4}
    assert "leave out 1 of the 5 classes, such as '3'" in caplog.text
    with pytest.raises(UserError, match="each of the numbers 0 to 4 once"):
        split(data, class_order="0,1,1,2,3")


def test_a_whole_external_pool_needs_no_hidden_labels():
    options = {"unlabeled": "whole_external", "external_name": "svhn", "label_fraction": 1.0}
    pool = split(dataset("cifar10", 10, 4), 0, dataset("svhn", 10, 30), **options).tasks[0].pool
    assert sorted(pool.rows) == [*range(300)] and set(pool.labels) == {-1}
