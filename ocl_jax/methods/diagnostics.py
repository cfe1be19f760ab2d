"""Names the usual mistakes in a new method, for which JAX's own errors are obscure."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from ocl_jax.errors import UserError


def require_same_layout(before: Any, after: Any, culprit: str = "a step") -> None:
    """Refuses a state whose arrays, shapes or types have changed."""
    old, new = _layout(before), _layout(after)
    for name in {**new, **old}:
        if old.get(name) != new.get(name):
            raise UserError(
                f"{culprit} changed state{name} from {old.get(name, 'absent')} to "
                f"{new.get(name, 'absent')}; init must make every array with its final shape, "
                "and init_head every trained one"
            )


def require_loss_form(output: Any) -> Any:
    """Returns what a method's `loss` returned, if that has the right form."""
    match output:
        case (_, (_, dict())):
            return output
    raise UserError("a method's loss must return `loss, (state, scalars)`, with scalars a dict")


def require_beginning_form(output: Any) -> Any:
    """Returns what a method's `begin_task` returned, if that has the right form."""
    if not isinstance(output, Sequence) or len(output) != 2:
        raise UserError("a method's begin_task must return `state, figures`, such as `state, {}`")
    return output


def require_ending_form(output: Any) -> Any:
    """Returns what a method's `end_task` returned, if that has the right form."""
    if output is None or isinstance(output, tuple):
        raise UserError("a method's end_task must return the state, and nothing else")
    return output


def require_unannotated_traits(cls: type, base: type) -> None:
    """Refuses an annotation that would turn one of the base's class attributes into an option."""
    own, inherited = ({field.name for field in dataclasses.fields(c)} for c in (cls, base))
    if traits := (own - inherited) & base.__annotations__.keys():
        raise UserError(f"{min(traits)} is no option; set it in the class without an annotation")


def require_recurring_classes_allowed(method: Any) -> None:
    """Refuses a method, or a setting, that needs each class to belong to one task."""
    where = "a class is in several of these tasks"
    for part in (method, *method.own_readouts(), *method.added_readouts):
        if (reason := part.refuses_recurring_classes) and not method.merges_tasks:
            name = type(part).__name__ if part is method else part.name
            raise UserError(f"{where}, which {name} cannot take: {reason}")
    if not method.class_il:
        raise UserError(f"{where}, whereas Task-IL gives it to one; add the config word class_il")


@contextlib.contextmanager
def explaining_missing_batches() -> Iterator[None]:
    """Raises a `UserError` with the remedy when a loss reads an unlabeled batch that it lacks."""
    try:
        yield
    except KeyError as error:
        if error.args != ("unlabeled",):
            raise
        raise UserError(
            "the step has no unlabeled batch; set `uses_unlabeled = True` in the method's class, "
            'and read `batches.get("unlabeled")`, which is None in a run without such images'
        ) from error


def _layout(tree: Any) -> dict[str, str]:
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(p): f"{jnp.result_type(x)}{list(jnp.shape(x))}" for p, x in leaves}
