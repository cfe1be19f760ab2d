"""Readouts: the decision rules that turn a network's features into classes."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import jax
import numpy as np

from ocl_jax import _options
from ocl_jax.data.tasks import Batch, Task, TaskData
from ocl_jax.methods.state import State

Perturb = Callable[[jax.Array, Batch], jax.Array]
"""Turns a random key and a batch into attacked pixels."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class AdaptiveAttack:
    """Attacks that are made for one readout, and run on the images that the usual ones leave.

    Attributes:
        stages: Called as `stages(method, state, task, epsilon, steps)`. Returns the attacks of
            each stage under its name. An attack turns a key and a `Batch` into attacked pixels.
        summary: What the stages do, for the threat model, as in "a random search".
        titles: A table's name for each stage and each cause.
        causes: Called as `causes(predicted, labels, task)`. Returns a mask of the rows under the
            name of each cause of an error, by which the lost images are counted.
    """

    stages: Callable[..., Mapping[str, Sequence[Perturb]]]
    summary: str = "stages of its own"
    titles: Mapping[str, str] = dataclasses.field(default_factory=dict)
    causes: Callable[[np.ndarray, np.ndarray, Task], Mapping[str, np.ndarray]] | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Readout:
    """A decision rule that turns features into class scores. This base class is the trained head.

    A subclass overrides `scores`, and also `init` and `fit` if it keeps arrays of its own. Each
    of those is given the `Method` that it reads out. Every field with a plain default is an option
    under `config.readout`.
    """

    name: ClassVar[str] = "primary"
    """The readout's key in the results, which `register` sets."""
    title: ClassVar[str] = "Primary head"
    """The readout's name in tables and plots."""
    attacked: ClassVar[bool] = True
    """Whether a run's attacks cover this readout, even when it is not the main one."""
    surrogate: ClassVar[str] = ""
    """The readout whose gradient the attacks follow, if not its own. Without one, they follow the
    main readout's where its own scores have none."""
    adaptive_attack: ClassVar[AdaptiveAttack | None] = None
    """Further attacks, which are made for this readout's way of deciding."""
    refuses_recurring_classes: ClassVar[str] = ""
    """Why each class must belong to one task, if so."""
    beyond_protocol: ClassVar[tuple[str, ...]] = ()
    """What the readout uses that a plain learner of one stream does not, for the results."""

    def __post_init__(self) -> None:
        _options.check(self)

    def init(self, method: Any, state: State, width: int) -> State:
        """Returns the state with the arrays that `fit` will fill, for features of this width."""
        return state

    def fit(self, method: Any, state: State, data: TaskData) -> State:
        """Returns the state with the rule fitted, on the host, between a task and its scoring."""
        return state

    def scores(self, method: Any, state: State, features: jax.Array, task: Task) -> jax.Array:
        """Returns scores `[N, C]` for features `[N, d]`.

        An override must be pure, since it is compiled and attacked.
        """
        return method.logits(state, features)
