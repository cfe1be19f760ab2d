"""A stream of tasks: what is learned in each, and what each is tested on."""

import dataclasses
import enum
import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from ocl_jax import _options
from ocl_jax.data.tasks import ImageSet, Task, TaskData
from ocl_jax.errors import UserError


class Origin(enum.IntEnum):
    """What an oracle says of an unlabeled image's class."""

    PAST = 0
    CURRENT = 1
    UNSEEN = 2


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Scenario:
    """The images of each task. `dataclasses.replace` makes a variant of one.

    A class belongs to the first task that tests it, or else to the first that teaches it, and may
    recur in others. The classes are numbered anew in that order, which changes `class_names` and
    every label to match, and drops the classes that no task has.

    Attributes:
        class_names: What the labels index.
        labeled: Each task's labeled training images.
        test: Each task's test images.
        unlabeled: One pool for the whole run, or a set for each task, or None. No method sees
            their labels.
        validation: Each task's held-out images, to pick a model by; or none.
        novel: Test images of classes that no task has, for the open-space risk.
        task_names: What a table calls the tasks, such as their domains; by default their classes.
        first_tasks: If above 0, only so many tasks are learned, with all else as it is.

    Raises:
        UserError: The sets do not fit together.
    """

    class_names: Sequence[str]
    labeled: Sequence[ImageSet]
    test: Sequence[ImageSet]
    unlabeled: ImageSet | Sequence[ImageSet] | None = None
    validation: Sequence[ImageSet] = ()
    novel: ImageSet | None = None
    task_names: Sequence[str] = ()
    first_tasks: int = 0

    def __post_init__(self) -> None:
        self._check()
        taught, tested = (_presence(sets, self.class_names) for sets in (self.labeled, self.test))
        untaught = ~np.logical_or.accumulate(taught)
        for part in ("test", "validation") if self.validation else ("test",):
            for task, c in np.argwhere(_presence(getattr(self, part), self.class_names) & untaught):
                raise UserError(
                    f"the {part} images of task {task + 1} have the class {self.class_names[c]!r}, "
                    "which no task has taught by then"
                )
        homes, kept = _homes(taught, tested), np.flatnonzero(taught.any(0))
        order = kept[np.argsort(homes[kept], kind="stable")]
        numbers = np.full(len(self.class_names) + 1, -1, np.int32)  # The last entry serves -1.
        numbers[order] = np.arange(len(order))

        def renumbered(sets: Any) -> Any:
            if isinstance(sets, ImageSet):
                return dataclasses.replace(sets, labels=numbers[sets.labels])
            return None if sets is None else tuple(map(renumbered, sets))

        for name in ("labeled", "test", "unlabeled", "validation"):
            object.__setattr__(self, name, renumbered(getattr(self, name)))
        object.__setattr__(self, "class_names", tuple(str(self.class_names[c]) for c in order))

    @functools.cached_property
    def class_tasks(self) -> np.ndarray:
        """`[C]`: the task that each class belongs to."""
        return _homes(*(_presence(sets, self.class_names) for sets in (self.labeled, self.test)))

    @property
    def classes_recur(self) -> bool:
        """Whether a task teaches or tests a class that belongs to another."""
        both = (*enumerate(self.labeled), *enumerate(self.test))
        return any((self.class_tasks[images.labels] != index).any() for index, images in both)

    @functools.cached_property
    def tasks(self) -> tuple[TaskData, ...]:
        """The `TaskData` of each task that is learned, as methods and `learn_task` take it."""
        count = len(self.class_names)
        sizes = np.array([np.bincount(images.labels, minlength=count) for images in self.labeled])
        totals, recur, tasks = sizes.cumsum(0), self.classes_recur, []
        shared = _hidden(self.unlabeled) if isinstance(self.unlabeled, ImageSet) else None
        ratio = sum(map(len, self._streams)) / sum(self._task_lengths)
        for index in range(self.first_tasks or len(self.labeled)):
            labeled, stream = self.labeled[index], _hidden(self._streams[index])
            current, seen = sizes[index] > 0, totals[index] > 0
            task = Task.at(index, self.class_tasks)
            tasks.append(
                TaskData(
                    task.replace(current=jnp.asarray(current), seen=jnp.asarray(seen)),
                    labeled,
                    stream if shared is None else shared,
                    stream,
                    ratio,
                    ImageSet.join(self.validation[: index + 1] or [labeled.select(slice(0))]),
                    totals[index],
                    current & (totals[index] > sizes[index]) if recur else None,
                )
            )
        return tuple(tasks)

    @functools.cached_property
    def _task_lengths(self) -> list[int]:
        held_out = [len(images) for images in self.validation] or [0] * len(self.labeled)
        return [len(images) + more for images, more in zip(self.labeled, held_out, strict=True)]

    @functools.cached_property
    def _streams(self) -> Sequence[ImageSet]:
        """Returns each task's unlabeled images, sharing one pool out by the tasks' sizes."""
        pool = self.labeled[0].select(slice(0)) if self.unlabeled is None else self.unlabeled
        if not isinstance(pool, ImageSet):
            return pool
        bounds = len(pool) * np.cumsum([0, *self._task_lengths]) // sum(self._task_lengths)
        return [pool.select(slice(*bounds[i : i + 2])) for i in range(len(self.labeled))]

    def _check(self) -> None:
        per_task = {"labeled": self.labeled, "test": self.test}
        per_task |= {"validation": self.validation} if self.validation else {}
        if not isinstance(self.unlabeled, ImageSet | None):
            per_task["unlabeled"] = self.unlabeled
        for name, sets in per_task.items():
            is_list = isinstance(sets, Sequence) and all(isinstance(x, ImageSet) for x in sets)
            if not (is_list and 0 < len(sets) == len(self.labeled)):
                raise UserError(
                    f"a scenario's {name} must be a list of one ImageSet for each task; "
                    "when you change the tasks, replace it too"
                )
        named = [
            (f"{k} images of task {i + 1}", x) for k, v in per_task.items() for i, x in enumerate(v)
        ]
        whole = (("unlabeled images", self.unlabeled), ("novel images", self.novel))
        shape = self.labeled[0].image_shape
        for name, images in (*named, *((k, x) for k, x in whole if isinstance(x, ImageSet))):
            if any(source.shape[1:] != shape for source in images.sources):
                raise UserError(f"the {name} do not all have the first task's shape, {shape}")
            lowest, count = -1 if name.startswith("unlabeled") else 0, len(self.class_names)
            if (
                images is not self.novel
                and ((images.labels < lowest) | (images.labels >= count)).any()
            ):
                raise UserError(
                    f"the labels of the {name} must be from {lowest} to {count - 1}; "
                    "when you change the classes, relabel or replace every set"
                )
        for number, images in enumerate(self.labeled, 1):
            if not len(images):
                raise UserError(f"task {number} has no labeled image")
        if len(self.task_names) not in (0, len(self.labeled)):
            raise UserError("a scenario's task_names must have a name for each task, or none")
        if not 0 <= self.first_tasks <= len(self.labeled):
            count = len(self.labeled)
            raise UserError(f"first_tasks is {self.first_tasks}, but there are {count} tasks")


