"""Which classes of a data set form its tasks. All others are unknown classes."""

import logging

import numpy as np

from ocl_jax._text import counted
from ocl_jax.data.dataset import Dataset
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
# The 98 known classes of the Semantic Shift Benchmark (Vaze et al., 2022), numbered from 0.
_CARS_KNOWN = np.r_[
    (0, 1, 2, 7, 9, 11, 16, 20, 22, 25, 26, 28, 38, 41, 44, 46, 50, 53, 54, 75, 81, 82, 84, 93),
    (95, 97, 98, 100, 102, 104, 105, 112, 117, 122, 123, 125, 127, 129),
    133:179,
    (180, 181, 182),
    184:190,
    191:196,
]


def task_classes(
    dataset: Dataset,
    num_tasks: int,
    classes_per_task: int,
    all_classes: bool = False,
    order: np.ndarray | None = None,
) -> np.ndarray:
    """The data set's labels as `[tasks, classes per task]`. A count of 0 is chosen here.

    The tasks take the first labels of `order`, or of the data set's own order.
    """
    total = len(dataset.class_names)
    num_tasks, classes_per_task = task_counts(
        dataset.name, total, num_tasks, classes_per_task, all_classes
    )
    if num_tasks * classes_per_task > total:
        raise UserError(
            f"{num_tasks} tasks of {classes_per_task} classes need {num_tasks * classes_per_task} "
            f"classes, but {dataset.name} has {total}"
        )
    if order is None:
        order = np.arange(total)
        if dataset.name == "stanford_cars":
            order = order[np.argsort(~np.isin(order, _CARS_KNOWN), kind="stable")]
    used, left_over = np.split(order, [num_tasks * classes_per_task])
    if all_classes and left_over.size:
        logging.getLogger(__name__).warning(
            "Warning: %d tasks of %d classes leave out %d of the %d classes, such as %r.",
            *(num_tasks, classes_per_task, left_over.size, total),
            dataset.class_names[left_over[0]],
        )
    return used.reshape(num_tasks, classes_per_task)


def task_counts(
    name: str, total: int, num_tasks: int, classes_per_task: int, all_classes: bool
) -> tuple[int, int]:
    """The tasks, and the classes in each, for a data set of `total` classes.

    A count that is left at 0 keeps the number of task classes near the default: every class with
    `all_classes`, else OpenACL's for its data sets, and four classes in five for any other.
    """
    known = total if all_classes else min(total, max(2, round(total * _KNOWN_FRACTION)))
    default_tasks = max(1, min(_DEFAULT_TASKS, known // 2))
    if name in _SPLITS and not all_classes:
        default_tasks, known = _SPLITS[name][0], int(np.prod(_SPLITS[name]))
    if not num_tasks:
        num_tasks = max(1, known // classes_per_task) if classes_per_task else default_tasks
    # A task of one class is solved by any model in Task-IL, so take two where there are enough.
    fewest = 2 if 2 * num_tasks <= total else 1
    return num_tasks, classes_per_task or max(fewest, known // num_tasks)


def split_in_words(num_tasks: int, classes_per_task: int) -> str:
    """The tasks, and the classes in each, for a heading."""
    classes = counted(classes_per_task, "class", "classes")
    return f"{counted(num_tasks, 'task')} \N{MULTIPLICATION SIGN} {classes}"


def class_order(rng: np.random.Generator, dataset: Dataset, choice: str) -> np.ndarray | None:
    """The labels in the order that `data.class_order` asks for; None for the data set's own."""
    total = len(dataset.class_names)
    if choice in ("listed", "random"):
        return rng.permutation(total) if choice == "random" else None
    numbers = [int(n) if n.strip().isdecimal() and len(n) < 12 else -1 for n in choice.split(",")]
    if sorted(numbers) != list(range(total)):
        raise UserError(
            f"data.class_order must be listed, random, or each of the numbers 0 to {total - 1} "
            f"once, with commas between them, not {choice!r}"
        )
    return np.array(numbers)
