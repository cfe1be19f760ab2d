"""The protocol that CIL-QUD and its baselines share (CIL-QUD, 5.1 and S2).

Each task is trained for many epochs on cropped and flipped images, with a fresh optimiser whose
rate falls in steps. The epoch that scores best on the validation images is kept.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from ocl_jax import augment, losses
from ocl_jax._options import MOST_IN_A_BATCH, MOST_REPEATS, option
from ocl_jax.data import plans
from ocl_jax.data.tasks import Batch, ImageSet, Task, TaskData
from ocl_jax.errors import UserError
from ocl_jax.methods.base import ANNEALING_DISCLOSURE, Method, Phase
from ocl_jax.methods.inference import logits_of
from ocl_jax.methods.optimizers import Optimizer
from ocl_jax.methods.state import Batches, Figures, Loss, Scalars, State, network

# On fewer held-out images an early epoch is soon perfect, and no later one can replace it.
_FEW_HELD_OUT = 20


@dataclasses.dataclass(frozen=True, kw_only=True)
class OfflineMethod(Method):
    """A Class-IL method that trains for many epochs on each task.

    This base class minimises the cross-entropy over the classes seen so far.

    Attributes:
        drops: The shares of a task's epochs after which the learning rate drops. `'()'` means no
            drops.
        drop_factor: Each drop multiplies the learning rate by this.
        crop_padding: The most pixels by which a training view is shifted.
        flip: Mirror half of the augmented views.
        pick_model: Keep each task's best epoch on the held-out images, if there are 20 or more.
        pick_last_task: Keep the best epoch in the last task too.
    """

    settings: ClassVar[tuple[str, ...]] = ("class_il",)
    refuses_add_ons: ClassVar[str] = "add-ons belong to the online protocol"
    trains_future_outputs: ClassVar[bool] = False
    """Whether the head's outputs for future classes change at all, even by weight decay."""

    class_il: bool = True
    optimizer = Optimizer(momentum=0.9, weight_decay=5e-4)
    learning_rate: float = option(0.01, low=0)
    annealing: float = option(0.0, low=0, high=1)
    batch_size: int = option(128, low=1, high=MOST_IN_A_BATCH)
    epochs: int = option(100, low=1, high=MOST_REPEATS)
    drops: tuple[float, ...] = (0.6, 0.8)
    drop_factor: float = option(0.1, above=0, high=1)
    crop_padding: int = option(4, low=0, high=256)
    flip: bool = True
    pick_model: bool = True
    pick_last_task: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if not all(isinstance(share, int | float) and 0 < share <= 1 for share in self.drops):
            raise UserError(
                f"drops must be shares of the epochs, such as 0.6,0.8, or (), not {self.drops}"
            )

    def disclosures(self) -> list[str]:
        """Lists what the method uses beyond the offline protocol, which includes task lengths."""
        return [used for used in super().disclosures() if used != ANNEALING_DISCLOSURE]

    def init(self, key: jax.Array, image_shape: Sequence[int]) -> State:
        """Makes the untrained state, with a place for the best epoch's network."""
        state = super().init(key, image_shape)
        return state.keeping(best=network(state), best_accuracy=jnp.float32(-1))

    def view(self, key: jax.Array, batch: Batch) -> jax.Array:
        """Returns a randomly cropped and flipped view of a batch, `[N, H, W, 3]` in [0, 1]."""
        return augment.crop_and_flip(key, batch.pixels, padding=self.crop_padding, flip=self.flip)

    def attack(
        self, key: jax.Array, objective: Callable[[jax.Array], jax.Array], pixels: jax.Array
    ) -> jax.Array:
        """Returns the images to train on: `pixels`, unless a subclass maximises `objective`."""
        return pixels

    def loss(self, key: jax.Array, state: State, batches: Batches, task: Task) -> Loss:
        """Returns the cross-entropy on a view of the labeled batch."""
        view_key, attack_key = jax.random.split(key)
        batch = batches["labeled"]

        def classify(features: jax.Array) -> jax.Array:
            return seen_cross_entropy(self.logits(state, features), batch, task)

        pixels = self.view(view_key, batch)
        pixels = self.attack(attack_key, lambda x: classify(self.embed(state, x)), pixels)
        features, trained = self.forward(state, pixels, batch.mask)
        return classify(features), (trained, {})

    def update(
        self,
        key: jax.Array,
        state: State,
        batches: Batches,
        task: Task,
        learning_rate: jax.Array | float,
        axis_name: str | None = None,
    ) -> tuple[State, Scalars]:
        """Makes one update, which leaves the outputs of future classes as they are."""
        after, scalars = super().update(key, state, batches, task, learning_rate, axis_name)
        future = ~(task.seen | self.trains_future_outputs)

        def spared(new: jax.Array, old: jax.Array) -> jax.Array:
            return jnp.where(jnp.pad(future, (0, new.shape[-1] - len(future))), old, new)

        head = jax.tree.map(spared, after.params["head"], state.params["head"])
        return after.replace(params={**after.params, "head": head}), scalars

    def begin_task(self, key: jax.Array, state: State, data: TaskData) -> tuple[State, Figures]:
        """Returns the state with a fresh optimiser and no best epoch, and no figures."""
        return super().begin_task(key, self.restart(state), data)

    def phases(self, state: State, data: TaskData) -> Sequence[Phase]:
        """Lists one phase: epochs of `plan`, each followed by scoring the validation images."""
        phase = Phase(
            step=self.step,
            plan=self.plan(state, data),
            epochs=self.epochs,
            learning_rates=lambda epochs: self.rates(epochs / self.epochs),
            after_epoch=lambda key, state, epoch: self.keep_if_best(state, data, data.task.seen),
        )
        return [phase]

    def end_task(self, key: jax.Array, state: State, data: TaskData) -> State:
        """Returns the state with the network of the task's best epoch."""
        return self.picked(state)

    # What subclasses build their tasks from.

    def training_images(self, state: State, data: TaskData) -> ImageSet:
        """Returns the labeled images that an epoch passes over."""
        return data.labeled

    def plan(self, state: State, data: TaskData) -> Callable[[np.random.Generator], plans.Plan]:
        """Returns the function that plans an epoch: one shuffled pass over `training_images`."""
        images = self.training_images(state, data)
        steps = math.ceil(len(images) / self.batch_size)
        return lambda rng: {"labeled": plans.shuffled(rng, images, self.batch_size, steps)}

    def rates(self, progress: np.ndarray) -> np.ndarray:
        """Returns the learning rates `[steps]` at these shares `[steps]` of a task's epochs."""
        # The nudge keeps the first step after a drop from being rounded to before it.
        dropped = (progress[:, None] + 1e-12 >= np.array(self.drops)).sum(1)
        return self.learning_rate * self.drop_factor**dropped * (1 - self.annealing * progress)

    def restart(self, state: State) -> State:
        """Returns the state without the optimiser's momentum and the best epoch."""
        opt_state = self.optimizer(self.learning_rate).init(state.params)
        return state.keeping(best_accuracy=jnp.float32(-1)).replace(opt_state=opt_state)

    def keep_if_best(self, state: State, data: TaskData, classes: jax.Array) -> State:
        """Returns the state, with its network kept as the best if no earlier epoch did as well.

        An epoch is judged on the validation images of the classes in the `[C]` mask `classes`.
        """
        exempt = not self.pick_last_task and bool(data.task.seen.all())
        if not self.pick_model or exempt or not data.validation:
            return state
        candidates = np.flatnonzero(classes)
        images = data.validation.select(np.isin(data.validation.labels, candidates))
        if len(images) < _FEW_HELD_OUT:
            return state
        predicted = candidates[self.picking_scores(state, data, images)[:, candidates].argmax(1)]
        accuracy = np.float32(np.mean(predicted == images.labels))
        if accuracy <= state.extras["best_accuracy"]:
            return state
        return state.keeping(best=network(state), best_accuracy=jnp.asarray(accuracy))

    def picking_scores(self, state: State, data: TaskData, images: ImageSet) -> np.ndarray:
        """Returns the scores `[N, C]` that judge an epoch: by default, the head's logits."""
        return logits_of(self, state, images)

    def picked(self, state: State) -> State:
        """Returns the state with the network that `keep_if_best` kept, if there is one."""
        if state.extras["best_accuracy"] < 0:
            return state
        return state.replace(**state.extras["best"])


def seen_cross_entropy(logits: jax.Array, batch: Batch, task: Task) -> jax.Array:
    """Returns the mean cross-entropy of a batch's logits `[N, C]` among the classes seen so far."""
    return losses.cross_entropy(logits, batch.labels, mask=batch.mask, class_mask=task.seen)
