"""Turns Ctrl-C and a scheduler's signals into a stop at the next point that can be saved."""

import contextlib
import signal
import threading
from collections.abc import Iterator

# Schedulers warn with these, and by default they kill. Windows has neither.
_WARNINGS = [number for number in signal.Signals if number.name in ("SIGUSR1", "SIGUSR2")]


class Stopped(KeyboardInterrupt):
    """A signal stopped the run, after it saved a checkpoint."""

    def __init__(self, number: int) -> None:
        super().__init__(f"stopped by {signal.Signals(number).name}")
        self.number = number


@contextlib.contextmanager
def deferred(*also: int) -> Iterator[list[int]]:
    """Yields a list that a signal's number is added to. A second Ctrl-C is not deferred.

    SIGUSR1 and SIGUSR2 are left to a handler that the program has set, unless they are in `also`.
    """
    received: list[int] = []
    if threading.current_thread() is not threading.main_thread():
        yield received
        return

    def note(number: int, _: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    unhandled = [number for number in _WARNINGS if signal.getsignal(number) is signal.SIG_DFL]
    numbers = {signal.SIGINT, signal.SIGTERM, *unhandled, *also}
    previous = {number: signal.signal(number, note) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
