"""Refuses what needs pixels, when a run's data are features."""

from collections.abc import Sequence

import jax
import numpy as np

from ocl_jax.configuration.spec import RunSpec
from ocl_jax.data.plans import first_batches
from ocl_jax.data.tasks import TaskData
from ocl_jax.errors import UserError, describe
from ocl_jax.methods import Method
from ocl_jax.methods.inference import blank_state

NO_ATTACK = "the attacks change pixels, but this run's data are features"


def require_no_pixels(spec: RunSpec, method: Method, tasks: Sequence[TaskData]) -> None:
    """Refuses a method whose steps need pixels, which only tracing its first tasks can tell."""
    if spec.attack.names:
        raise UserError(NO_ATTACK)
    if spec.names["model"] in ("resnet", "fast"):
        raise UserError(
            "this backbone takes images; the config word features needs model.name=identity"
        )
    try:
        state = blank_state(method, tasks[0].labeled.image_shape)
        for data in tasks[:2]:
            for phase in method.phases(state, data):
                batches = first_batches(phase.plan(np.random.default_rng(0)))
                jax.eval_shape(phase.step, jax.random.key(0), state, batches, data.task, 0.0)
    except (ValueError, TypeError, IndexError) as error:
        raise UserError(
            f"{spec.names['method']} cannot learn from features as it is set up; a method "
            f"that augments its images needs them as pixels ({describe(error)})"
        ) from error
