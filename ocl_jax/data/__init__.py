"""Data sets, scenarios, and the types in which tasks and batches reach a method."""

from ocl_jax.data.dataset import Dataset, Split
from ocl_jax.data.load import load_dataset
from ocl_jax.data.plans import Column
from ocl_jax.data.scenarios.scenario import Scenario, ScenarioBuilder
from ocl_jax.data.tasks import Batch, ImageSet, Task, TaskData

__all__ = [
    "Batch",
    "Column",
    "Dataset",
    "ImageSet",
    "Scenario",
    "ScenarioBuilder",
    "Split",
    "Task",
    "TaskData",
    "load_dataset",
]
