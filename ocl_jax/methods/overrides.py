"""Refuses a method whose own trained arrays, such as a prompt, reach only training or only testing.

`Method.forward` and `Method.embed` each run the backbone, so an override of one misses the other.
Such a run would end with a plausible accuracy.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.interpreters import partial_eval

from ocl_jax.data.plans import first_batches
from ocl_jax.data.tasks import TaskData
from ocl_jax.errors import UserError
from ocl_jax.methods.base import Method
from ocl_jax.methods.inference import blank_state
from ocl_jax.methods.readout import Readout
from ocl_jax.methods.state import State


def require_trained_and_tested(method: Method, tasks: Sequence[TaskData]) -> None:
    """Compares the parameters that a user's `embed` and `forward` read, from their traces."""
    if all(f.__module__.startswith("ocl_jax.") for f in (method.embed, method.forward)):
        return
    shape, name = tasks[0].labeled.image_shape, type(method).__name__
    state, pixels = blank_state(method, shape), np.zeros((2, *shape), np.float32)
    with contextlib.suppress(jax.errors.JAXTypeError):  # Testing may run on the host.
        embedded = _read(state, method.embed, pixels)
        forwarded = _read(state, lambda *x: method.forward(*x)[0], pixels, np.ones(2, bool))
        steps = list(_read_by_steps(method, state, tasks[:2])) if embedded - forwarded else []
        if steps and (untrained := embedded.difference(forwarded, *steps)):
            raise UserError(
                f"{name}.embed reads state.params{min(untrained)}, but no loss does, so it would "
                "never train; override forward too, or keep an untrained array in state.extras"
            )
        # Only the head is bound to the features that it was trained on.
        extra = forwarded - embedded if method.main_readout == Readout.name else set()
        if extra and (untested := extra - _read(state, method.predict, pixels, tasks[0].task)):
            raise UserError(
                f"{name}.forward reads state.params{min(untested)}, but testing does not; override "
                "embed too, or apply it in loss if it is meant for training alone"
            )


def require_adapter_read(method: Method, image_shape: Sequence[int]) -> None:
    """Refuses an adapter whose arrays do not reach the features, so that it could never train."""
    if adapter := getattr(method.backbone, "adapter", None):
        state, pixels = blank_state(method, image_shape), np.zeros((2, *image_shape), np.float32)
        read = _read(state, functools.partial(Method.embed, method), pixels)
        if not any(path.startswith("['backbone']['adapter']") for path in read):
            raise UserError(
                f"{type(adapter).__name__} changes no feature; its change is called for the parts "
                "query, key, value, attention and mlp"
            )


def _read_by_steps(method: Method, state: State, tasks: Sequence[TaskData]) -> Iterator[set[str]]:
    """Yields the parameters that the loss of each phase depends on."""
    for data in tasks:
        for phase in method.phases(state, data):
            plan = phase.plan(np.random.default_rng(0))
            if phase.epochs and all(len(column.indices) for column in plan.values()):

                def loss(state: State, *inputs: Any, step: Any = phase.step) -> jax.Array:
                    return step(jax.random.key(0), state, *inputs)[1]["loss"]

                yield _read(state, loss, first_batches(plan), data.task, np.float32(0))


def _read(state: State, function: Callable[..., Any], *arguments: Any) -> set[str]:
    """Returns the paths in `state.params` on which `function(state, *arguments)` depends."""
    with jax.disable_jit(False):
        trace = jax.make_jaxpr(lambda own, rest, *x: function(rest.replace(params=own), *x))
        program = trace(state.params, state, *arguments).jaxpr
    used = partial_eval.dce_jaxpr(program, [True] * len(program.outvars))[1]
    paths = (jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(state.params))
    return {path for path, is_used in zip(paths, used, strict=False) if is_used}
