"""Reading the kernel's flags for single pages, without touching the pages themselves."""

import mmap
import os
import sys
from collections.abc import Iterable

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
    except OSError:
        return None
    return [int.from_bytes(entry, sys.byteorder) for entry in entries] if all(entries) else None
