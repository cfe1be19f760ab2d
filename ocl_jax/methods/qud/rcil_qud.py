"""RCIL-QUD (Chen et al., 2022): CIL-QUD that keeps its adversarial robustness.

Update: Eq. 4. Both cross-entropies are taken at their worst case. So is the regulariser if it is
RKD or RFT (Eqs. 5 and 6), and RTC (Eq. 7) if it has a weight. The regularisers are summed over the
two heads, with one perturbation for each term. The first task has no queried images, so none.

In inference mode rows do not interact, so one PGD loop over all rows finds the four worst cases.
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp

from ocl_jax import losses
from ocl_jax._options import MOST_REPEATS, option
from ocl_jax.data.tasks import Task
from ocl_jax.methods.offline.adversarial import AdversarialMethod
from ocl_jax.methods.qud.cil_qud import CILQUD
from ocl_jax.methods.qud.heads import Parts, TwoHeads, split_like
from ocl_jax.methods.qud.vanilla import Vanilla
from ocl_jax.methods.state import Batches, Scalars, State


@dataclasses.dataclass(frozen=True, kw_only=True)
class RobustHeads(TwoHeads, AdversarialMethod):
    """The adversarial training that RCIL-QUD shares with its vanilla baseline.

    Attributes:
        consistency_weight: The weight of RTC, the consistency between clean and attacked images
            (gamma 2). 0 leaves it out.
    """

    epochs: int = option(80, low=1, high=MOST_REPEATS)
    drops: tuple[float, ...] = (0.5, 0.75)
    regularizer: str = option("rkd", choices=("kd", "ft", "rkd", "rft"))
    regularizer_weight: float = option(0.05, low=0)
    consistency_weight: float = option(0.2, low=0)

    def perturb(
        self, key: jax.Array, state: State, views: Parts, loss: Callable[[Parts], jax.Array]
    ) -> Parts:
        """Attacks the loss itself. RTC adds the parts `consistent` and, if need be, `clean`."""
        attacked, fixed = dict(views), {}
        if "distilled" in views:
            robust = self.regularizer in ("rkd", "rft")
            if not robust:
                fixed["distilled"] = attacked.pop("distilled")
            if self.consistency_weight:
                attacked["consistent"] = views["distilled"]
                if robust:
                    fixed["clean"] = views["distilled"]
        features = {name: self.embed(state, pixels) for name, pixels in fixed.items()}
        worst = self.attack(
            key,
            lambda x: loss(features | split_like(self.embed(state, x), attacked)),
            jnp.concatenate(list(attacked.values())),
        )
        return split_like(worst, attacked) | fixed

    def terms(
        self, state: State, features: Parts, taught: jax.Array | None, batches: Batches, task: Task
    ) -> Scalars:
        """CIL-QUD's terms, and RTC over all classes seen so far."""
        terms = super().terms(state, features, taught, batches, task)
        if "consistent" in features:
            clean = features.get("clean", features["distilled"])
            divergences = [
                losses.consistency(
                    self.logits(state, features["consistent"], head),
                    self.logits(state, clean, head),
                    mask=batches["distilled"].mask,
                    class_mask=task.seen,
                )
                for head in self.heads
            ]
            terms["consistency"] = jnp.stack(divergences).sum()
        return terms

    def weigh(self, terms: Scalars) -> jax.Array:
        """Eq. 4, from its terms."""
        return super().weigh(terms) + self.consistency_weight * terms.get("consistency", 0)


@dataclasses.dataclass(frozen=True, kw_only=True)
class RCILQUD(RobustHeads, CILQUD):
    """RCIL-QUD: CIL-QUD with adversarial training and robust regularisers."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class RobustVanilla(RobustHeads, Vanilla):
    """Figure 6's baseline: RFT and RTC with one head, on stored images in place of queried ones."""

    regularizer: str = option("rft", choices=("kd", "ft", "rkd", "rft"))