@dataclasses.dataclass(frozen=True, kw_only=True)
class ScenarioBuilder:
    """Makes a scenario of your own. Each field with a plain default is an option of its config."""

    def __post_init__(self) -> None:
        _options.check(self)

    def build(self, usual: Scenario, seed: int) -> Scenario:
        """Returns the run's scenario, which may depend only on the fields and these arguments.

        Args:
            usual: What the config's `data` group describes. While a sweep tunes, its `test` sets
                are the validation images, so take your test images from there.
            seed: The run's seed.
        """
        return usual


def task_sizes(scenario: Scenario) -> tuple[int, ...]:
    """Returns how many classes belong to each of a scenario's tasks, learned or not."""
    return tuple(np.bincount(scenario.class_tasks, minlength=len(scenario.labeled)).tolist())


def evaluated(scenario: Scenario) -> Sequence[ImageSet]:
    """Returns the test images of each task that is learned."""
    return scenario.test[: len(scenario.tasks)]


def never_learned(scenario: Scenario) -> ImageSet:
    """Returns the novel test images, with those of the classes that `first_tasks` leaves out."""
    if scenario.novel is None:
        return scenario.test[0].select(slice(0))
    seen = np.asarray(scenario.tasks[-1].task.seen)
    later = [x.select(~seen[x.labels]) for x in scenario.test[len(scenario.tasks) :]]
    return ImageSet.join([_hidden(scenario.novel), *later])


def stages(scenario: Scenario, *, merged: bool = False, oracle: bool = False) -> Sequence[TaskData]:
    """Returns the data of each stage that a method learns in turn.

    Args:
        scenario: The tasks.
        merged: All tasks as one, for joint training.
        oracle: Label each task's stream of unlabeled images with their `Origin`.
    """
    tasks = list(scenario.tasks)
    homes = np.append(scenario.class_tasks, len(scenario.labeled))  # The last entry serves -1.
    for index, data in enumerate(tasks if oracle else ()):
        origins = Origin.CURRENT + np.sign(homes[scenario._streams[index].labels] - index)
        stream = dataclasses.replace(data.stream, labels=origins.astype(np.int32))
        tasks[index] = dataclasses.replace(data, stream=stream)
    if not merged:
        return tasks
    last, stream = tasks[-1], ImageSet.join([data.stream for data in tasks])
    whole = dataclasses.replace(
        last,
        task=last.task.replace(index=0 * last.task.index, current=last.task.seen),
        labeled=ImageSet.join([data.labeled for data in tasks]),
        pool=last.pool if isinstance(scenario.unlabeled, ImageSet) else _hidden(stream),
        stream=stream,
        recurring=None,
    )
    return [whole]


def _presence(sets: Sequence[ImageSet], names: Sequence[str]) -> np.ndarray:
    """Returns `[T, C]`: which classes each set has."""
    return np.array([np.bincount(images.labels, minlength=len(names)) > 0 for images in sets])


def _homes(taught: np.ndarray, tested: np.ndarray) -> np.ndarray:
    return np.where(tested.any(0), tested.argmax(0), taught.argmax(0))


def _hidden(images: ImageSet) -> ImageSet:
    return dataclasses.replace(images, labels=np.full(len(images), -1, np.int32))
