"""`mirror` and `pagemap` are descriptors. `chunks` has sorted addresses, and a bitmap a uint64 for each chunk."""

from typing import Any

def look(pagemap: int, chunks: Any, copied: Any, /) -> None:
    """Fill a bitmap with the pages that this process has copied."""

def give_back(mirror: int, pagemap: int, chunks: Any, offered: Any, states: Any, bitmaps: Any, /) -> int:
    """Drop the private pages that equal the mirror's, and map the offered chunks onto it where that costs no memory.

    `offered` and `states` have a byte for each chunk. One that is offered must have been written, or be claimed by the
    caller, which then writes it. `bitmaps` has three rows: the pages that are copied, which `look` gives and this
    brings up to date in mapped chunks; those of them that are given back; and all that were ever mapped. Returns how
    many pages the mapping forced it to copy, or -1 if nothing was done, as when a thread would not park.
    """

def free_pages(mirror: int, chunks: Any, pages: Any, /) -> None:
    """Free the mirror's pages that a bitmap names. Private copies of them stay."""

def note_forks(flag: Any, /) -> None:
    """Set the first byte of a buffer whenever this process forks, from Python or from C."""
