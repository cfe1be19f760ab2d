"""The allocator's settings, each in a process of its own, since they cannot be undone."""

import platform
import subprocess
import sys

import pytest

from ocl_jax import _heap

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="tunes glibc alone")

PRELUDE = """
import ctypes, runpy, sys
heap, libc, size = runpy.run_path(sys.argv[1]), ctypes.CDLL(None), 200 * 2**20
libc.malloc.restype, libc.free.argtypes = ctypes.c_void_p, [ctypes.c_void_p]
heap["keep_freed_memory"]()

def use():
    block = libc.malloc(size)
    ctypes.memset(block, 1, size)
    return block

def report(block):
    pages = (ctypes.c_ubyte * 1)()
    missing = libc.mincore(ctypes.c_void_p((block + size // 2) // 2**16 * 2**16), 1, pages)
    print("released" if missing or not pages[0] & 1 else "kept")
"""


def run(program):
    command = [sys.executable, "-c", PRELUDE + program, _heap.__file__]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()


def test_scratch_memory_at_the_heaps_end_stays_for_the_next_step():
    steps = "for _ in range(2): libc.free(b := use()); heap['release_holes'](); report(b)"
    assert run(steps) == ["kept", "kept"]


def test_a_hole_is_released_once_the_heap_has_grown_past_it():
    steps = "hole, last = use(), use(); libc.free(hole); report(hole)\n"
    assert run(steps + "heap['release_holes'](); report(hole)") == ["kept", "released"]
