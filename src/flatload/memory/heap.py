"""Keeping the allocator from holding more than it must, and telling whether the heap is shared."""

import ctypes
import multiprocessing
import os

import numpy as np

from flatload.memory.segment import SUPPORTED
from flatload.memory.usage import memory_totals

_ALWAYS_REUSED = 4_000_000  # From 4 MiB on, numpy would ask for huge pages.
LARGEST_REUSED = 32 << 20
"""From this size on, glibc maps each allocation afresh, whatever its settings."""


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
