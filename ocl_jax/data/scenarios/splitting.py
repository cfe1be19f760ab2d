"""Splits data into tasks, unlabeled images and test sets (OpenACL, B.3 and C.5)."""

import dataclasses
import enum
import logging
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ocl_jax._text import printable, shortened
from ocl_jax.data import copies
from ocl_jax.data.dataset import Dataset
from ocl_jax.data.naming import lookalike_warnings, sort_names, unify_spellings
from ocl_jax.data.scenarios.class_orders import class_order
from ocl_jax.data.scenarios.class_splits import task_sizes_for
from ocl_jax.data.scenarios.options import DataOptions
from ocl_jax.data.scenarios.scenario import Scenario
from ocl_jax.data.tasks import ImageSet
from ocl_jax.errors import UserError

_HELD_OUT_TEST_FRACTION = 0.2
_MIXED_SOURCE_FRACTION = 0.25
_log = logging.getLogger(__name__)


class _Draw(enum.IntEnum):
    """Separate random streams, so that changing one option leaves the other choices alone."""

    LABELS = 0
    EXTERNAL = 1
    STREAM = 2
    CLASSES = 3
    BLUR = 4


class _Part(NamedTuple):
    """The training or the test images, and the task of each; -1 for an unknown class's."""

    images: ImageSet
    tasks: np.ndarray


def by_class(
    dataset: Dataset, options: DataOptions, seed: int, external: Dataset | None = None
) -> Scenario:
    """Returns a scenario whose tasks each take some classes, by the options and the seed alone."""
    sizes = task_sizes_for(options, dataset.name, len(dataset.class_names), warn=True)
    rng = np.random.default_rng([seed, _Draw.CLASSES])
    classes = class_order(rng, dataset, options.class_order, sum(sizes))
    numbers = np.full(len(dataset.class_names), -1)
    numbers[classes] = np.arange(len(classes))
    tasks = np.append(np.repeat(np.arange(len(sizes)), sizes), -1)  # The last entry serves -1.
    parts = (_renumbered(part, numbers) for part in _train_and_test(dataset))
    train, test = (_Part(part, tasks[part.labels]) for part in parts)
    if dataset.name in copies.OWN_DATA and not len(dataset.test.labels):
        test = _without_copies(test, train)
    names = [dataset.class_names[c] for c in classes]
    groups = [(int(tasks[label]), label) for label in range(len(names))]
    return _scenario(names, groups, train, test, options, seed, external)


def by_domain(
    named: Mapping[str, Dataset], options: DataOptions, seed: int, external: Dataset | None = None
) -> Scenario:
    """Returns a scenario with a task for each data set. Classes of the same name are one."""
    domains = list(named.values())
    if len({d.train.images.shape[1:] for d in domains}) > 1:
        raise UserError(
            "the domains' images differ in size; choose one with --config.data.image_size"
        )
    same = unify_spellings(name for domain in domains for name in domain.class_names)
    names = sort_names(same.values())
    for warning in lookalike_warnings(names):
        _log.warning("Warning: among the domains, %s.", printable(warning))
    numbers = [np.array([names.index(same[name]) for name in d.class_names]) for d in domains]
    pairs = zip(domains, numbers, strict=True)
    parts = [[_renumbered(part, own) for part in _train_and_test(domain)] for domain, own in pairs]
    train, test = (
        _Part(ImageSet.join(sets), np.repeat(np.arange(len(sets)), [*map(len, sets)]))
        for sets in zip(*parts, strict=True)
    )
    test = _without_copies(test, train)
    groups = [(task, int(label)) for task, own in enumerate(numbers) for label in np.unique(own)]
    scenario = _scenario(names, groups, train, test, options, seed, external)
    return dataclasses.replace(scenario, task_names=list(named))


def _scenario(
    names: Sequence[str],
    groups: Sequence[tuple[int, int]],
    train: _Part,
    test: _Part,
    options: DataOptions,
    seed: int,
    external: Dataset | None,
) -> Scenario:
    """Builds a scenario from its parts. `groups` has each pair of a task and a class, by task."""
    tasks = range(groups[-1][0] + 1)
    labeled, validation, hidden = _split_labels(train, names, groups, options, seed)
    held_out = [train.images.select(validation & (train.tasks == task)) for task in tasks]
    outside = None if external is None else _untested(external, test.images, options)
    pool: ImageSet | list[ImageSet] = _pool(train.images, hidden, options, seed, outside)
    if options.unlabeled == "current":
        pool = [_shuffled(train.images.select(hidden & (train.tasks == t)), seed) for t in tasks]
    places = _blurred(train, labeled, len(tasks), options.blur, seed)
    on_test, test = options.evaluate_on == "test", _first_of_each(test, options.test_fraction)
    for task in sorted(set(tasks) - set(test.tasks.tolist())) if on_test else ():
        own = ", ".join(names[label] for home, label in groups if home == task)
        _log.warning("Warning: task %d (%s) has no test image.", task + 1, shortened(own))
    return Scenario(
        class_names=names,
        labeled=[train.images.select(labeled & (places == task)) for task in tasks],
        test=[test.images.select(test.tasks == task) for task in tasks] if on_test else held_out,
        unlabeled=pool,
        validation=held_out if options.validation_fraction else (),
        novel=test.images.select(test.tasks < 0) if on_test else None,
    )


