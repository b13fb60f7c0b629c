"""A process's private memory, cheaply enough to ask after every batch."""

import mmap
import os
import resource
import time

from flatload.memory.segment import FileDescriptor
from flatload.memory.usage import private_bytes, shows_sharing

_OVERHEAD = 0.02
_FEW_FAULTS = 256


class PrivateMemoryMeter:
    """Tracks private memory through `statm`, which takes microseconds but can't see pages copied after a fork.

    Only `smaps` shows those, and it takes milliseconds. But each copy is a page fault, so `smaps` is read only when the
    count of faults has risen. Where the kernel doesn't show sharing, a forked process counts only what it has added.
    """

    def __init__(self, *, forked: bool) -> None:
        self._inherited = private_bytes(os.getpid()) if forked and not shows_sharing() else 0
        self._statm = FileDescriptor(os.open("/proc/self/statm", os.O_RDONLY))
        self._faults = self._anonymous = 0
        self._unseen: int | None = None
        self._at_fork = self.anonymous() if forked else 0
        self._affordable_at = 0.0

    def anonymous(self) -> int:
        fields = os.pread(self._statm.fd, 128, 0).split()
        return (int(fields[1]) - int(fields[2])) * mmap.PAGESIZE

    def estimate(self) -> int:
        """It never reads `smaps`. Until that has been read, it takes each fault before its first call for a copy."""
        anonymous = self.anonymous()
        if self._unseen is None:
            self._unseen = min(max(_faults() * mmap.PAGESIZE - anonymous, -self._at_fork), 0)
        return max(anonymous + self._unseen, 0)

    def measure(self, limit: float) -> int:
        """Like `estimate`, but include copied pages. It measures exactly whenever the result could exceed `limit`."""
        if self._unseen is None or not self._affordable_at:
            return self.exact()
        anonymous = self.anonymous()
        maybe_copied = (_faults() - self._faults) * mmap.PAGESIZE - max(anonymous - self._anonymous, 0)
        if maybe_copied > _FEW_FAULTS * mmap.PAGESIZE:
            urgent = anonymous + self._unseen + maybe_copied > limit
            if urgent or time.monotonic() >= self._affordable_at:
                return self.exact()
        return max(anonymous + self._unseen, 0)

    def exact(self) -> int:
        started, private = time.monotonic(), max(private_bytes(os.getpid()) - self._inherited, 0)
        self._faults, self._anonymous = _faults(), self.anonymous()
        self._unseen = private - self._anonymous
        self._affordable_at = started + (time.monotonic() - started) / _OVERHEAD
        return private


def _faults() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt
