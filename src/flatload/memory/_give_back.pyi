from typing import Any

def give_back(mirror: int, pagemap: int, chunks: Any, wanted: Any, states: Any, /) -> int:
    """Map chunks of the heap onto the mirror, and drop the private pages that equal it.

    `mirror` and `pagemap` are descriptors. `chunks` has sorted addresses as uint64. `wanted` and `states` have a byte
    for each: whether to write it to the mirror, and whether any worker has. Returns the number of pages dropped, or -1
    if nothing can be done, as in a process that has a second thread or pinned pages.
    """
