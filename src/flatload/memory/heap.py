"""Keeping the allocator from holding more than it must, and telling whether the heap is shared."""

import ctypes
import multiprocessing
import os

from flatload.memory.segment import SUPPORTED
from flatload.memory.usage import memory_totals

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
LARGEST_REUSED = 32 << 20
"""From this size on, glibc maps each allocation afresh, whatever its settings."""


def trim() -> None:
    """Return the allocator's free pages to the system. Only glibc holds on to them, and only it has the call."""
    if SUPPORTED and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)


def reuse_freed_memory() -> None:
    """Make glibc keep freed memory. A worker frees a batch's samples only to allocate as much again.

    By default glibc hands those pages back each time, and they cost more to fault in than the samples cost to copy.
    """
    if SUPPORTED and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.mallopt(_M_MMAP_THRESHOLD, LARGEST_REUSED)
        libc.mallopt(_M_TRIM_THRESHOLD, 256 << 20)


def is_shared(at_least: int) -> bool:
    """Whether more than `at_least` bytes of the heap are shared since a fork, so that writes would copy them."""
    if not multiprocessing.active_children() and multiprocessing.parent_process() is None:
        return False
    fields = memory_totals(os.getpid())
    # A page that two processes share counts half in each one's proportional size.
    return 2 * (fields.get("Anonymous", 0) - fields.get("Pss_Anon", 0)) > at_least
