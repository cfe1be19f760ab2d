"""Fills in the counts that a config leaves at 0."""

from collections.abc import Sequence

from ocl_jax.configuration.config import Config


def fill_split(config: Config, sizes: Sequence[int]) -> None:
    """Writes how many classes each task has into a complete config, in its shortest form."""
    data = config["data"]
    data.update(num_tasks=len(sizes), classes_per_task=0, task_sizes=())
    if not data["domains"]:
        is_equal = len(set(sizes)) == 1
        data.update({"classes_per_task": sizes[0]} if is_equal else {"task_sizes": tuple(sizes)})


def fill_memory(config: Config, num_tasks: int) -> None:
    """Gives a memory that was left at 0 the paper's size."""
    if config["method"].get("memory_size") == 0:
        fraction = config["data"]["label_fraction"]
        config["method"]["memory_size"] = paper_memory(config["setting"], num_tasks, fraction)


def paper_memory(setting: str, num_tasks: int, label_fraction: float) -> int:
    """OpenACL's budget (B.1) at 20% or at 50% labels, whichever is nearer."""
    at_twenty_percent = 2000 if setting == "class_il" else 125 * num_tasks
    return at_twenty_percent * (1 if label_fraction < 0.35 else 2)
