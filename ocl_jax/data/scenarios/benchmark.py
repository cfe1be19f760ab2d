"""Splits a data set into tasks, an unlabeled pool and test sets (OpenACL, B.3 and C.5)."""

import dataclasses
import enum

import numpy as np

from ocl_jax import _options
from ocl_jax._options import option
from ocl_jax.data.dataset import Dataset
from ocl_jax.data.scenarios.class_splits import class_order, task_classes
from ocl_jax.data.tasks import ImageSet, Task, TaskData
from ocl_jax.errors import UserError

_HELD_OUT_TEST_FRACTION = 0.2
_MIXED_SOURCE_FRACTION = 0.25
_EXTERNAL_POOLS = ("external", "mixed", "whole_external")


class _Draw(enum.IntEnum):
    """Separate random streams, so that changing one option leaves the other choices alone."""

    LABELS = 0
    EXTERNAL = 1
    STREAM = 2
    CLASSES = 3


class Origin(enum.IntEnum):
    """What an oracle says of an unlabeled image's class."""

    PAST = 0
    CURRENT = 1
    UNSEEN = 2


@dataclasses.dataclass(frozen=True, kw_only=True)
class DataOptions:
    """The `data` group of a config; `docs/configs.md` describes each field."""

    name: str = "digits"
    path: str = ""
    image_size: int = option(0, low=0)
    num_tasks: int = option(0, low=0)
    classes_per_task: int = option(0, low=0)
    all_classes: bool = False
    class_order: str = "listed"
    first_tasks: int = option(0, low=0)
    label_fraction: float = option(0.5, above=0, high=1)
    validation_fraction: float = option(0.0, low=0, high=0.9)
    evaluate_on: str = option("test", choices=("test", "validation"))
    unlabeled: str = option("all", choices=("all", "none", "unknown", *_EXTERNAL_POOLS))
    external_name: str = ""
    external_path: str = ""

    def __post_init__(self) -> None:
        _options.check(self)
        if self.evaluate_on == "validation" and not self.validation_fraction:
            raise UserError("evaluate_on=validation needs a validation_fraction above 0")
        if (self.unlabeled in _EXTERNAL_POOLS) != bool(self.external_name):
            raise UserError(
                f"external_name goes with unlabeled={' or '.join(_EXTERNAL_POOLS)}: "
                "set both, or neither (--config.data.external_name= clears it)"
            )
        # Without a pool the path is not read, so that one command line serves every baseline.
        if self.external_path and not self.external_name and self.unlabeled != "none":
            raise UserError("external_path needs an external_name, such as custom")


@dataclasses.dataclass(frozen=True)
class Benchmark:
    """A sequence of tasks.

    Attributes:
        class_names: The task classes, in the order of their arrival, which labels index.
        class_tasks: `[C]`, the task of each.
        tasks: What is learned, in order. Fewer than all when `first_tasks` is set.
        evaluation: The test images of each of `tasks`, or their validation images.
        novel: Test images of the classes that are never learned. Empty on validation.
    """

    class_names: tuple[str, ...]
    class_tasks: np.ndarray
    tasks: tuple[TaskData, ...]
    evaluation: tuple[ImageSet, ...]
    novel: ImageSet

    def stages(self, merged: bool) -> tuple[TaskData, ...]:
        """What a method learns in turn: the tasks, or all of them as one."""
        return (self.merged(),) if merged else self.tasks

    def merged(self) -> TaskData:
        """All tasks as one, for joint training."""
        last = self.tasks[-1]
        return dataclasses.replace(
            last,
            task=last.task.replace(index=0 * last.task.index, current=last.task.seen),
            labeled=ImageSet.join([data.labeled for data in self.tasks]),
            stream=ImageSet.join([data.stream for data in self.tasks]),
        )


