"""A classifier that is kept in a folder, and updated on the user's own images."""

from ocl_jax.learner.contents import StoredImage, Suspect
from ocl_jax.learner.discover import Discovery, Group
from ocl_jax.learner.evaluation import Evaluation
from ocl_jax.learner.learner import Learner
from ocl_jax.learner.storage.ledger import Correction
from ocl_jax.learner.storage.model import Prediction
from ocl_jax.learner.updating.report import ClassReport, Finetuning, UpdateReport

__all__ = [
    "ClassReport",
    "Correction",
    "Discovery",
    "Evaluation",
    "Finetuning",
    "Group",
    "Learner",
    "Prediction",
    "StoredImage",
    "Suspect",
    "UpdateReport",
]
