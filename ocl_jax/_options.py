"""Dataclass fields that are checked options, and that configs are generated from."""

import dataclasses
import difflib
import math
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ocl_jax.errors import UserError

# The limits of our own sizes. Beyond them a run would exhaust any memory, or never end.
MOST_IN_A_BATCH = 2**16
MOST_REPEATS = 10**5
_MOST_STAGES, _MOST_BLOCKS = 8, 256


def option(
    default: Any,
    *,
    low: float = -math.inf,
    high: float = math.inf,
    above: float = -math.inf,
    choices: Sequence[str] = (),
) -> Any:
    """Declares an option that must lie in `[low, high]`, exceed `above`, or be in `choices`."""
    limits = {"low": low, "high": high, "above": above, "choices": tuple(choices)}
    return dataclasses.field(default=default, metadata=limits)


def defaults(cls: type) -> dict[str, Any]:
    """The options of a dataclass: its fields whose defaults are plain values."""
    fields = dataclasses.fields(cls)
    return {f.name: f.default for f in fields if isinstance(f.default, int | float | str | tuple)}


def values(instance: Any, cls: type | None = None) -> dict[str, Any]:
    """The options of a dataclass instance, or only those of its base `cls`, with their values."""
    return {name: getattr(instance, name) for name in defaults(cls or type(instance))}


def read(cls: type, group: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """Returns all options of `cls`: `given` over the defaults, each with its default's type."""
    options = defaults(cls)
    for name, value in given.items():
        if name not in options:
            raise UserError(f"there is no option {group}{name}{suggestion(name, options)}")
        kind = type(options[name])
        _require_usable(group + name, value)
        if (kind, type(value)) in ((float, int), (tuple, list)):
            value = kind(value)
        if type(value) is not kind:
            raise UserError(f"{group}{name} must be of type {kind.__name__}, not {value!r}")
        options[name] = value
    return options


def suggestion(typed: str, known: Iterable[str]) -> str:
    """Returns a hint at the known name nearest to a mistyped one, or "" if none is near."""
    close = difflib.get_close_matches(typed, list(known), n=1)
    return f"; did you mean {close[0]}?" if close else ""


def check(instance: Any) -> None:
    """Raises `UserError`, with the field's name first, if an option is outside its limits."""
    for field in dataclasses.fields(instance):
        if "choices" in field.metadata:
            _require_usable(field.name, value := getattr(instance, field.name))
            if wanted := _violated(value, **field.metadata):
                raise UserError(f"{field.name} must be {wanted}, not {value!r}")


def check_blocks(blocks: tuple[int, ...]) -> None:
    """Refuses a backbone's `blocks` unless it has stages, each with at least one."""
    if not blocks or not all(type(n) is int and n > 0 for n in blocks):
        raise UserError(f"blocks must be whole numbers above 0, such as 2,2, not {blocks}")
    if len(blocks) > _MOST_STAGES or max(blocks) > _MOST_BLOCKS:
        raise UserError(f"blocks may have at most {_MOST_STAGES} stages of {_MOST_BLOCKS} blocks")


def _require_usable(name: str, value: Any) -> None:
    if type(value) is int and abs(value) > sys.float_info.max:
        raise UserError(f"{name} is too large for any use")


def _violated(value: Any, low: float, high: float, above: float, choices: Sequence[str]) -> str:
    if choices:
        return "" if value in choices else f"one of {', '.join(choices)}"
    if not isinstance(value, int | float) or not math.isfinite(value):
        return "a finite number"
    if value <= above:
        return f"above {above}"
    if value < low:
        return f"at least {low}"
    return f"at most {high}" if value > high else ""
