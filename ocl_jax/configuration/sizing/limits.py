"""Refuses a run that cannot fit this machine or would never end, and names the option at fault.

No option has a limit of its own. Any whole number of the method, the model or the optimiser counts
as a size, and the method is traced to see what it needs. Even tracing cannot be trusted with a huge
size, which may be the length of a Python loop or of a NumPy array. So such a size is approached
from its default, and once the need is seen to grow with it, the rest is extrapolated.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

import humanize
import jax

from ocl_jax import _options
from ocl_jax.configuration import config as configs
from ocl_jax.configuration.sizing import capacity
from ocl_jax.configuration.sizing.needs import Need, Workload, state_need, training_need
from ocl_jax.errors import UserError
from ocl_jax.methods import Method

MOST_ROUNDS = 10**9  # Twelve days at a millisecond each, and near the end of an int32 counter.

_LARGEST_USUAL = 4096
_HUGE, _HUGE_RATIO = 256, 16  # A huge size exceeds the first, and this multiple of its default.
_BLAMED_SHARE = 0.8  # An option is at fault if lowering it leaves no more of the need than this.
_LONGEST_LEAP = 256
_TELLING_SHARE = 1 / 16  # Of the memory. A size that has added this much is taken to go on so.
_LARGE_SIDE = 64

Sizes = Mapping[str, Any]


@dataclasses.dataclass(frozen=True)
class _Size:
    """An option that is a whole number, or a tuple of them, under its dotted name."""

    name: str
    value: Any
    default: Any

    @property
    def number(self) -> int:
        return _largest(self.value)

    @property
    def usual(self) -> int:
        return min(max(_largest(self.default), 1), _LARGEST_USUAL)

    @property
    def is_huge(self) -> bool:
        return self.number > max(_HUGE, _HUGE_RATIO * self.usual)

    def capped(self, most: int) -> Sizes:
        if isinstance(self.value, tuple):
            return {self.name: tuple(min(n, most) for n in self.value)}
        return {self.name: min(self.value, most)}

    def lowered(self) -> Sizes:
        if isinstance(self.value, tuple) and len(self.value) > len(self.default):
            return {self.name: self.default}
        return self.capped(max(1, min(self.usual, self.number // 2)))


def require_fit(config: configs.Config, build: Callable[[Sizes], Method], work: Workload) -> None:
    """Raises `UserError` if a complete config's run cannot be made here.

    Args:
        config: With its counts filled in.
        build: Makes its method, with some fields changed.
        work: What the method is to learn.
    """
    # To debug is to have the step meet real values first.
    debugging = jax.config.values["jax_disable_jit"]
    for measure in (state_need,) if debugging else (state_need, training_need):
        _Sizing(_sizes(config), build, measure, work, capacity.device_bytes()).check()


@dataclasses.dataclass(frozen=True)
class _Sizing:
    """One measure of a run's need, against the limits."""

    sizes: list[_Size]
    build: Callable[[Sizes], Method]
    measure: Callable[[Method, Workload], Need]
    work: Workload
    most_bytes: int

    def check(self) -> None:
        huge = {size: self._lowest_valid(size) for size in self.sizes if size.is_huge}
        tamed = {k: v for size, low in huge.items() for k, v in size.capped(low).items()}
        if (usual := self._need(tamed)) is None:
            return  # The fault is not one of size, and the run will report it.
        if self._excess(usual) >= 1:
            raise self._refusal(usual, self._blame(usual, tamed))
        for size, low in huge.items():
            need = self._approached(size, low, tamed, usual)
            if self._excess(need) >= 1:
                raise self._refusal(need, size)
        if huge:
            # What fails only at the huge sizes has overflowed.
            need = self._need({}) or Need(rounds=math.inf)
            if self._excess(need) >= 1:
                raise self._refusal(need, self._blame(need, {}) or next(iter(huge)))

    def _need(self, changes: Sizes) -> Need | None:
        try:
            return self.measure(self.build(changes), self.work)
        except Exception:  # The method may be the user's own code.
            return None

    def _excess(self, need: Need) -> float:
        """The highest ratio of a need to its limit."""
        return max(need.bytes / self.most_bytes, max(need.rounds, need.operands) / MOST_ROUNDS)

    def _lowest_valid(self, size: _Size) -> int:
        """Its usual value, doubled for as long as the method refuses it."""
        low = max(size.usual, 2)  # An axis of length 1 makes for a shorter program.
        while low < size.number:
            try:
                self.build(size.capped(low))
            except UserError:
                low *= 2
            else:
                break
        return low

    def _approached(self, size: _Size, low: int, tamed: Sizes, usual: Need) -> Need:
        """Raises one size from `low`, where the need is `usual`, until it is clear if it fits."""
        high, need, telling = 2 * low, usual, _TELLING_SHARE * self.most_bytes
        while higher := self._need({**tamed, **size.capped(high)}):
            line = _extended(need, higher, max(size.number - high, 0) / (high - low))
            # Otherwise the need may yet level off, as that of `min(size, rows)` does.
            is_steady = higher.operands > need.operands or higher.bytes - usual.bytes >= telling
            if high >= size.number or self._excess(line if is_steady else higher) >= 1:
                return line
            slope = (higher.bytes - need.bytes) / (high - low)
            reach = high + telling / slope if slope > 0 and not is_steady else math.inf
            low, high, need = high, math.ceil(min(reach, _LONGEST_LEAP * high)), higher
        return need

    def _blame(self, need: Need, changes: Sizes) -> _Size | None:
        """The size furthest above its default that has a large share in the need."""
        for size in sorted(self.sizes, key=lambda s: (s.number / s.usual, s.number), reverse=True):
            if size.name not in changes and size.lowered() != {size.name: size.value}:
                lower = self._need({**changes, **size.lowered()})
                if lower and self._excess(lower) <= _BLAMED_SHARE * self._excess(need):
                    return size
        return None

    def _refusal(self, need: Need, size: _Size | None) -> UserError:
        subject = f"{size.name}={size.value} is too large: the run" if size else "the run"
        if need.bytes < self.most_bytes:
            return UserError(f"{subject} would loop {MOST_ROUNDS:,} times or more")
        needed, there = map(humanize.naturalsize, (min(need.bytes, 1e30), self.most_bytes))
        place = "this machine" if jax.default_backend() == "cpu" else "a device"
        height, width = self.work.image_shape[:-1] or (0, 0)  # Features have neither.
        advice = f"; a lower data.image_size would shrink its {height}x{width} images"
        return UserError(
            f"{subject} needs at least {needed} of memory, and {place} allows it {there}"
            + (advice if max(height, width) > _LARGE_SIDE else "")
        )


def _extended(first: Need, second: Need, gaps: float) -> Need:
    """The need this many gaps beyond the second. Rounds are not foreseen: they often level off."""
    return Need(
        second.bytes + gaps * max(second.bytes - first.bytes, 0),
        second.rounds,
        second.operands + gaps * max(second.operands - first.operands, 0),
    )


def _sizes(config: configs.Config) -> list[_Size]:
    sizes = []
    for group in ("method", "model", "optimizer", "readout"):
        for name, default in _options.defaults(configs.group_class(config, group)).items():
            value = config[group].get(name)
            numbers = value if isinstance(value, tuple) else (value,)
            if numbers and all(type(n) is int for n in numbers):
                sizes.append(_Size(f"{group}.{name}", value, default))
    return sizes


def _largest(value: Any) -> int:
    return max(value, default=0) if isinstance(value, tuple) else value
