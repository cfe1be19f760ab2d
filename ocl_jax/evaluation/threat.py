"""What an attacker may do: the `attack` group of a config, and the flags of `ocl-jax evaluate`."""

import dataclasses
from typing import Any

from ocl_jax import _options
from ocl_jax._options import option
from ocl_jax.attacks.pgd import default_step_size
from ocl_jax.errors import UserError

ATTACKS = {"pgd": "PGD", "apgd_ce": "APGD-CE", "apgd_dlr": "APGD-DLR"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class AttackOptions:
    """Adversarial attacks on the test images, after each task.

    Attributes:
        attacks: Any of `pgd`, `apgd_ce` and `apgd_dlr`, joined by commas, or `none`.
        epsilon: The most by which an attack may change a pixel in [0, 1].
        steps: The number of PGD's steps.
        step_size: The size of PGD's steps. 0 means ε/4, or 2.5 ε/steps with fewer than 10 steps.
        restarts: The number of random starts of each attack.
        apgd_steps: The number of steps of APGD, and of each stage of an adaptive attack.
        images: Attack only this many test images: an equal share of each task, rounded up, and the
            same images for all runs with the same tasks. 0 takes all.
    """

    attacks: str = "none"
    epsilon: float = option(8 / 255, low=0)
    steps: int = option(20, low=1, high=10**6)
    step_size: float = option(0.0, low=0, high=1)
    restarts: int = option(1, low=1, high=10**4)
    apgd_steps: int = option(100, low=1, high=10**6)
    images: int = option(0, low=0)

    def __post_init__(self) -> None:
        _options.check(self)
        if self.epsilon > 1:
            raise UserError(
                f"epsilon is for pixels in [0, 1], so {self.epsilon:g} is too large; "
                f"{self.epsilon:g}/255 is {self.epsilon / 255:.4f}"
            )
        if not set(self.names) <= set(ATTACKS):
            raise UserError(
                f"attacks must be none, or any of {', '.join(ATTACKS)} with commas between them, "
                f"not {self.attacks!r}"
            )

    @property
    def names(self) -> list[str]:
        """The attacks to run, in order."""
        names = [] if self.attacks == "none" else self.attacks.split(",")
        return list(dict.fromkeys(name.strip() for name in names))

    @property
    def pgd_step_size(self) -> float:
        """`step_size`, or the default that 0 stands for."""
        return self.step_size or float(default_step_size(self.epsilon, self.steps))

    def threat_model(self) -> dict[str, Any]:
        """The settings as results store them, with a sentence that states them."""
        runs = [
            f"PGD with {self.steps} steps of {_in_levels(self.pgd_step_size)}"
            if name == "pgd"
            else f"{ATTACKS[name]} with {self.apgd_steps} steps"
            for name in self.names
        ]
        starts = "one random start" if self.restarts == 1 else f"{self.restarts} random starts"
        statement = (
            f"white-box, untargeted, L-infinity, epsilon {_in_levels(self.epsilon)} on pixels in "
            f"[0, 1]; {', '.join(runs)}; {starts}"
        )
        return {**dataclasses.asdict(self), "step_size": self.pgd_step_size, "statement": statement}


def _in_levels(value: float) -> str:
    return f"{255 * value:.4g}/255"
