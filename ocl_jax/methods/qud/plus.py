"""CIL-QUD+, a method of our own under CIL-QUD's protocol. See `docs/cil_qud_plus.md`.

Update: one pass over new, stored and unlabeled images. A cosine head classifies them all, with each
class's share of the batch discounted. It has a column for the pool, the background, which counts
as the oldest class. An unlabeled image's label is the previous network's guess among the background
and the old classes. On stored and unlabeled images, logits and features stay near that network's.
Moving means give the answers.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import optax

from ocl_jax import losses
from ocl_jax._arrays import MASKED, exact_product, masked_mean, unit
from ocl_jax._options import MOST_IN_A_BATCH, MOST_REPEATS, option
from ocl_jax.data import plans
from ocl_jax.data.tasks import Batch, ImageSet, Task, TaskData
from ocl_jax.errors import UserError
from ocl_jax.methods.moving_means import MovingMeans, blank, directions, thinned
from ocl_jax.methods.offline.exemplars import ExemplarMethod
from ocl_jax.methods.optimizers import Optimizer
from ocl_jax.methods.qud.query import QueryMethod
from ocl_jax.methods.readout import Readout
from ocl_jax.methods.state import Batches, Figures, Loss, Scalars, State, network

_SCALE = 8.0
_PARTS = ("labeled", "stored", "queried", "pool")
# How much the distilled, the new and the stored images count when the drift is measured.
_DRIFT_WEIGHTS = (1.0, 0.2, 0.1)
_DRIFT_IMAGES = 5000
_MEANS = MovingMeans(shrinkage=0.5)


@dataclasses.dataclass(frozen=True, kw_only=True)
class CILQUDPlus(QueryMethod):
    """CIL-QUD+, which learns the unlabeled pool as a background class and distils on it.

    Attributes:
        query: As in CIL-QUD. `current` distils on the current task's images instead, and needs no
            pool.
        stored_batch_size: The number of stored images in a step.
        distilled_batch_size: The number of unlabeled images in a step.
        regularizer_weight: The weight of the distillation of logits.
        feature_weight: The weight of the distillation of features.
        background_weight: The weight of the cross-entropy on unlabeled images. 0 leaves it out, and
            the background class with it.
        queried_share: The share of a step's unlabeled images that were queried. The others are
            drawn from the whole pool.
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
    regularizer_weight: float = option(0.5, low=0)
    feature_weight: float = option(0.25, low=0)
    background_weight: float = option(0.5, low=0)
    queried_share: float = option(0.5, above=0, high=1)

    def check(self, tasks: Sequence[TaskData]) -> None:
        """Refuses tasks that cannot be learned. With `query=current`, no pool is needed."""
        if self.query == "current" and self.background_weight:
            raise UserError(
                "query=current would learn the task's own images as the background; "
                "use the config word current_images, which has background_weight=0"
            )
        (ExemplarMethod if self.query == "current" else QueryMethod).check(self, tasks)

    def disclosures(self) -> list[str]:
        """Lists what the method uses beyond the protocol, such as mirrored test images."""
        return super().disclosures() + (["a mirrored view of each test image"] if self.flip else [])

    # The model.

    def init(self, key: jax.Array, image_shape: Sequence[int]) -> State:
        """Makes the untrained state, with places for the previous network and the Gaussians."""
        state = super().init(key, image_shape)
        means = blank(self.num_classes, len(state.params["head"]["kernel"]))
        return state.keeping(teacher=network(state), gaussians=means)

    def init_head(self, key: jax.Array, features: int) -> dict[str, jax.Array]:
        """Returns the head: a direction for each class, and a last one for the background."""
        return {"kernel": jax.random.normal(key, (features, self.num_classes + 1)) / features**0.5}

    def outputs(self, state: State, features: jax.Array) -> jax.Array:
        """Returns the scaled cosines `[N, C + 1]` to each class and to the background."""
        weights = unit(state.params["head"]["kernel"].T).T
        return _SCALE * exact_product(directions(features), weights)

    def logits(self, state: State, features: jax.Array) -> jax.Array:
        """Returns the scaled cosines `[N, C]` to each class, without the background."""
        return self.outputs(state, features)[:, :-1]

    @property
    def main_readout(self) -> str:
        """The name of the readout of class Gaussians, by which the method predicts."""
        return MovingMeans.name

    def own_readouts(self) -> Sequence[Readout]:
        """Lists the class Gaussians and the head."""
        return _MEANS, Readout()

    def _test_features(self, state: State, pixels: jax.Array, features: jax.Array) -> jax.Array:
        """With `flip`, the mean of the features of an image and of its mirror image."""
        return (features + self.embed(state, pixels[:, :, ::-1])) / 2 if self.flip else features

    # One step.

    def loss(self, key: jax.Array, state: State, batches: Batches, task: Task) -> Loss:
        """Returns the weighted sum of `terms`, on the views or on what `attack` makes of them."""
        view_key, attack_key = jax.random.split(key)
        batch, count = _joined(batches), len(batches["labeled"].mask)
        pixels, taught = self.view(view_key, batch), None
        if "stored" in batches:
            taught = self.embed(state.replace(**state.extras["teacher"]), pixels[count:])
        weights = {
            "labeled_loss": 1.0,
            "guess_loss": self.background_weight,
            "logit_loss": self.regularizer_weight,
            "feature_loss": self.feature_weight,
        }

        def loss(state: State, pixels: jax.Array) -> Loss:
            features, trained = self.forward(state, pixels, batch.mask)
            terms = self.terms(state, features, taught, batches, task)
            return sum((weights[n] * v for n, v in terms.items()), jnp.zeros(())), (trained, terms)

        fixed = state.replace(params=jax.lax.stop_gradient(state.params))
        return loss(state, self.attack(attack_key, lambda x: loss(fixed, x)[0], pixels))

    def terms(
        self,
        state: State,
        features: jax.Array,
        taught: jax.Array | None,
        batches: Batches,
        task: Task,
    ) -> Scalars:
        """Returns the loss's unweighted terms, by name.

        `taught` has the teacher's features of all but the new images.
        """
        labeled = _joined(batches, _PARTS[:2])
        count, known = len(batches["labeled"].mask), len(labeled.mask)
        earlier = task.seen & ~task.current
        old = jnp.append(earlier, self.background_weight > 0)
        shares = jnp.where(earlier, (known - count) / earlier.sum(), count / task.current.sum())
        priors = jnp.log(jnp.append(shares, self.background_weight * known or 1))
        outputs = self.outputs(state, features)
        adjusted = jnp.where(old | jnp.append(task.current, False), outputs + priors, MASKED)
        error = losses.cross_entropy(adjusted[:known], labeled.labels, mask=labeled.mask)
        terms, targets = {"labeled_loss": error}, jnp.zeros_like(outputs[count:])
        mask = _joined(batches).mask[count:]
        if taught is not None:
            targets = self.outputs(state.replace(**state.extras["teacher"]), taught)
            cosines = directions(features[count:]) * directions(taught)
            terms["logit_loss"] = losses.distillation(
                outputs[count:], targets, mask=mask, class_mask=old
            )
            terms["feature_loss"] = masked_mean(1 - cosines.sum(1), mask)
        if self.background_weight:
            guesses = jax.nn.softmax(jnp.where(old, targets[known - count :] + priors, MASKED))
            errors = optax.softmax_cross_entropy(adjusted[known:], guesses)
            terms["guess_loss"] = masked_mean(errors, mask[known - count :])
        return terms

    # One task.

    def begin_task(self, key: jax.Array, state: State, data: TaskData) -> tuple[State, Figures]:
        """Freezes the network as the teacher."""
        return super().begin_task(key, state.keeping(teacher=network(state)), data)

    def plan(self, state: State, data: TaskData) -> Callable[[np.random.Generator], plans.Plan]:
        """Returns the function that plans an epoch: one pass over the new images."""
        steps = math.ceil(len(data.labeled) / self.batch_size)
        stored = self.exemplars(state, data, data.task.seen & ~data.task.current)
        queried = self._distilled(state, data)
        pool = data.labeled if self.query == "current" else data.pool
        count = math.ceil(self.queried_share * self.distilled_batch_size)
        rest = self.distilled_batch_size - count if len(stored) else self.distilled_batch_size // 2

        def plan(rng: np.random.Generator) -> plans.Plan:
            columns = {"labeled": plans.shuffled(rng, data.labeled, self.batch_size, steps)}
            if len(stored):
                columns["stored"] = plans.balanced(rng, stored, self.stored_batch_size, steps)
                columns["queried"] = plans.cycled(rng, queried, count, steps)
            if rest and (len(stored) or self.background_weight):
                columns["pool"] = plans.cycled(rng, pool, rest, steps)
            return columns

        return plan

    def end_task(self, key: jax.Array, state: State, data: TaskData) -> State:
        """Moves the Gaussians and adds the new ones, stores anchors, and queries the pool."""
        anchor_key, query_key = jax.random.split(key)
        state, old = super().end_task(anchor_key, state, data), data.task.seen & ~data.task.current
        samples = []
        if old.any():
            sets = self._distilled(state, data), data.labeled, self.exemplars(state, data, old)
            samples = [
                (w, thinned(x, _DRIFT_IMAGES)) for w, x in zip(_DRIFT_WEIGHTS, sets, strict=True)
            ]
        state = _MEANS.updated(self, state, state.extras["teacher"], samples, data.labeled)
        if not self._queries_after(data):
            return state
        return state.keeping(queried=self.run_query(query_key, state, data)[0].rows)

    def contact_sheet(self, state: State, data: TaskData) -> Batch | None:
        """Returns the anchors beside their queried images, or None if this task made no query."""
        return super().contact_sheet(state, data) if self._queries_after(data) else None

    def _queries_after(self, data: TaskData) -> bool:
        return self.query != "current" and not data.task.seen.all()

    def _distilled(self, state: State, data: TaskData) -> ImageSet:
        if self.query == "current":
            return data.labeled
        return self.queried_images(state, data, data.task.seen & ~data.task.current)


def _joined(batches: Batches, names: Sequence[str] = _PARTS) -> Batch:
    return Batch.join([batches[name] for name in names if name in batches])
