"""Books a run's time by kind of work, and tells how much of it went into compilation."""

import contextlib
import threading
import time
from collections.abc import Iterator

import jax
import numpy as np

# JAX's events for tracing, lowering, and compiling or loading from the cache.
_COMPILATION_EVENTS = "/jax/core/compile/"


class Stopwatch:
    """Adds to `seconds`, whose keys `docs/runs.md` describes."""

    def __init__(self, seconds: dict[str, float]) -> None:
        self._seconds, self._lock = seconds, threading.Lock()
        self._last_charge = self._last_event = _now()
        self._compiling = np.zeros(2)  # Like `_now`, since the last charge.
        self._open_events = 0  # They nest, and threads overlap them, so durations cannot be summed.

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Starts the clock, and listens for compilations."""
        self._last_charge = _now()
        jax.monitoring.register_scalar_listener(self._began)
        jax.monitoring.register_event_duration_secs_listener(self._ended)
        try:
            yield
        finally:
            jax.monitoring.unregister_scalar_listener(self._began)
            jax.monitoring.unregister_event_duration_listener(self._ended)

    def charge(self, kind: str) -> None:
        """Books the time since the last call under `kind`."""
        started, self._last_charge = self._last_charge, _now()
        wall, cpu = self._last_charge - started
        (compiling, compiling_cpu), self._compiling = self._compiling, np.zeros(2)
        spent = {"total": wall, kind: wall, "cpu": cpu}
        spent |= {"compilation": compiling, "compilation_cpu": compiling_cpu}
        if kind == "training":
            spent["compilation_in_training"] = compiling
        for name, seconds in spent.items():
            self._seconds[name] = self._seconds.get(name, 0) + float(seconds)

    def _began(self, event: str, value: float, **_: object) -> None:
        self._count(event, 1)

    def _ended(self, event: str, duration_secs: float, **_: object) -> None:
        self._count(event, -1)

    def _count(self, event: str, change: int) -> None:
        if event.startswith(_COMPILATION_EVENTS):
            with self._lock:
                started, self._last_event = self._last_event, _now()
                if self._open_events:
                    self._compiling += self._last_event - started
                self._open_events = max(self._open_events + change, 0)


def _now() -> np.ndarray:
    """The wall clock, and this process's processor time."""
    return np.array([time.monotonic(), time.process_time()])
