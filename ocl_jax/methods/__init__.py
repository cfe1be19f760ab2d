"""Methods: frozen dataclasses of hyperparameters, with a pure `init` and `step`."""

from ocl_jax.methods.base import Method, Phase, State
from ocl_jax.methods.online.er import ER
from ocl_jax.methods.online.joint import Joint
from ocl_jax.methods.online.single import Single
from ocl_jax.methods.openacl.method import OpenACL
from ocl_jax.methods.replay import ReplayMethod

__all__ = ["ER", "Joint", "Method", "OpenACL", "Phase", "ReplayMethod", "Single", "State"]

METHODS: dict[str, type[Method]] = {"openacl": OpenACL, "single": Single, "joint": Joint, "er": ER}
