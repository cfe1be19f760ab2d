"""Lets a second Ctrl-C end a command whatever its main thread is doing.

Python runs a signal's handler only between the main thread's instructions, so never during a
compilation or an allocation. Here the system itself restores Ctrl-C's default action, which ends
the process, as it delivers the first one. Only a command asks for that, never a library call.
"""

import ctypes
import signal
import sys
import threading
from collections.abc import Callable
from typing import Any

# In `struct sigaction`, the index of `sa_flags` among its 32-bit words, and SA_RESETHAND.
_ONE_SHOT_FLAG = {"linux": (34, 0x8000_0000), "darwin": (3, 0x4)}


def end_at_second_interrupt() -> None:
    """From now on, the first Ctrl-C raises `KeyboardInterrupt` and the second ends the process."""
    if threading.current_thread() is threading.main_thread():
        handle_once(_interrupt)


def is_in_force() -> bool:
    """Whether `end_at_second_interrupt` installed Ctrl-C's present handler."""
    return signal.getsignal(signal.SIGINT) is _interrupt


def handle_once(handler: Callable[[int, Any], Any]) -> None:
    """Has `handler` take the next Ctrl-C, and the one after that end the process."""
    signal.signal(signal.SIGINT, handler)
    if sys.platform in _ONE_SHOT_FLAG:
        index, flag = _ONE_SHOT_FLAG[sys.platform]
        sigaction, action = ctypes.CDLL(None).sigaction, (ctypes.c_uint32 * 64)()
        sigaction(signal.SIGINT, None, action)
        action[index] |= flag
        sigaction(signal.SIGINT, action, None)


def _interrupt(number: int, _: object) -> None:
    raise KeyboardInterrupt
