"""Says in words how each row of a table differs from the others, beyond what its name says."""

import collections
import re
from collections.abc import Iterator, Sequence
from typing import Any

from ocl_jax.experiments.tables import Line

_FINGERPRINTS = {"data": "images", "external": "pool", "backbone": "weights"}


def differences(lines: Sequence[Line]) -> list[str]:
    """For each line, where it departs from most of the others; empty if it nowhere does."""
    facts = [_facts(line) for line in lines]
    counts: dict[str, collections.Counter] = collections.defaultdict(collections.Counter)
    for own in facts:
        for name, value in own.items():
            counts[name][value] += 1
    disclosed = [used for used in map(_disclosed, lines) if used is not None]
    shared = collections.Counter(one for used in disclosed for one in used)

    def departures(line: Line, own: dict[str, Any]) -> Iterator[str]:
        for name, value in own.items():
            ((usual, _),) = counts[name].most_common(1)
            if value != usual and not _is_in_label(name, value, line.label):
                yield f"{name}={_text(value)} (not {_text(usual)})"
        if (used := _disclosed(line)) is not None:
            for one, count in shared.items():
                if (one in used) != (2 * count > len(disclosed)):
                    yield f"uses {one}" if one in used else f"does not use {one}"

    return ["; ".join(departures(line, own)) for line, own in zip(lines, facts, strict=True)]


def _facts(line: Line) -> dict[str, Any]:
    """A line's settings, inputs, seeds and machines."""
    if not line.runs:
        return {}
    facts = {k.removeprefix("method."): v for k, v in line.fields.items() if k != "method.name"}
    fingerprints = next(iter(line.runs.values())).results["data"]["fingerprints"]
    for part, name in _FINGERPRINTS.items():
        if part in fingerprints:
            facts[name] = str(fingerprints[part])[:8]
    facts["seeds"] = ",".join(map(str, line.runs))
    facts["machine"] = " or ".join(sorted({run.hardware for run in line.runs.values()}))
    return facts


def _is_in_label(name: str, value: Any, label: str) -> bool:
    """As in `er (epochs=2)` and `ER + SimCLR`."""
    if name == "add_on.name":
        return value in re.findall(r"\w+", label.lower())
    return name in re.findall(r"[( ]([\w.]+)=", label)


def _disclosed(line: Line) -> tuple[str, ...] | None:
    return next((run.beyond_protocol for run in line.runs.values()), None)


def _text(value: Any) -> str:
    return str(value) or "''"
