"""Refuses what needs pixels, when a run's data are features."""

from collections.abc import Sequence

from ocl_jax.configuration.config import Config
from ocl_jax.configuration.sizing.needs import Workload, training_need
from ocl_jax.data.tasks import TaskData
from ocl_jax.errors import UserError, describe
from ocl_jax.methods import Method

NO_ATTACK = "the attacks change pixels, but this run's data are features"


def require_no_pixels(config: Config, method: Method, tasks: Sequence[TaskData]) -> None:
    """Traces the method's steps, since nothing else tells whether it augments."""
    if config["attack"]["attacks"] != "none":
        raise UserError(NO_ATTACK)
    if config["model"]["name"] in ("resnet", "fast"):
        raise UserError(
            "this backbone takes images; the config word features needs model.name=identity"
        )
    try:
        training_need(method, Workload(tasks, tasks[0].labeled.image_shape, 1))
    except (ValueError, TypeError, IndexError) as error:
        raise UserError(
            f"{config['method']['name']} cannot learn from features as it is set up; a method "
            f"that augments its images needs them as pixels ({describe(error)})"
        ) from error
