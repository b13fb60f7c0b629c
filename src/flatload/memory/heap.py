"""Keeping the allocator from holding more than it must, and telling whether the heap is shared."""

import array
import ctypes
import functools
import multiprocessing
import os
from typing import Any

import numpy as np

from flatload.memory.segment import SUPPORTED
from flatload.memory.usage import memory_totals

_ALWAYS_REUSED = 4_000_000  # From 4 MiB on, numpy would ask for huge pages.
LARGEST_REUSED = 32 << 20
"""From this size on, glibc maps each allocation afresh, whatever its settings."""
_FILLERS = (504, 248, 120, 56, 24)  # With its header, each is a power of two.
_MOST_FILLERS = 2048
_SPARES = (24, 40, 56, 72, 88, 104) * 192
_CACHED = 7  # glibc sets aside this many freed blocks of each size, and hands those out first.


@functools.cache
def _allocator() -> Any:
    libc = ctypes.PyDLL(None)  # Giving up the GIL for each call could take milliseconds.
    libc.malloc.restype, libc.malloc.argtypes = ctypes.c_void_p, [ctypes.c_size_t]
    libc.free.restype, libc.free.argtypes = None, [ctypes.c_void_p]
    return libc


class FilledHoles:
    """Until it is closed, the heap's small free blocks lie side by side. Make it just before a fork.

    Imports leave thousands of them, each in a page that is otherwise in use. After a fork, every process would serve
    its first allocations from those, and copy a page for each: about 4 MiB. So they are taken, and others are made.
    Without those, small allocations would land next to freed tensors, whose memory then couldn't be reused.
    """

    def __init__(self) -> None:
        self._blocks, libc = array.array("Q"), _allocator()
        if all(map(self._fill, _FILLERS)):
            spares = [libc.malloc(size) for spare in _SPARES for size in (spare, _FILLERS[-1])]
            self._blocks.extend(filter(None, spares[1::2]))  # These keep the others from merging.
            for block in spares[::2]:
                libc.free(block)

    def _fill(self, size: int) -> bool:
        """Take blocks until they come from one free stretch. False if the heap has too many holes for that."""
        malloc, last, in_a_row = _allocator().malloc, 0, 0
        for _ in range(_MOST_FILLERS):
            if in_a_row > _CACHED or not (block := malloc(size)):
                return True
            self._blocks.append(block)
            last, in_a_row = block, in_a_row + 1 if block == last + size + 8 else 0
        return False

    def close(self) -> None:
        blocks, self._blocks, free = self._blocks, array.array("Q"), _allocator().free
        for block in blocks:
            free(block)


def trim() -> None:
    """Return the allocator's free pages to the system. Only glibc holds on to them, and only it has the call."""
    if SUPPORTED and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)


def reuse_freed_memory() -> None:
    """Make glibc keep a few megabytes of freed memory, since a worker frees samples only to allocate as much again.

    Once it has freed a mapped allocation, it serves that size from its heap, and keeps up to twice as much. Unlike
    `mallopt`, that leaves it free to adapt to larger samples, and gives way to the user's own settings.
    """
    np.empty(_ALWAYS_REUSED, np.uint8)  # Nothing writes to it.


def is_shared(at_least: int) -> bool:
    """Whether more than `at_least` bytes of the heap are shared since a fork, so that writes would copy them."""
    if not multiprocessing.active_children() and multiprocessing.parent_process() is None:
        return False
    fields = memory_totals(os.getpid())
    # A page that two processes share counts half in each one's proportional size.
    return 2 * (fields.get("Anonymous", 0) - fields.get("Pss_Anon", 0)) > at_least