def make_benchmark(
    dataset: Dataset,
    options: DataOptions,
    seed: int,
    external: Dataset | None = None,
    oracle: bool = False,
) -> Benchmark:
    """Splits `dataset`. The split depends on the options and the seed, never on the method.

    With `oracle`, the labels of each task's stream are `Origin`s.
    """
    order = class_order(np.random.default_rng([seed, _Draw.CLASSES]), dataset, options.class_order)
    counts = options.num_tasks, options.classes_per_task
    groups = task_classes(dataset, *counts, options.all_classes, order)
    if options.first_tasks > len(groups):
        raise UserError(f"first_tasks is {options.first_tasks}, but there are {len(groups)} tasks")
    classes = groups.ravel()
    names = tuple(dataset.class_names[c] for c in classes)
    class_tasks = np.repeat(np.arange(len(groups)), groups.shape[1])
    train, test = (_renumbered(part, classes, dataset) for part in _train_and_test(dataset))

    labeled, validation, hidden = _split_labels(train, names, options, seed)
    pool = _pool(train, hidden, options, seed, external)
    pool_tasks = np.append(class_tasks, len(groups))[pool.labels]  # The last entry serves -1.
    pool = dataclasses.replace(pool, labels=np.full(len(pool), -1, np.int32))
    sizes = np.bincount(class_tasks[train.labels[labeled | validation]])
    bounds = len(pool) * np.cumsum([0, *sizes]) // sizes.sum()
    class_sizes = np.bincount(train.labels[labeled], minlength=len(names))
    scored = test if options.evaluate_on == "test" else train.select(validation)

    tasks, evaluation = [], []
    for index in range(options.first_tasks or len(groups)):
        own = np.flatnonzero(class_tasks == index)
        share = slice(bounds[index], bounds[index + 1])
        stream = pool.select(share)
        if oracle:
            origins = Origin.CURRENT + np.sign(pool_tasks[share] - index)
            stream = dataclasses.replace(stream, labels=origins.astype(np.int32))
        tasks.append(
            TaskData(
                Task.at(index, class_tasks),
                train.select(labeled & np.isin(train.labels, own)),
                pool,
                stream,
                len(pool) / int(sizes.sum()),
                train.select(validation & (train.labels <= own.max())),
                np.where(class_tasks <= index, class_sizes, 0),
            )
        )
        evaluation.append(scored.select(np.isin(scored.labels, own)))
    learned = np.isin(scored.labels, np.flatnonzero(class_tasks < len(tasks)))
    novel = scored.select(~learned & (options.evaluate_on == "test"))
    return Benchmark(names, class_tasks, tuple(tasks), tuple(evaluation), novel)


def _train_and_test(dataset: Dataset) -> tuple[ImageSet, ImageSet]:
    train, test = (ImageSet.of(s.images, s.labels) for s in (dataset.train, dataset.test))
    if not len(test):
        # The same for every seed, so that seeds are compared on the same images.
        rng, held = np.random.default_rng(0), np.zeros(len(train), bool)
        for label in range(len(dataset.class_names)):
            rows = rng.permutation(np.flatnonzero(train.labels == label))
            held[rows[: round(len(rows) * _HELD_OUT_TEST_FRACTION)]] = True
        train, test = train.select(~held), train.select(held)
    return train, test.select(test.labels >= 0)


def _renumbered(images: ImageSet, classes: np.ndarray, dataset: Dataset) -> ImageSet:
    """Numbers the task classes by arrival, and gives every other image the label -1."""
    numbers = np.full(len(dataset.class_names) + 1, -1, np.int32)  # The last entry serves -1.
    numbers[classes] = np.arange(len(classes))
    return dataclasses.replace(images, labels=numbers[images.labels])


def _split_labels(
    train: ImageSet, names: tuple[str, ...], options: DataOptions, seed: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Masks of the task classes' labeled, validation and unlabeled images."""
    rng = np.random.default_rng([seed, _Draw.LABELS])
    labeled, validation, hidden = np.zeros((3, len(train)), bool)
    for label, name in enumerate(names):
        rows = rng.permutation(np.flatnonzero(train.labels == label))
        kept = round(len(rows) * options.label_fraction)
        held = round(kept * options.validation_fraction)
        if kept == held or (options.validation_fraction and not held):
            raise UserError(
                f"class {name!r} has {len(rows)} training images, and label_fraction="
                f"{options.label_fraction} with validation_fraction={options.validation_fraction} "
                f"leaves it no {'labeled' if kept == held else 'validation'} image"
            )
        validation[rows[:held]] = labeled[rows[held:kept]] = hidden[rows[kept:]] = True
    return labeled, validation, hidden


def _pool(
    train: ImageSet, hidden: np.ndarray, options: DataOptions, seed: int, external: Dataset | None
) -> ImageSet:
    """The unlabeled images, shuffled once for the whole run, and still with their labels."""
    unknown = train.labels < 0
    chosen = {"none": np.zeros_like(hidden), "unknown": unknown}
    pool = train.select(chosen.get(options.unlabeled, hidden | unknown))
    if not len(pool) and options.unlabeled not in ("all", "none", "whole_external"):
        raise UserError(
            f"unlabeled={options.unlabeled} gives an empty pool, since "
            + ("every class is in a task" if options.unlabeled == "unknown" else "all is labeled")
        )
    if external is not None:
        source = ImageSet.of(external.train.images)
        if source.image_shape != train.image_shape:
            raise UserError(
                f"the labeled images have shape {train.image_shape}, which the unlabeled ones "
                "cannot be given; set --config.data.image_size to resize both to a square"
            )
        mixed = options.unlabeled == "mixed"
        count = round(len(pool) * (_MIXED_SOURCE_FRACTION if mixed else 1))
        order = np.random.default_rng([seed, _Draw.EXTERNAL]).permutation(len(source))
        source = source.select(order if options.unlabeled == "whole_external" else order[:count])
        pool = ImageSet.join([pool, source]) if mixed else source
    return pool.select(np.random.default_rng([seed, _Draw.STREAM]).permutation(len(pool)))
