"""The task loop: learn one task, or run a whole config."""

from ocl_jax.configuration.registry import register
from ocl_jax.training.loop import learn_task
from ocl_jax.training.runner import run

__all__ = ["learn_task", "register", "run"]
