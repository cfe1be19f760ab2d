"""A classifier that is kept in a folder, and updated on the user's own images."""

from ocl_jax.learner.discover import Discovery, Group
from ocl_jax.learner.learner import Learner
from ocl_jax.learner.storage.model import Prediction
from ocl_jax.learner.updating.report import ClassReport, UpdateReport

__all__ = ["ClassReport", "Discovery", "Group", "Learner", "Prediction", "UpdateReport"]
