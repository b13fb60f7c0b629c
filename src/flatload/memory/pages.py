"""The pages that forked workers copy: forecasting them, and reading the kernel's flags without touching them."""

import math
import mmap
import os
import sys
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from flatload._signals import ordinary

PAGE = mmap.PAGESIZE
RESIDENT = 3 << 62  # In memory, or in swap.
NOT_ANONYMOUS = 1 << 61
EXCLUSIVE = 1 << 56


class Demand(NamedTuple):
    """What a group of workers is expected to read."""

    workers: int
    samples: float = math.inf
    """In one epoch, by all of them together."""
    persistent: bool = False

    def copied(self, size: float, per_sample: float = PAGE) -> float:
        """The bytes that they copy in an epoch, if each sample writes to `per_sample` of `size` bytes at random."""
        return size and self.workers * size * -math.expm1(-self.samples / self.workers * per_sample / size)


def page_flags(pid: int | str, addresses: Iterable[int]) -> list[int] | None:
    """The pagemap entry for each address. None if the process has gone, or the kernel won't say."""
    try:
        descriptor = os.open(f"/proc/{pid}/pagemap", os.O_RDONLY)
        try:
            entries = [os.pread(descriptor, 8, address // PAGE * 8) for address in addresses]
        finally:
            os.close(descriptor)
    except ordinary(OSError):
        return None
    return [int.from_bytes(entry, sys.byteorder) for entry in entries] if all(entries) else None


def are_copies(flags: Any) -> Any:
    """Whether pages are this process's alone and anonymous, as those that it copied are. It takes an array too."""
    return (flags & (EXCLUSIVE | NOT_ANONYMOUS)) == EXCLUSIVE


def copied_share(pid: int, addresses: Sequence[int]) -> float:
    """The part of these inherited addresses, from 0 to 1, whose pages a forked process has copied."""
    flags = page_flags(pid, addresses)
    return sum(map(are_copies, flags)) / len(flags) if flags else 0.0
