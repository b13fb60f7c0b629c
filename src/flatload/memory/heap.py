"""Keeping the interpreter and the allocator from holding, or copying, more than they must."""

import ctypes
import gc
import multiprocessing
import os
import weakref

from flatload.memory.segment import SUPPORTED
from flatload.memory.usage import anonymous_bytes, kernel_fields

# Python 3.12 starts with a few hundred objects frozen. Far more than that is the program's own doing.
_FROZEN_BY_PROGRAM = 5000
_GROWTH = 0.1
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def trim() -> None:
    """Return the allocator's free pages to the system. Only glibc holds on to them, and only it has the call."""
    if SUPPORTED and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)


def reuse_freed_memory() -> None:
    """Make glibc keep freed memory. A worker frees a batch's samples only to allocate as much again.

    By default glibc hands those pages back each time, and they cost more to fault in than the samples cost to copy.
    """
    if SUPPORTED and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # The most that it accepts.
        libc.mallopt(_M_TRIM_THRESHOLD, 256 << 20)


def is_shared(at_least: int) -> bool:
    """Whether more than `at_least` bytes of the heap are shared since a fork, so that writes would copy them."""
    if not multiprocessing.active_children() and multiprocessing.parent_process() is None:
        return False
    fields = kernel_fields(os.getpid(), "smaps_rollup")
    # A page that two processes share counts half in each one's proportional size.
    return 2 * (fields.get("Anonymous", 0) - fields.get("Pss_Anon", 0)) > at_least


class GcFreeze:
    """Hides existing objects from the collector for as long as anyone holds the result of `hold()`.

    A full collection writes to every container, which copies the heap while forked workers share it. Freezing also
    holds back garbage, so a second holder doesn't freeze again, and a program's own freeze is left as it is.
    """

    _collected_at: int | None = None
    """The process's size when no garbage was frozen."""
    _current: "weakref.ref[GcFreeze] | None" = None

    @classmethod
    def hold(cls) -> "GcFreeze":
        freeze = cls._current() if cls._current else None
        if freeze is None:
            freeze = cls()
            cls._current = weakref.ref(freeze)
            if gc.get_freeze_count() < _FROZEN_BY_PROGRAM:
                if gc.isenabled():
                    cls._collect()
                gc.freeze()
                weakref.finalize(freeze, gc.unfreeze)
        return freeze

    @classmethod
    def _collect(cls) -> None:
        """Collect before freezing. Otherwise back-to-back epochs would keep each other's garbage frozen for ever.

        Young garbage is cheap to find. A full collection waits until the process has grown.
        """
        gc.collect(1)
        size = anonymous_bytes(os.getpid())
        if cls._collected_at is not None and size > cls._collected_at * (1 + _GROWTH):
            gc.collect()
            cls._collected_at = anonymous_bytes(os.getpid())
        cls._collected_at = min(size, cls._collected_at or size)
