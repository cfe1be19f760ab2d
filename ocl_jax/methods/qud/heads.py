"""Balanced training with an auxiliary head, and a regulariser on old images (Eqs. 1 to 3).

A step takes up to three batches. `balanced` trains the primary head and `random` the auxiliary
one. From the second task on, `distilled` keeps both close to the previous task's network:

    CE_random + weight * R_auxiliary + primary_weight * (CE_balanced + weight * R_primary)

A subclass says which images are distilled on.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from ocl_jax import losses
from ocl_jax._arrays import exact_product, split
from ocl_jax._options import MOST_IN_A_BATCH, option
from ocl_jax.data import plans
from ocl_jax.data.tasks import ImageSet, Task, TaskData
from ocl_jax.errors import UserError
from ocl_jax.methods.offline.base import seen_cross_entropy
from ocl_jax.methods.offline.exemplars import ExemplarMethod
from ocl_jax.methods.readout import Readout
from ocl_jax.methods.state import Batches, Figures, Loss, Scalars, State, network

Parts = dict[str, jax.Array]
"""Pixels or features, by their part in the loss."""


class AuxiliaryHead(Readout):
    """The head that learns from the random batches."""

    name, title = "auxiliary", "Auxiliary head"

    def scores(self, method: Any, state: State, features: jax.Array, task: Task) -> jax.Array:
        """Its logits."""
        return method.logits(state, features, "auxiliary")


@dataclasses.dataclass(frozen=True, kw_only=True)
class TwoHeads(ExemplarMethod):
    """A primary and an auxiliary head, as in CIL-QUD and its vanilla baselines.

    Attributes:
        batch_size: The size of each of the two labeled batches in a step: the class-balanced one
            and the random one.
        distilled_batch_size: The number of images in a step on which the previous network is
            distilled: queried images, or stored ones in the vanilla baselines.
        first_batch_size: Above 0, both heads learn the first task from one batch of this size.
        regularizer: `kd` distils the logits and `ft` the features. `rkd` and `rft` are their robust
            forms.
        regularizer_weight: The regulariser's weight (λ, or gamma 1 in RCIL-QUD).
        primary_weight: Scales all of the primary head's loss, from the second task on.
        temperature: The temperature of the distillation of logits.
        separate_passes: Use the balanced batch and the five forward passes of the authors' code.
    """

    heads: ClassVar[tuple[str, ...]] = ("primary", "auxiliary")

    batch_size: int = option(64, low=1, high=MOST_IN_A_BATCH)
    distilled_batch_size: int = option(128, low=1, high=MOST_IN_A_BATCH)
    first_batch_size: int = option(0, low=0, high=MOST_IN_A_BATCH)
    regularizer: str = option("kd", choices=("kd", "ft"))
    regularizer_weight: float = option(0.5, low=0)
    primary_weight: float = option(1.0, low=0)
    temperature: float = option(2.0, above=0)
    separate_passes: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.separate_passes and self.batch_size < self.num_tasks:
            raise UserError(
                f"batch_size must be at least {self.num_tasks} with separate_passes, so that the "
                f"last task has an image in the balanced batch, not {self.batch_size}"
            )

    # The model.

    def init(self, key: jax.Array, image_shape: Sequence[int]) -> State:
        """Adds a place for the previous network."""
        state = super().init(key, image_shape)
        return state.keeping(teacher=network(state))

    def init_head(self, key: jax.Array, features: int) -> Any:
        """Makes a linear layer for each head."""
        linear, keys = super().init_head, jax.random.split(key, len(self.heads))
        return {name: linear(k, features) for name, k in zip(self.heads, keys, strict=True)}

    def logits(self, state: State, features: jax.Array, head: str = "primary") -> jax.Array:
        """One head's outputs."""
        layer = state.params["head"][head]
        return exact_product(features, layer["kernel"]) + layer["bias"]

    def own_readouts(self) -> Sequence[Readout]:
        """Each head."""
        return (Readout(), AuxiliaryHead())[: len(self.heads)]

    # One step.

    def loss(self, key: jax.Array, state: State, batches: Batches, task: Task) -> Loss:
        """Eq. 3, on the views or on what `perturb` makes of them."""
        view_key, attack_key = jax.random.split(key)
        views, taught = self.views(view_key, state, batches), None
        if "distilled" in views:
            taught = self.embed(state.replace(**state.extras["teacher"]), views["distilled"])

        def total(features: Parts) -> tuple[jax.Array, Scalars]:
            terms = self.terms(state, features, taught, batches, task)
            return self.weigh(terms), terms

        views = self.perturb(attack_key, state, views, lambda features: total(features)[0])
        masks = {name: batches.get(name, batches.get("distilled")) for name in views}
        features, trained = self._passes(state, views, masks, task)
        loss, terms = total(features)
        return loss, (trained, {f"{name}_loss": value for name, value in terms.items()})

    def views(self, key: jax.Array, state: State, batches: Batches) -> Parts:
        """A random view of each batch."""
        keys = jax.random.split(key, len(batches))
        return {n: self.view(k, batches[n]) for n, k in zip(sorted(batches), keys, strict=True)}

    def perturb(
        self, key: jax.Array, state: State, views: Parts, loss: Callable[[Parts], jax.Array]
    ) -> Parts:
        """The images to train on, given the loss as a function of their features."""
        return views

    def terms(
        self, state: State, features: Parts, taught: jax.Array | None, batches: Batches, task: Task
    ) -> Scalars:
        """The unweighted terms. `taught` is the teacher's features of the distilled batch."""
        terms = {}
        for name, head in (("balanced", self.heads[0]), ("random", self.heads[-1])):
            source = name if name in batches else "random"  # See `first_batch_size`.
            batch, logits = batches[source], self.logits(state, features[source], head)
            # The authors divide by the balanced batch's full size, though rounding may shorten it.
            share = batch.mask.mean() if source == "balanced" else 1
            terms[name] = share * seen_cross_entropy(logits, batch, task)
        if taught is None:
            return terms
        student, mask = features["distilled"], batches["distilled"].mask
        teacher = state.replace(**state.extras["teacher"])
        for head in self.heads:
            if self.regularizer.endswith("ft"):
                terms[head] = losses.feature_transfer(student, taught, mask=mask)
            else:
                terms[head] = losses.distillation(
                    self.logits(state, student, head),
                    self.logits(teacher, taught, head),
                    temperature=self.temperature,
                    mask=mask,
                    class_mask=task.seen & ~task.current,
                )
        return terms

    def weigh(self, terms: Scalars) -> jax.Array:
        """The loss, from its terms."""
        if "primary" not in terms:
            return terms["balanced"] + terms["random"]
        primary = terms["balanced"] + self.regularizer_weight * terms["primary"]
        auxiliary = terms["random"] + self.regularizer_weight * terms.get("auxiliary", 0)
        return auxiliary + self.primary_weight * primary

    def _passes(self, state: State, views: Parts, batches: Any, task: Task) -> tuple[Parts, State]:
        """The features of every part: from one pass, or from the authors' five."""
        if not self.separate_passes:
            masks = jnp.concatenate([batches[name].mask for name in views])
            features, state = self.forward(state, jnp.concatenate(list(views.values())), masks)
            return split_like(features, views), state
        parts = {}
        for name in sorted(views, key=lambda name: (name != "random", name != "balanced")):
            pixels, mask = views[name], batches[name].mask
            if name == "balanced":
                is_new = task.current[batches[name].labels]
                new, state = self.forward(state, pixels, mask & is_new)
                old, state = self.forward(state, pixels, mask & ~is_new)
                parts[name] = jnp.where(is_new[:, None], new, old)
                continue
            # A batch that serves both heads moves the running statistics once for each.
            shared = name != "random" or "balanced" not in views
            for _ in range(len(self.heads) if shared else 1):
                parts[name], state = self.forward(state, pixels, mask)
        return parts, state

    # One task.

    def begin_task(self, key: jax.Array, state: State, data: TaskData) -> tuple[State, Figures]:
        """Freezes the network as the teacher."""
        return super().begin_task(key, state.keeping(teacher=network(state)), data)

    def distilled_images(self, state: State, data: TaskData) -> ImageSet:
        """The images that stand for the earlier classes."""
        return self.stored(state, data.task.seen & ~data.task.current)

    def plan(self, state: State, data: TaskData) -> Callable[[np.random.Generator], plans.Plan]:
        """An epoch is one pass of the random batches over the new and the stored images."""
        labeled, first = self.training_images(state, data), bool(data.task.index == 0)
        distilled = None if first else self.distilled_images(state, data)
        shared = first and self.first_batch_size > 0
        size = self.first_batch_size if shared else self.batch_size
        steps = math.ceil(len(labeled) / size)

        def plan(rng: np.random.Generator) -> plans.Plan:
            columns = {"random": plans.shuffled(rng, labeled, size, steps)}
            if self.separate_passes and not first:
                columns["balanced"] = self._new_and_old(rng, labeled, data, steps)
            elif not shared:
                columns["balanced"] = plans.balanced(rng, labeled, size, steps)
            if distilled is not None:
                columns["distilled"] = plans.cycled(
                    rng, distilled, self.distilled_batch_size, steps
                )
            return columns

        return plan

    def _new_and_old(
        self, rng: np.random.Generator, labeled: ImageSet, data: TaskData, steps: int
    ) -> plans.Column:
        """The authors' balanced batch: a share for each class, rounded down for new and for old."""
        current, seen = int(data.task.current.sum()), int(data.task.seen.sum())
        count, size = len(data.labeled), self.batch_size
        new = plans.cycled(rng, data.labeled, max(size * current // seen, 1), steps)
        stored = labeled.select(slice(count, None))
        old = plans.cycled(rng, stored, size * (seen - current) // seen, steps)
        indices = np.hstack([new.indices, old.indices + count])
        padding = [(0, 0), (0, size - indices.shape[1])]
        return plans.Column(labeled, np.pad(indices, padding, constant_values=-1))


def split_like(joined: jax.Array, parts: Parts) -> Parts:
    """Cuts joined rows into pieces with the names and the lengths of `parts`."""
    return dict(zip(parts, split(joined, [len(part) for part in parts.values()]), strict=True))
