"""Reading the kernel's flags for single pages, without touching the pages themselves."""

import mmap
import os
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from flatload._signals import ordinary

PAGE = mmap.PAGESIZE
RESIDENT = 3 << 62  # In memory, or in swap.
NOT_ANONYMOUS = 1 << 61
EXCLUSIVE = 1 << 56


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
