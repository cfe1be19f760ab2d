"""CIL-QUD+, a method of our own under CIL-QUD's protocol. See `docs/cil_qud_plus.md`.

Update: one pass over new, stored and unlabeled images, with the terms of `background.py`.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from ocl_jax._arrays import join
from ocl_jax._options import MOST_IN_A_BATCH, MOST_REPEATS, option
from ocl_jax.data import plans
from ocl_jax.data.tasks import Batch, ImageSet, Task, TaskData
from ocl_jax.errors import UserError
from ocl_jax.methods.background import BackgroundMethod
from ocl_jax.methods.moving_means import directions, thinned
from ocl_jax.methods.offline.exemplars import ExemplarMethod
from ocl_jax.methods.optimizers import Optimizer
from ocl_jax.methods.qud.query import QueryMethod
from ocl_jax.methods.state import Batches, Loss, State

_PARTS = ("labeled", "stored", "queried", "pool", "turned")
# How much the distilled and the new images count when the drift is measured. The stored ones would
# mislead, since the network has memorised them.
_DRIFT_WEIGHTS = (1.0, 1.5)
_DRIFT_IMAGES = 5000


@dataclasses.dataclass(frozen=True, kw_only=True)
class CILQUDPlus(QueryMethod, BackgroundMethod):
    """CIL-QUD+, which learns the unlabeled pool as a background class and distils on it.

    Attributes:
        query: As in CIL-QUD. `current` distils on the current task's images instead, and needs no
            pool.
        stored_batch_size: The number of stored images in a step.
        distilled_batch_size: The number of unlabeled images in a step.
        memory_per_class: The number of stored images of each class. With 0, each class's mean
            feature is its one anchor.
        queried_share: The share of a step's unlabeled images that were queried. The others are
            drawn from the whole pool.
        turned_batch_size: The number of the task's images in a step that are turned on their side
            or head, and learned as background. Use 0 if your images have no upright.
    """

    beyond_protocol: ClassVar[tuple[str, ...]] = (
        "a mean feature for each class, and a covariance",
    )

    optimizer = Optimizer(name="muon")
    learning_rate: float = option(0.04, low=0)
    annealing: float = option(1.0, low=0, high=1)
    drops: tuple[float, ...] = ()
    epochs: int = option(5, low=1, high=MOST_REPEATS)
    batch_size: int = option(100, low=1, high=MOST_IN_A_BATCH)
    crop_padding: int = option(2, low=0, high=256)
    pick_model: bool = False

    query: str = option("knn", choices=("knn", "largest_logit", "random", "current"))
    queried_per_class: int = option(500, low=1, high=10**6)
    stored_batch_size: int = option(35, low=1, high=MOST_IN_A_BATCH)
    distilled_batch_size: int = option(65, low=1, high=MOST_IN_A_BATCH)
    memory_per_class: int = option(100, low=0, high=10**6)
    queried_share: float = option(0.5, above=0, high=1)
    turned_batch_size: int = option(0, low=0, high=MOST_IN_A_BATCH)

    def check(self, tasks: Sequence[TaskData]) -> None:
        """Refuses tasks that cannot be learned. With `query=current`, no pool is needed."""
        if self.query == "current" and self.background_weight and not self.turned_batch_size:
            raise UserError(
                "query=current would learn the task's own images as the background; "
                "use the config word current_images, which has background_weight=0"
            )
        (ExemplarMethod if self.query == "current" else QueryMethod).check(self, tasks)

    def loss(self, key: jax.Array, state: State, batches: Batches, task: Task) -> Loss:
        """Returns the weighted sum of `terms`, on the views or on what `attack` makes of them."""
        view_key, attack_key = jax.random.split(key)
        batch = Batch.join([batches[name] for name in _PARTS if name in batches])
        new, stored = (len(batches[name].mask) if name in batches else 0 for name in _PARTS[:2])
        pixels, taught = self.view(view_key, batch), None
        upright = len(pixels) - (len(batches["turned"].mask) if "turned" in batches else 0)
        pixels = join([pixels[:upright], turned(pixels[upright:])])
        background = upright if self.query == "current" else new + stored
        if "queried" in batches:
            taught = self.last_layer(state.replace(**state.extras["teacher"]), pixels[new:])

        def loss(state: State, pixels: jax.Array) -> Loss:
            features, trained = self.forward(state, pixels, batch.mask)
            terms = self.terms(state, features, taught, batch, (new, stored, background), task)
            return self.total(terms), (trained, terms)

        fixed = state.replace(params=jax.lax.stop_gradient(state.params))
        return loss(state, self.attack(attack_key, lambda x: loss(fixed, x)[0], pixels))

    # One task.

    def plan(self, state: State, data: TaskData) -> Callable[[np.random.Generator], plans.Plan]:
        """Returns the function that plans an epoch: one pass over the new images."""
        steps = math.ceil(len(data.labeled) / self.batch_size)
        old = data.task.seen & ~data.task.current
        stored, is_taught = self.exemplars(state, data, old), bool(old.any())
        queried = self._distilled(state, data)
        pool = data.labeled if self.query == "current" else data.pool
        count = math.ceil(self.queried_share * self.distilled_batch_size)
        rest = self.distilled_batch_size - count if is_taught else self.distilled_batch_size // 2

        def plan(rng: np.random.Generator) -> plans.Plan:
            columns = {"labeled": plans.shuffled(rng, data.labeled, self.batch_size, steps)}
            if len(stored):
                columns["stored"] = plans.balanced(rng, stored, self.stored_batch_size, steps)
            if is_taught:
                columns["queried"] = plans.cycled(rng, queried, count, steps)
            if rest and (is_taught or (self.background_weight and self.query != "current")):
                columns["pool"] = plans.cycled(rng, pool, rest, steps)
            if self.turned_batch_size:
                columns["turned"] = plans.cycled(rng, data.labeled, self.turned_batch_size, steps)
            return columns

        return plan

    def end_task(self, key: jax.Array, state: State, data: TaskData) -> State:
        """Moves the Gaussians and adds the new ones, stores anchors, and queries the pool."""
        anchor_key, query_key = jax.random.split(key)
        state, old = super().end_task(anchor_key, state, data), data.task.seen & ~data.task.current
        samples = []
        if old.any():
            sets = (thinned(x, _DRIFT_IMAGES) for x in (self._distilled(state, data), data.labeled))
            samples = list(zip(_DRIFT_WEIGHTS, sets, strict=True))
        previous = state.extras["teacher"]
        state = self.moving_means.updated(self, state, previous, samples, data.labeled)
        if not self._queries_after(data):
            return state
        return state.keeping(queried=self.run_query(query_key, state, data)[0].rows)

    def contact_sheet(self, state: State, data: TaskData) -> Batch | None:
        """Returns the anchors beside their queried images, or None if this task made no query."""
        is_shown = self._queries_after(data) and self.memory_per_class
        return super().contact_sheet(state, data) if is_shown else None

    def query_features(self, state: State, pixels: jax.Array) -> jax.Array:
        """Returns the last layer's features `[N, d]`; their `directions` if means query them."""
        features = self.last_layer(state, pixels)
        return features if self.memory_per_class else directions(features)

    def anchor_features(self, state: State, classes: jax.Array) -> np.ndarray:
        """Returns the anchors' features, or without a memory the directions of the class means."""
        if self.memory_per_class:
            return super().anchor_features(state, classes)
        means, width = state.extras["gaussians"]["means"], len(state.params["head"]["kernel"])
        return np.asarray(directions(means[:, :width]))[np.asarray(classes)]

    def _queries_after(self, data: TaskData) -> bool:
        return self.query != "current" and not data.task.seen.all()

    def _distilled(self, state: State, data: TaskData) -> ImageSet:
        if self.query == "current":
            return data.labeled
        return self.queried_images(state, data, data.task.seen & ~data.task.current)


def turned(pixels: jax.Array) -> jax.Array:
    """Turns a third of the images `[N, H, W, 3]` each way. Oblong ones all go on their head."""
    turns = (1, 2, 3) if pixels.shape[1] == pixels.shape[2] else (2,)
    parts = zip(jnp.array_split(pixels, len(turns)), turns, strict=True)
    return join([jnp.rot90(part, count, axes=(1, 2)) for part, count in parts])