def _train_and_test(dataset: Dataset) -> tuple[ImageSet, ImageSet]:
    train, test = (ImageSet.of(s.images, s.labels) for s in (dataset.train, dataset.test))
    if not len(test):
        # The same for every seed, so that seeds are compared on the same images.
        rng, held = np.random.default_rng(0), np.zeros(len(train), bool)
        for label in range(len(dataset.class_names)):
            rows = rng.permutation(np.flatnonzero(train.labels == label))
            held[rows[: round(len(rows) * _HELD_OUT_TEST_FRACTION)]] = True
        train, test = train.select(~held), train.select(held)
        _log.info("There is no test part, so a fifth of each class's images is held out as one.")
    return train, test.select(test.labels >= 0)


def _are_copies(images: ImageSet, of: ImageSet) -> np.ndarray:
    """Returns `[N]`, true for each of `images` that has the pixels of an image in `of`."""

    def digests(some: ImageSet) -> list[bytes]:
        rows = (batch.images[batch.mask] for batch in some.batches(64))
        return [digest for block in rows for digest in copies.digests(np.asarray(block))]

    taken = set(digests(of)) - {b""}
    return np.array([digest in taken for digest in digests(images)], bool)


def _without_copies(test: _Part, train: _Part) -> _Part:
    """Leaves out the test images that a held-out fifth or another domain shares with training."""
    fresh = ~_are_copies(test.images, train.images)
    for warning in copies.warnings_of(int((~fresh).sum()), int(fresh.sum())):
        _log.warning("Warning: %s.", warning)
    return _Part(test.images.select(fresh), test.tasks[fresh])


def _untested(external: Dataset, test: ImageSet, options: DataOptions) -> ImageSet:
    """Returns the other data set's training images, but for copies of the run's test images."""
    pool = ImageSet.of(external.train.images)
    if {options.name, external.name}.isdisjoint(copies.OWN_DATA):
        return pool
    tested = _are_copies(pool, test)
    if tested.all():
        raise UserError("every image of the unlabeled pool is a test image; give it other images")
    if tested.any():
        _log.warning("Warning: left out of the unlabeled pool, as test images: %d.", tested.sum())
    return pool.select(~tested)


def _first_of_each(part: _Part, fraction: float) -> _Part:
    """Keeps a share of each class's images in each task, rounded up and alike for every seed."""
    kept = np.zeros(len(part.tasks), bool)
    for task, label in np.unique(np.c_[part.tasks, part.images.labels], axis=0):
        rows = np.flatnonzero((part.tasks == task) & (part.images.labels == label))
        kept[rows[: max(1, math.ceil(round(fraction * len(rows), 6)))]] = True
    return _Part(part.images.select(kept), part.tasks[kept])


def _renumbered(images: ImageSet, numbers: np.ndarray) -> ImageSet:
    """Returns a set with each label's new number. An image without a label keeps its -1."""
    return dataclasses.replace(
        images, labels=np.append(numbers, -1).astype(np.int32)[images.labels]
    )


def _split_labels(
    train: _Part,
    names: Sequence[str],
    groups: Sequence[tuple[int, int]],
    options: DataOptions,
    seed: int,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Masks of the task classes' labeled, validation and unlabeled images."""
    rng = np.random.default_rng([seed, _Draw.LABELS])
    labeled, validation, hidden = np.zeros((3, len(train.images)), bool)
    for task, label in groups:
        rows = np.flatnonzero((train.images.labels == label) & (train.tasks == task))
        rows, kept = rng.permutation(rows), round(len(rows) * options.label_fraction)
        held = round(kept * options.validation_fraction)
        if kept == held or (options.validation_fraction and not held):
            where = f" in task {task + 1}" if options.domains else ""
            raise UserError(
                f"class {names[label]!r} has {len(rows)} training images{where}, and "
                f"label_fraction={options.label_fraction} with "
                f"validation_fraction={options.validation_fraction} "
                f"leaves it no {'labeled' if kept == held else 'validation'} image"
            )
        validation[rows[:held]] = labeled[rows[held:kept]] = hidden[rows[kept:]] = True
    return labeled, validation, hidden


def _blurred(train: _Part, labeled: np.ndarray, count: int, blur: float, seed: int) -> np.ndarray:
    """Returns each image's task, once a share of each class's labeled images is dealt to others."""
    if blur and count < 2:
        raise UserError("data.blur needs at least two tasks")
    rng, tasks = np.random.default_rng([seed, _Draw.BLUR]), train.tasks.copy()
    for label in np.unique(train.images.labels[labeled]) if blur else ():
        rows = rng.permutation(np.flatnonzero(labeled & (train.images.labels == label)))
        moved = rows[: min(round(len(rows) * blur), len(rows) - 1)]
        others = rng.permutation(np.delete(np.arange(count), tasks[rows[0]]))
        tasks[moved] = np.resize(others, len(moved))
    if blur and np.array_equal(tasks, train.tasks):
        raise UserError(f"data.blur={blur} moves no image of classes this small; raise it")
    return tasks


def _pool(
    train: ImageSet, hidden: np.ndarray, options: DataOptions, seed: int, source: ImageSet | None
) -> ImageSet:
    """Returns the unlabeled images, shuffled once for the run, and still with their labels."""
    unknown = train.labels < 0
    chosen = {"none": np.zeros_like(hidden), "unknown": unknown, "current": hidden}
    pool = train.select(chosen.get(options.unlabeled, hidden | unknown))
    if not len(pool) and options.unlabeled not in ("all", "none", "whole_external"):
        raise UserError(
            f"unlabeled={options.unlabeled} gives an empty pool, since "
            + ("every class is in a task" if options.unlabeled == "unknown" else "all is labeled")
        )
    if source is not None:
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
    return _shuffled(pool, seed)


def _shuffled(images: ImageSet, seed: int) -> ImageSet:
    return images.select(np.random.default_rng([seed, _Draw.STREAM]).permutation(len(images)))
