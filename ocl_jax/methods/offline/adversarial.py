"""Adversarial training (Madry et al., 2018): PGD's images take the place of the views.

The attack runs on the network in inference mode, as TRADES's does. So only the training pass moves
the norm statistics, and each image is attacked on its own.
"""

import dataclasses
from collections.abc import Callable

import jax

from ocl_jax import attacks
from ocl_jax._options import MOST_REPEATS, option
from ocl_jax.methods.offline.base import OfflineMethod


@dataclasses.dataclass(frozen=True, kw_only=True)
class AdversarialMethod(OfflineMethod):
    """An offline method with adversarial training by PGD.

    Attributes:
        epsilon: The most by which the training attack may change a pixel in [0, 1]. The `attack`
            fields set the attack on test images.
        attack_steps: The number of steps of the training attack.
        attack_step_size: The size of those steps. 0 means ε/4, or 2.5 ε/steps with fewer than 10
            steps.
    """

    epsilon: float = option(8 / 255, low=0, high=1)
    attack_steps: int = option(10, low=1, high=MOST_REPEATS)
    attack_step_size: float = option(0.0, low=0, high=1)

    def attack(
        self, key: jax.Array, objective: Callable[[jax.Array], jax.Array], pixels: jax.Array
    ) -> jax.Array:
        """Returns the images near `pixels` on which PGD finds `objective` highest."""
        size = self.attack_step_size or None
        return attacks.pgd(
            key, objective, pixels, epsilon=self.epsilon, steps=self.attack_steps, step_size=size
        )
