"""The memory use of the whole process, to compare with what a heap snapshot found."""

import ctypes
import os
import sys
from collections.abc import Sequence
from typing import Any

from flatload.memory.usage import anonymous_bytes


class _MallocInfo(ctypes.Structure):
    """glibc's `struct mallinfo2`."""

    _fields_ = (("_before", ctypes.c_size_t * 8), ("free", ctypes.c_size_t), ("_after", ctypes.c_size_t))


_mallinfo2 = getattr(ctypes.CDLL(None), "mallinfo2", None)
if _mallinfo2:
    _mallinfo2.restype = _MallocInfo


def process_figures() -> dict[str, int]:
    """Return the process-wide fields of a `HeapSnapshot`."""
    idle = _mallinfo2().free if _mallinfo2 else 0
    return {"anonymous": anonymous_bytes(os.getpid()), "blocks": sys.getallocatedblocks(), "idle_heap": idle}


def unexplained(holdings: Sequence[dict[str, Any]], figures: dict[str, int]) -> int:
    """Return the anonymous memory in use that no holder accounts for."""
    held = sum(holding["total"] for holding in holdings if holding["parent"] is None)
    return int(figures["anonymous"] - figures["idle_heap"] - held + sum(holding["shared"] for holding in holdings))
