"""The task loop: learn one task, run a whole config, or open a finished run."""

from ocl_jax.configuration.registry import register
from ocl_jax.training.finished import FinishedRun, open_run
from ocl_jax.training.loop import learn_task
from ocl_jax.training.runner import run

__all__ = ["FinishedRun", "learn_task", "open_run", "register", "run"]
