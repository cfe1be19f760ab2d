"""How many classes each task takes. The others are unknown classes."""

import itertools
import logging
import math
from collections.abc import Mapping
from typing import Any

from ocl_jax._text import counted
from ocl_jax.data.scenarios.options import DataOptions
from ocl_jax.errors import UserError

# Tasks, and classes in each.
_SPLITS = {
    "digits": (4, 2),
    "cifar10": (3, 2),
    "cifar100": (16, 5),
    "tiny_imagenet": (20, 6),
    "stanford_cars": (14, 7),
}
_DEFAULT_TASKS = 5
_KNOWN_FRACTION = 0.8
_TIMES = "\N{MULTIPLICATION SIGN}"


def task_sizes_for(
    options: DataOptions, name: str, total: int, warn: bool = False
) -> tuple[int, ...]:
    """The classes in each task, for a data set of `total` classes."""
    given_tasks, given_size = options.num_tasks, options.classes_per_task
    tasks, size = equal_counts(options, name, total)
    needed = sum(options.task_sizes) or tasks * size
    if needed > total:
        split = f"{tasks} tasks of {size} classes"
        split = f"tasks of {_sizes_in_words(options.task_sizes)}" if options.task_sizes else split
        raise UserError(f"{split} need {needed} classes, but {name} has {total}")
    if options.all_classes and not (options.task_sizes or (given_tasks and given_size)):
        rest = total - needed
        if given_size:
            return (size,) * tasks + ((rest,) if rest else ())
        return tuple(size + (task < rest) for task in range(tasks))
    if warn and options.all_classes and needed < total:
        logging.getLogger(__name__).warning(
            "Warning: the tasks leave out %d of the %d classes.", total - needed, total
        )
    return options.task_sizes or (size,) * tasks


def equal_counts(options: DataOptions, name: str, total: int) -> tuple[int, int]:
    """The number of equal tasks, and the classes in each, for a data set of `total` classes.

    A count that is left at 0 keeps the number of task classes near the default: every class with
    `all_classes`, else OpenACL's for its data sets, and four classes in five for any other.
    """
    num_tasks, classes_per_task = options.num_tasks, options.classes_per_task
    all_classes = options.all_classes
    known = total if all_classes else min(total, max(2, round(total * _KNOWN_FRACTION)))
    default_tasks = max(1, min(_DEFAULT_TASKS, known // 2))
    if name in _SPLITS and not all_classes:
        default_tasks, known = _SPLITS[name][0], math.prod(_SPLITS[name])
    if not num_tasks:
        num_tasks = max(1, known // classes_per_task) if classes_per_task else default_tasks
    # A task of one class is solved by any model in Task-IL, so take two where there are enough.
    fewest = 2 if 2 * num_tasks <= total else 1
    return num_tasks, classes_per_task or max(fewest, known // num_tasks)


def split_in_words(data: Mapping[str, Any]) -> str:
    """The tasks of a `data` group, for a heading; nothing while its counts are left open.

    >>> split_in_words({"num_tasks": 6, "task_sizes": [50, 10, 10, 10, 10, 10]})
    '6 tasks of 50 + 5 \N{MULTIPLICATION SIGN} 10 classes'
    """
    tasks, size = data.get("num_tasks", 0), data.get("classes_per_task", 0)
    if tasks and data.get("domains"):
        return counted(tasks, "domain")
    if sizes := data.get("task_sizes"):
        return f"{counted(len(sizes), 'task')} of {_sizes_in_words(sizes)}"
    if tasks and size:
        return f"{counted(tasks, 'task')} {_TIMES} {counted(size, 'class', 'classes')}"
    return ""


def _sizes_in_words(sizes: tuple[int, ...]) -> str:
    runs = ((size, len(list(run))) for size, run in itertools.groupby(sizes))
    terms = ([f"{n} {_TIMES} {size}"] if n > 2 else [str(size)] * n for size, n in runs)
    return f"{' + '.join(itertools.chain(*terms))} classes"
