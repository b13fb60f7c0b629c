"""The pages that forked workers copy: forecasting them, and reading the kernel's flags without touching them."""

import ctypes
import math
import mmap
import os
from collections.abc import Iterable, Sequence
from itertools import chain, compress, repeat
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from flatload._signals import ordinary
from flatload.memory.segment import SUPPORTED
from flatload.memory.usage import kernel_text

if SUPPORTED:
    # It keeps the GIL. Beside a busy thread, each of a thousand reads would wait 5 ms to get that back.
    _pread = ctypes.PyDLL(None).pread
    _pread.argtypes = [ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_long]

PAGE = mmap.PAGESIZE
RESIDENT = 3 << 62  # In memory, or in swap.
NOT_ANONYMOUS = 1 << 61
EXCLUSIVE = 1 << 56
_RUN = 16  # The flags of this many pages in a row take little longer to read than those of one.


class Demand(NamedTuple):
    """What a group of workers is expected to read."""

    workers: int
    samples: float = math.inf
    """In one epoch, by all of them together."""
    persistent: bool = False

    def copied(self, size: float, per_sample: float = PAGE) -> float:
        """The bytes that they copy in an epoch, if each sample writes to `per_sample` of `size` bytes at random."""
        return size and self.workers * size * -math.expm1(-self.samples / self.workers * per_sample / size)


def _read_runs(pid: int | str, starts: Sequence[int], length: int) -> npt.NDArray[np.uint64] | None:
    """The pagemap's entries for runs of pages. None if the process has gone, or the kernel won't say."""
    flags, size = np.empty(len(starts) * length, np.uint64), 8 * length
    places = range(flags.ctypes.data, flags.ctypes.data + flags.nbytes, size)
    try:
        descriptor = os.open(f"/proc/{pid}/pagemap", os.O_RDONLY)
        try:
            read = sum(map(_pread, repeat(descriptor), places, repeat(size), [start * size for start in starts]))
        finally:
            os.close(descriptor)
    except ordinary(OSError):
        return None
    return flags if read == flags.nbytes else None


def page_flags(pid: int | str, addresses: Iterable[int]) -> list[int] | None:
    flags = _read_runs(pid, [address // PAGE for address in addresses], 1)
    return None if flags is None else flags.tolist()


def are_copies(flags: Any) -> Any:
    """Whether pages are this process's alone and anonymous, as those that it copied are. It takes an array too."""
    return (flags & (EXCLUSIVE | NOT_ANONYMOUS)) == EXCLUSIVE


def are_inherited(flags: Any) -> Any:
    """Whether pages are anonymous, and still shared with another process. It takes an array too."""
    return ((flags & RESIDENT) != 0) & ((flags & (EXCLUSIVE | NOT_ANONYMOUS)) == 0)


class InheritedPages:
    """The memory that a process has now, which others had in common with it at a fork."""

    def __init__(self, pid: int) -> None:
        self.pid, run = pid, _RUN * PAGE
        lines = (line for line in kernel_text(pid, "maps").split("\n") if " rw-p " in line)
        bounds = ([int(bound, 16) for bound in line.partition(" ")[0].split("-")] for line in lines)
        ram = os.sysconf("SC_PHYS_PAGES") * PAGE  # A larger mapping is a reservation.
        self._spans = {start // run: -(-stop // run) for start, stop in bounds if stop - start < ram}
        self.runs = sum(self._spans.values()) - sum(self._spans)

    def lost(self, pid: int, stride: int, phase: int, witness: int | None = None) -> int | None:
        """How many of those bytes a process has copied or let go of, judging by one run of pages in `stride`.

        To ask that of their owner, name a child as `witness`. Only pages that the child still shares then count.
        """
        spans = (range(low + (phase - low) % stride, high, stride) for low, high in self._spans.items())
        runs = list(set(chain.from_iterable(spans)))
        if not self._spans or (has := _read_runs(pid, runs, _RUN)) is None:
            return None
        lacks = ~are_inherited(has).reshape(-1, _RUN)
        doubtful = lacks.any(1)  # The other process may never have had those pages either.
        if (had := _read_runs(witness or self.pid, list(compress(runs, doubtful.tolist())), _RUN)) is None:
            return None
        common = are_inherited(had) if witness else are_inherited(had) | are_copies(had)
        return int(np.count_nonzero(common & lacks[doubtful].ravel())) * stride * PAGE
