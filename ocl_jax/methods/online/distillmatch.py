"""DistillMatch (Smith et al., 2021), with the oracle that OpenACL gives it. It stores no image.

Update: a class-balanced cross-entropy on the incoming batch and on unlabeled images of past tasks,
which the previous task's network labels; FixMatch on the unlabeled images; and for each past task,
the KL divergence from that network at temperature 2. The gradient's norm is clipped to 1. The
first task has the cross-entropy alone.

Departures: an oracle replaces the outlier detector, and images of unseen classes are left out of
every term. There is no fine-tuning after a task, and a task's class counts are running ones.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import optax

from ocl_jax import losses
from ocl_jax._arrays import MASKED, join, masked_mean
from ocl_jax._options import option
from ocl_jax.data.scenarios.scenario import Origin
from ocl_jax.data.tasks import Batch, Task, TaskData
from ocl_jax.errors import UserError
from ocl_jax.methods import add_ons, views
from ocl_jax.methods.base import Method, task_sizes
from ocl_jax.methods.state import Batches, Figures, Loss, Scalars, State, network

_TEMPERATURE, _LARGEST_WEIGHT = 2.0, 10.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class DistillMatch(Method):
    """DistillMatch: distillation and FixMatch on unlabeled images, with no memory.

    Its unlabeled images carry an `Origin` in place of a label.

    Attributes:
        consistency_weight: The weight of the FixMatch loss.
        threshold: The probability from which a pseudo-label is accepted.
        flip: Mirror half of the augmented views.
    """

    uses_unlabeled: ClassVar[bool] = True
    uses_oracle: ClassVar[bool] = True
    refuses_recurring_classes: ClassVar[str] = "its oracle tells past classes from current ones"
    beyond_protocol: ClassVar[tuple[str, ...]] = (
        "task boundaries",
        "an oracle that says whether an unlabeled image's class is past, current or unseen",
    )

    consistency_weight: float = option(1.0, low=0)
    threshold: float = option(0.85, low=0, high=1)
    flip: bool = True

    def init(self, key: jax.Array, image_shape: Sequence[int]) -> State:
        """Makes the untrained state, with places for the teacher and the class counts."""
        state = super().init(key, image_shape)
        return state.keeping(teacher=network(state), counts=jnp.ones(self.num_classes))

    def check(self, tasks: Sequence[TaskData]) -> None:
        """Refuses to run without unlabeled images, or without their oracle."""
        if not all(len(data.stream) and (data.stream.labels >= 0).all() for data in tasks):
            raise UserError("DistillMatch needs unlabeled images in every task, with its oracle")

    def begin_task(self, key: jax.Array, state: State, data: TaskData) -> tuple[State, Figures]:
        """Freezes the network as the teacher, and resets the class counts."""
        return state.keeping(teacher=network(state), counts=jnp.ones(self.num_classes)), {}

    def update(
        self,
        key: jax.Array,
        state: State,
        batches: Batches,
        task: Task,
        learning_rate: jax.Array | float,
        axis_name: str | None = None,
    ) -> tuple[State, Scalars]:
        """Has the teacher label a weak view, counts the labels, and takes a clipped step."""
        key, view_key = jax.random.split(key)
        labeled, unlabeled = batches["labeled"], batches["unlabeled"]
        known = unlabeled.mask & (unlabeled.labels != Origin.UNSEEN) & (task.index > 0)
        unlabeled = unlabeled.replace(mask=known)
        both = Batch.join([labeled, unlabeled])
        weak = views.weak(view_key, both.pixels, self.flip)
        teacher = self.predict(state.replace(**state.extras["teacher"]), weak, task)
        guesses = jnp.where(task.seen & ~task.current, teacher, MASKED).argmax(1)
        targets = both.replace(
            labels=guesses.at[: len(labeled.mask)].set(labeled.labels),
            mask=join([labeled.mask, known & (unlabeled.labels == Origin.PAST)]),
        )
        counts = targets.mask @ jax.nn.one_hot(targets.labels, self.num_classes)
        if axis_name is not None:
            counts = jax.lax.psum(counts, axis_name)
        state = state.keeping(counts=state.extras["counts"] + counts / self.updates_per_batch)
        parts = {"both": both, "unlabeled": unlabeled, "targets": targets}
        loss = functools.partial(self._loss, weak, teacher)
        grads, state, scalars = self.gradient(loss, key, state, parts, task, axis_name)
        grads = optax.tree.where(task.index > 0, optax.projections.projection_l2_ball(grads), grads)
        return self.descend(state, grads, learning_rate), scalars

    def _loss(
        self,
        weak: jax.Array,
        teacher: jax.Array,
        key: jax.Array,
        state: State,
        parts: Batches,
        task: Task,
    ) -> Loss:
        both, unlabeled, targets = parts["both"], parts["unlabeled"], parts["targets"]
        features, state = self.forward(state, weak, both.mask)
        logits, counts = self.logits(state, features), state.extras["counts"]
        weights = jnp.minimum(masked_mean(counts, task.seen) / counts, _LARGEST_WEIGHT)
        allowed = self.class_mask(targets.labels, task) & task.seen
        errors = optax.softmax_cross_entropy_with_integer_labels(
            jnp.where(allowed, logits, MASKED), targets.labels
        )
        supervised = masked_mean(weights[targets.labels] * errors, targets.mask)

        view = views.strong(key, unlabeled.pixels, self.flip)
        strong = self.logits(state, self.forward(state, view, unlabeled.mask)[0])
        consistency, accepted = add_ons.fixmatch(
            logits[-len(view) :], strong, unlabeled.mask, task.seen, self.threshold
        )
        distilled = task_distillation(logits, teacher, both.mask, task.index, task_sizes(self))
        scalars = {"consistency": consistency, "accepted": accepted, "distillation": distilled}
        return supervised + self.consistency_weight * consistency + distilled, (state, scalars)


def task_distillation(
    logits: jax.Array, teacher: jax.Array, mask: jax.Array, index: jax.Array, sizes: Sequence[int]
) -> jax.Array:
    """Returns the sum of the KL divergences from the teacher within each past task.

    Each task is weighted by its share of the classes seen so far.
    """
    places = np.arange(max(sizes))
    is_real = places < np.array(sizes)[:, None]
    columns = np.where(is_real, np.cumsum([0, *sizes[:-1]])[:, None] + places, 0)
    by_task = (jnp.where(is_real, z[:, columns] / _TEMPERATURE, MASKED) for z in (logits, teacher))
    divergences = jax.vmap(functools.partial(losses.consistency, mask=mask), 1)(*by_task)
    past = jnp.arange(len(sizes)) < index
    shares = np.array(sizes, np.float32) / np.float32(np.mean(sizes))
    seen = jnp.where(jnp.arange(len(sizes)) <= index, shares, 0).sum()
    return jnp.where(past, shares * divergences, 0).sum() / seen
