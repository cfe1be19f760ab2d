"""The interface between a method and the training loop."""

import copy
import dataclasses
import functools
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

from ocl_jax import _options, losses
from ocl_jax._arrays import exact_product
from ocl_jax._options import MOST_IN_A_BATCH, MOST_REPEATS, option
from ocl_jax.data import plans
from ocl_jax.data.tasks import Batch, Task, TaskData
from ocl_jax.errors import UserError
from ocl_jax.methods import diagnostics
from ocl_jax.methods.add_ons import AddOn
from ocl_jax.methods.cached_backbone import Cached
from ocl_jax.methods.optimizers import Optimizer
from ocl_jax.methods.readout import Readout
from ocl_jax.methods.state import Average, Batches, Figures, Loss, Scalars, State, network
from ocl_jax.models import ResNet, sharding

ANNEALING_DISCLOSURE = "each task's length, to anneal its rate"
_PLAIN_SGD = Optimizer()
_FIELDS = "__dataclass_fields__"
_SLOWEST_AVERAGE = 1e-5  # Float32 would lose slower changes.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Phase:
    """A stage of a task's training: some epochs of one step function.

    Attributes:
        step: Has the signature of `Method.step`. Equal functions share one compilation, so give
            a bound method, not a new closure for each task.
        plan: Makes one epoch's plan from that epoch's random generator.
        epochs: How many plans to run.
        learning_rates: Maps each step's place in the phase, in epochs, to its learning rate. The
            first step is at 0, and the one halfway through the second epoch at 1.5.
        after_epoch: Called on the host as `after_epoch(key, state, epoch)`, counting from 0, and
            returns the state to go on with. It is where a model is picked, or a stage ends.
    """

    step: Callable[..., tuple[State, Scalars]]
    plan: Callable[[np.random.Generator], plans.Plan]
    epochs: int
    learning_rates: Callable[[np.ndarray], np.ndarray]
    after_epoch: Callable[[jax.Array, State, int], State] | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Method:
    """A continual-learning method: its hyperparameters, and pure functions of a `State`.

    This base class fine-tunes the backbone and a linear head on each task. Most subclasses override
    only `loss`. Each field with a plain default is an option under `config.method`, and `--help`
    shows what the `Attributes` section of the docstring says of it.

    Attributes:
        num_classes: The number of classes in all tasks together.
        num_tasks: The number of tasks in the run.
        task_sizes: The number of classes that each task brings. Empty if all bring equally many.
        class_il: True for Class-IL. False for Task-IL, where an image is classified among its own
            task's classes.
        backbone: The network. It is called as `backbone(images, mask, train)` and returns features
            `[N, d]`.
        optimizer: Makes the optimiser from a traced learning rate, as `optax.sgd` does.
        add_on: FixMatch or SimCLR on an unlabeled batch, added to `loss`.
        added_readouts: Decision rules that a run fits and reports beside the method's own.
        learning_rate: The learning rate at the start of each task.
        annealing: The share of the learning rate that is lost, linearly, by the end of each task. 0
            keeps the rate constant.
        batch_size: The number of incoming labeled images in a step. An online method that uses
            unlabeled images gets them in the ratio of the two sets, rounded down.
        epochs: The number of passes over each task.
        updates_per_batch: The number of optimiser updates on each incoming batch. Each draws new
            views and new replayed images.
        averaging: Above 0, keep an exponential moving average of the network, with this rate for
            each step, such as 0.02. Evaluation, attacks and task boundaries then use the average.
            An online method with a memory measures the average's norm statistics on its memory
            after each task.
        class_means: Also report the accuracy of a nearest-class-mean classifier, as
            `class_means_acc`. The means are those of the stored images or, without a memory, of
            each task's images at its end.
    """

    merges_tasks: ClassVar[bool] = False
    """Whether the method trains once, on all tasks together."""
    uses_unlabeled: ClassVar[bool] = False
    """Whether each step gets an `"unlabeled"` batch, when there is a pool."""
    uses_oracle: ClassVar[bool] = False
    """Whether unlabeled images carry a flag: 0 for a past class, 1 for a current one, else 2."""
    settings: ClassVar[tuple[str, ...]] = ("task_il", "class_il")
    """The settings in which the method can run."""
    refuses_add_ons: ClassVar[str] = ""
    """Why the method takes no add-on, if so. One that uses unlabeled images never does."""
    refuses_recurring_classes: ClassVar[str] = ""
    """Why each class must belong to one task, if so. Blurry and domain tasks share classes."""
    beyond_protocol: ClassVar[tuple[str, ...]] = ()
    """What the method uses that a plain learner of one stream does not, for the results."""

    num_classes: int
    num_tasks: int
    task_sizes: tuple[int, ...] = dataclasses.field(default_factory=tuple)
    class_il: bool = False
    backbone: nn.Module = dataclasses.field(default_factory=ResNet)
    optimizer: Callable[[Any], optax.GradientTransformation] = _PLAIN_SGD
    add_on: AddOn = dataclasses.field(default_factory=AddOn)
    added_readouts: tuple[Readout, ...] = dataclasses.field(default_factory=tuple)
    learning_rate: float = option(0.05, low=0)
    annealing: float = option(1.0, low=0, high=1)
    batch_size: int = option(10, low=1, high=MOST_IN_A_BATCH)
    epochs: int = option(1, low=1, high=MOST_REPEATS)
    updates_per_batch: int = option(1, low=1, high=MOST_REPEATS)
    averaging: float = option(0.0, low=0, high=1)
    class_means: bool = False

    def __init_subclass__(cls) -> None:
        """Lets a subclass set a field's default without an annotation, which dataclasses ignore."""
        fields = {
            k: v for base in cls.__mro__[::-1] for k, v in vars(base).get(_FIELDS, {}).items()
        }
        annotations = inspect.get_annotations(cls)
        for name in [name for name in fields if name not in annotations]:
            owner = next((vars(base) for base in cls.__mro__ if name in vars(base)), None)
            if owner is not None and _FIELDS not in owner:
                is_field = isinstance(value := owner[name], dataclasses.Field)
                field = copy.copy(value if is_field else fields[name])
                if not is_field:
                    field.default, field.default_factory = value, dataclasses.MISSING
                setattr(cls, name, field)
                cls.__annotations__ = annotations = annotations | {name: fields[name].type}

    def __post_init__(self) -> None:
        _options.check(self)
        name = type(self).__name__
        if 0 < self.averaging < _SLOWEST_AVERAGE:
            raise UserError(f"averaging must be 0 or at least {_SLOWEST_AVERAGE}")
        if ("class_il" if self.class_il else "task_il") not in self.settings:
            kind, word = ("Task-IL", "task_il") if self.class_il else ("Class-IL", "class_il")
            raise UserError(f"name: {name} is a {kind} method; use the config word {word}")
        unlabeled = (
            "it has a use of its own for the unlabeled images" if self.uses_unlabeled else ""
        )
        if self.add_on and (reason := self.refuses_add_ons or unlabeled):
            raise UserError(f"name: {name} takes no {self.add_on.name}: {reason}")

    @property
    def streams_unlabeled(self) -> bool:
        """Whether each step gets an unlabeled batch, for the method or for its add-on."""
        return self.uses_unlabeled or bool(self.add_on)

    def disclosures(self) -> list[str]:
        """Lists what the method uses beyond the protocol, given its options."""
        annealing = [ANNEALING_DISCLOSURE] if self.annealing else []
        averaging = ["a moving average of its network"] if self.averaging else []
        readouts = [used for readout in self.added_readouts for used in readout.beyond_protocol]
        return [*self.beyond_protocol, *annealing, *averaging, *readouts]

    # The model.

    def init(self, key: jax.Array, image_shape: Sequence[int]) -> State:
        """Makes the untrained state for images of shape `(H, W, 3)`."""
        backbone_key, head_key = jax.random.split(key)
        features, variables = self.backbone.init_with_output(
            backbone_key, jnp.zeros((1, *image_shape)), jnp.ones(1, bool), False
        )
        params = {
            "backbone": variables.get("params", {}),
            "head": self.init_head(head_key, features.shape[-1]),
        }
        opt_state = self.optimizer(self.learning_rate).init(params)
        state = State(jnp.int32(0), params, variables.get("batch_stats", {}), opt_state, None, {})
        if self.averaging:
            own = network(state)
            state = state.replace(average=Average(own, own, jnp.float32(self.averaging)))
        width = self._embedded_width(state, image_shape, features.shape[-1])
        if self.class_means:
            state = state.replace(class_means=jnp.zeros((self.num_classes, width)))
        for readout in self.added_readouts:
            state = readout.init(self, state, width)
        return state

    def _embedded_width(self, state: State, image_shape: Sequence[int], own: int) -> int:
        """Returns the width of `embed`'s features, given the backbone's `own` width."""
        return own

    def init_head(self, key: jax.Array, features: int) -> Any:
        """Returns the parameters of a linear head on so many features, drawn as in PyTorch."""
        limit = features**-0.5
        shape = (features + 1, self.num_classes)
        weights = jax.random.uniform(key, shape, minval=-limit, maxval=limit)
        return {"kernel": weights[:-1], "bias": weights[-1]}

    def logits(self, state: State, features: jax.Array) -> jax.Array:
        """Returns the head's outputs for features `[N, d]`: `[N, C]`, then any spare columns."""
        head = state.params["head"]
        return exact_product(features, head["kernel"]) + head["bias"]

    def forward(self, state: State, pixels: jax.Array, mask: jax.Array) -> tuple[jax.Array, State]:
        """Returns features `[N, d]` in training mode, and the state with new norm statistics.

        `pixels` is `[N, H, W, 3]` in [0, 1], and `mask` is `[N]`, false for padding.
        """
        variables = {"params": state.params["backbone"], "batch_stats": state.batch_stats}
        apply = functools.partial(self.backbone.apply, variables, mutable=["batch_stats"])
        features, changed = sharding.over_rows(lambda x, mask: apply(x, mask, True), pixels, mask)
        return features, state.replace(batch_stats=changed.get("batch_stats", {}))

    def embed(self, state: State, pixels: jax.Array) -> jax.Array:
        """Returns the features `[N, d]` of images `[N, H, W, 3]` in [0, 1], in inference mode."""

        def computed() -> jax.Array:
            variables = state.params["backbone"], state.batch_stats
            return sharding.paced(_embed(self.backbone, *variables, pixels))

        if isinstance(self.backbone, Cached) and self.backbone.is_as_cached:
            return self.backbone.table.look_up(state, pixels, computed)
        return computed()

    def predict(self, state: State, pixels: jax.Array, task: Task) -> jax.Array:
        """Returns the main readout's scores `[N, C]` for images in [0, 1], with no column masked.

        An override decides the run's accuracy, in place of that readout.

        Args:
            state: The state to predict with.
            pixels: `[N, H, W, 3]`.
            task: The images' own task in Task-IL, and the latest task in Class-IL.
        """
        main = next(one for one in self.own_readouts() if one.name == self.main_readout)
        features = self._test_features(state, pixels, self.embed(state, pixels))
        return main.scores(self, state, features, task)

    def own_readouts(self) -> Sequence[Readout]:
        """Lists the decision rules whose arrays the method itself keeps up to date."""
        return (Readout(),)

    @property
    def main_readout(self) -> str:
        """The name of the readout that predicts: the head, or else the first of `own_readouts`."""
        names = [readout.name for readout in self.own_readouts()]
        return Readout.name if Readout.name in names else names[0]

    def _test_features(self, state: State, pixels: jax.Array, features: jax.Array) -> jax.Array:
        """Returns what `own_readouts` classify, given images and their features from `embed`."""
        return features

    def class_mask(self, labels: jax.Array, task: Task) -> jax.Array:
        """Returns a mask `[N, C]` of the classes in each image's softmax, given labels `[N]`."""
        return (task.class_tasks[labels][:, None] == task.class_tasks) | self.class_il

    def pseudo_label_classes(self, task: Task) -> jax.Array:
        """Returns a mask `[C]` of the classes that FixMatch may give an unlabeled image."""
        return task.seen

    def cross_entropy(self, logits: jax.Array, batch: Batch, task: Task) -> jax.Array:
        """Returns the mean cross-entropy of a batch's logits `[N, C]` under `class_mask`.

        Further columns, which are spare outputs for novel classes, count only in Class-IL.
        """
        spare = [(0, 0), (0, logits.shape[1] - self.num_classes)]
        allowed = jnp.pad(self.class_mask(batch.labels, task), spare, constant_values=self.class_il)
        return losses.cross_entropy(logits, batch.labels, mask=batch.mask, class_mask=allowed)

    # One step.

    def loss(self, key: jax.Array, state: State, batches: Batches, task: Task) -> Loss:
        """Returns `loss, (state, scalars)`: the value to minimise, the new state, and logs."""
        batch = batches["labeled"]
        features, state = self.forward(state, batch.pixels, batch.mask)
        return self.cross_entropy(self.logits(state, features), batch, task), (state, {})

    def objective(self, key: jax.Array, state: State, batches: Batches, task: Task) -> Loss:
        """Returns `loss` plus the add-on's loss. Differentiate this in your own `update`."""
        if not self.add_on:
            return diagnostics.require_loss_form(self.loss(key, state, batches, task))
        key, add_on_key = jax.random.split(key)
        loss, (state, scalars) = diagnostics.require_loss_form(self.loss(key, state, batches, task))
        added, more = self.add_on.loss(add_on_key, self, state, batches["unlabeled"], task)
        return loss + added, (state, scalars | more)

    def gradient(
        self,
        loss: Callable[..., Loss],
        key: jax.Array,
        state: State,
        batches: Batches,
        task: Task,
        axis_name: str | None = None,
    ) -> tuple[Any, State, Scalars]:
        """Returns the parameters' gradient of a function like `loss`, the new state, and logs.

        With an `axis_name`, the gradient, the norm statistics and the logs are averaged over those
        devices.
        """
        if axis_name is not None:
            key = jax.random.fold_in(key, jax.lax.axis_index(axis_name))
        (value, (state, scalars)), grads = jax.value_and_grad(
            lambda params: loss(key, state.replace(params=params), batches, task), has_aux=True
        )(state.params)
        scalars = {**scalars, "loss": value}
        if axis_name is not None:
            grads, stats, scalars = jax.lax.pmean((grads, state.batch_stats, scalars), axis_name)
            state = state.replace(batch_stats=stats)
        return grads, state, scalars

    def descend(self, state: State, grads: Any, learning_rate: jax.Array | float) -> State:
        """Returns the state after one update of the optimiser, given the parameters' gradient."""
        optimizer = self.optimizer(learning_rate)
        updates, opt_state = optimizer.update(grads, state.opt_state, state.params)
        return state.replace(params=optax.apply_updates(state.params, updates), opt_state=opt_state)

    def update(
        self,
        key: jax.Array,
        state: State,
        batches: Batches,
        task: Task,
        learning_rate: jax.Array | float,
        axis_name: str | None = None,
    ) -> tuple[State, Scalars]:
        """Makes one optimiser update, and returns the new state and scalars to log.

        A step makes `updates_per_batch` updates.
        """
        grads, state, scalars = self.gradient(self.objective, key, state, batches, task, axis_name)
        return self.descend(state, grads, learning_rate), scalars

    def step(
        self,
        key: jax.Array,
        state: State,
        batches: Batches,
        task: Task,
        learning_rate: jax.Array | float,
        axis_name: str | None = None,
    ) -> tuple[State, Scalars]:
        """Trains on one incoming batch. Pure, so it runs under your own `jit` or `pmap`.

        Args:
            key: A random key; under `pmap`, the same on every device.
            state: The state; under `pmap`, the same on every device, which it stays.
            batches: `"labeled"`, and `"unlabeled"` for a method that uses it.
            task: The task being learned.
            learning_rate: May be traced.
            axis_name: The `pmap` axis to average gradients and statistics over.

        Returns:
            The new state, and scalars to log, `"loss"` among them, averaged over the updates.
        """

        def update(state: State, key: jax.Array) -> tuple[State, Scalars]:
            shown = self._shown(key, batches)
            with diagnostics.explaining_missing_batches():
                after, scalars = self.update(key, state, shown, task, learning_rate, axis_name)
            diagnostics.require_same_layout(state, after)
            return after, scalars

        state, scalars = jax.lax.scan(update, state, jax.random.split(key, self.updates_per_batch))
        return state.replace(step=state.step + 1), jax.tree.map(jnp.mean, scalars)

    def _shown(self, key: jax.Array, batches: Batches) -> Batches:
        """Returns the incoming batches as one update sees them: unchanged, by default."""
        return batches

    # One task. These run on the host.

    def check(self, tasks: Sequence[TaskData]) -> None:
        """Raises `UserError`, before any training, if these tasks cannot be learned."""
        if self.add_on and not all(len(data.pool) for data in tasks):
            raise UserError(f"there are no unlabeled images for {self.add_on.name} to learn from")

    def begin_task(self, key: jax.Array, state: State, data: TaskData) -> tuple[State, Figures]:
        """Returns the state prepared for a task, and any figures to keep in the results."""
        return state, {}

    def phases(self, state: State, data: TaskData) -> Sequence[Phase]:
        """Lists the stages in which a task is learned.

        The training loop calls this again as each phase starts or resumes, with the state reached
        by then. The number of phases, epochs and steps must not depend on that state.
        """
        steps = math.ceil(len(data.labeled) / self.batch_size)

        def plan(rng: np.random.Generator) -> plans.Plan:
            columns = {"labeled": plans.shuffled(rng, data.labeled, self.batch_size, steps)}
            if self.streams_unlabeled and len(data.pool):
                # The nudge keeps a whole number from being rounded down to the one below.
                size = max(1, math.floor(self.batch_size * data.unlabeled_ratio + 1e-9))
                columns["unlabeled"] = plans.shuffled(rng, data.stream, size, steps)
            return columns

        def rates(epochs: np.ndarray) -> np.ndarray:
            return self.learning_rate * (1 - self.annealing * epochs / self.epochs)

        return [Phase(step=self.step, plan=plan, epochs=self.epochs, learning_rates=rates)]

    def end_task(self, key: jax.Array, state: State, data: TaskData) -> State:
        """Returns the state that a task ends with, which is then evaluated."""
        return state

    def contact_sheet(self, state: State, data: TaskData) -> Batch | None:
        """Returns a grid of images to save after a task, or None. A row's first label names it."""
        return None


def task_sizes(method: Method) -> tuple[int, ...]:
    """Returns how many classes each of a method's tasks brings."""
    return method.task_sizes or (method.num_classes // method.num_tasks,) * method.num_tasks


# Compiled on its own, so that evaluation and task boundaries share one compilation.
@functools.partial(jax.jit, static_argnums=0)
def _embed(backbone: nn.Module, params: Any, batch_stats: Any, pixels: jax.Array) -> Any:
    apply = functools.partial(backbone.apply, {"params": params, "batch_stats": batch_stats})
    real = jnp.ones(len(pixels), bool)
    return sharding.over_rows(lambda x, mask: (apply(x, mask, False), None), pixels, real)[0]
