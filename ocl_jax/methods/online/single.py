"""Single (Lopez-Paz and Ranzato, 2017): one network, trained on each task in turn.

Update: one step on the cross-entropy of the incoming batch, over its task's classes in Task-IL
and over all classes in Class-IL. Nothing is stored, so it shows how much is forgotten.
"""

import dataclasses

from ocl_jax.methods.base import Method


@dataclasses.dataclass(frozen=True, kw_only=True)
class Single(Method):
    """Plain fine-tuning."""
