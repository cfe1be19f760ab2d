"""Has glibc keep the memory that a CPU step uses again, and give back what it cannot use."""

import ctypes
import platform

# `mallopt` parameters, from glibc's malloc.h.
_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -2, -4, -8
_UNLIMITED = 2**31 - 1

_end: int | None = None
"""Where the heap ended when `release_holes` last looked. None unless freed memory is kept."""


def keep_freed_memory() -> None:
    """Has glibc reuse freed blocks, which saves a CPU step a page fault for every 4 kB it uses."""
    global _end
    if platform.libc_ver()[0] == "glibc":
        mallopt, _end = ctypes.CDLL(None).mallopt, 0
        mallopt(_M_ARENA_MAX, 1)
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, _UNLIMITED)
        mallopt(_M_TOP_PAD, 64 * 2**20)


def release_holes() -> None:
    """Returns free pages to the system, if the heap has grown since the last call.

    A freed block is a few bytes too small for an aligned request of the same size. So the heap
    grows by a step's whole scratch memory several times, until two such holes have merged.
    """
    global _end
    if _end is None:
        return
    libc = ctypes.CDLL(None)
    libc.sbrk.restype = ctypes.c_size_t
    if libc.sbrk(ctypes.c_ssize_t(0)) > _end:
        # The free end stays. Else the next step would grow the heap again, and so would each.
        libc.malloc_trim(ctypes.c_size_t(_UNLIMITED))
    _end = libc.sbrk(ctypes.c_ssize_t(0))
