"""RCIL-QUD+: CIL-QUD+ with adversarial training. See `docs/cil_qud_plus.md`.

Update: CIL-QUD+'s, with every image moved by one signed step up the whole loss, from noise twice as
large as the step (N-FGSM; de Jorge et al., 2022). The previous network sees the clean images.
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp

from ocl_jax._options import option
from ocl_jax.methods.qud.plus import CILQUDPlus

# With less noise, a network learns to withstand the single step and no stronger attack.
_NOISE = 2.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class RCILQUDPlus(CILQUDPlus):
    """RCIL-QUD+: CIL-QUD+ with single-step adversarial training.

    Attributes:
        epsilon: The step of the training attack, for pixels in [0, 1].
    """

    epsilon: float = option(8 / 255, low=0, high=1)

    def attack(
        self, key: jax.Array, objective: Callable[[jax.Array], jax.Array], pixels: jax.Array
    ) -> jax.Array:
        """Noise, and then one step, which is not projected back."""
        noise = jax.random.uniform(key, pixels.shape, minval=-_NOISE, maxval=_NOISE)
        noisy = jnp.clip(pixels + self.epsilon * noise, 0, 1)
        return jnp.clip(noisy + self.epsilon * jnp.sign(jax.grad(objective)(noisy)), 0, 1)
