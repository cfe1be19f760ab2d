"""RCIL-QUD's upper bound (S2): joint adversarial training, with TRADES on queried images.

A query needs trained features, and joint training has no earlier task to supply them. So the first
tenth of the epochs is adversarial training alone. Then every class queries once, and RTC joins in.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from ocl_jax import losses
from ocl_jax._options import MOST_IN_A_BATCH, MOST_REPEATS, option
from ocl_jax.data import plans
from ocl_jax.data.tasks import Task, TaskData
from ocl_jax.methods.base import Phase
from ocl_jax.methods.offline.adversarial import AdversarialMethod
from ocl_jax.methods.offline.base import seen_cross_entropy
from ocl_jax.methods.qud.query import QueryMethod
from ocl_jax.methods.state import Batches, Loss, State


@dataclasses.dataclass(frozen=True, kw_only=True)
class MTATUpper(QueryMethod, AdversarialMethod):
    """Adversarial training on all labeled images, and TRADES on queried ones.

    Attributes:
        distilled_batch_size: The number of queried images in a step.
        consistency_weight: The weight of RTC, the consistency between clean and attacked images
            (gamma 2). 0 leaves it out.
    """

    merges_tasks: ClassVar[bool] = True

    epochs: int = option(80, low=2, high=MOST_REPEATS)
    drops: tuple[float, ...] = (0.5, 0.75)
    distilled_batch_size: int = option(128, low=1, high=MOST_IN_A_BATCH)
    consistency_weight: float = option(0.2, low=0)

    def loss(self, key: jax.Array, state: State, batches: Batches, task: Task) -> Loss:
        """The worst-case cross-entropy, and RTC if there is a queried batch."""
        if "distilled" not in batches:
            return super().loss(key, state, batches, task)
        keys, labeled, queried = jax.random.split(key, 3), batches["labeled"], batches["distilled"]
        clean, count = self.view(keys[0], queried), len(labeled.mask)

        def total(attacked: jax.Array, reference: jax.Array) -> jax.Array:
            logits, clean_logits = self.logits(state, attacked), self.logits(state, reference)
            divergence = losses.consistency(
                logits[count:], clean_logits, mask=queried.mask, class_mask=task.seen
            )
            error = seen_cross_entropy(logits[:count], labeled, task)
            return error + self.consistency_weight * divergence

        reference = self.embed(state, clean)
        pixels = jnp.concatenate([self.view(keys[1], labeled), clean])
        pixels = self.attack(keys[2], lambda x: total(self.embed(state, x), reference), pixels)
        masks = jnp.concatenate([labeled.mask, queried.mask, queried.mask])
        features, trained = self.forward(state, jnp.concatenate([pixels, clean]), masks)
        return total(features[: len(pixels)], features[len(pixels) :]), (trained, {})

    def phases(self, state: State, data: TaskData) -> Sequence[Phase]:
        """The epochs before the query and after it, on one schedule."""
        (whole,), early = super().phases(state, data), math.ceil(self.epochs / 10)
        queried = self.queried_images(state, data, data.task.seen)

        def after_early_epoch(key: jax.Array, state: State, epoch: int) -> State:
            state = self.keep_if_best(state, data, data.task.seen)
            if epoch < early - 1:
                return state
            anchor_key, query_key = jax.random.split(key)
            state = self.store(anchor_key, state, data)
            return state.keeping(queried=self.run_query(query_key, state, data)[0].rows)

        def plan(rng: np.random.Generator) -> plans.Plan:
            labeled = whole.plan(rng)["labeled"]
            distilled = plans.cycled(rng, queried, self.distilled_batch_size, len(labeled.indices))
            return {"labeled": labeled, "distilled": distilled}

        return [
            dataclasses.replace(whole, epochs=early, after_epoch=after_early_epoch),
            dataclasses.replace(
                whole,
                plan=plan,
                epochs=self.epochs - early,
                learning_rates=lambda epochs: whole.learning_rates(epochs + early),
            ),
        ]

    def end_task(self, key: jax.Array, state: State, data: TaskData) -> State:
        """Goes back to the best epoch."""
        return self.picked(state)
