"""Reads what earlier releases stored of a run as today's values."""

from collections.abc import Callable, Mapping
from typing import Any

from ocl_jax.data import Scenario
from ocl_jax.training import results


def outline(content: Mapping[str, Any], rebuilt: Callable[[], Scenario]) -> dict[str, Any]:
    """Returns the `scenario` of a run's results. Release 0.1.0 stored none, so it is rebuilt."""
    return content.get("scenario") or results.outline(rebuilt())
