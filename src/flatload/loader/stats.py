"""What `DataLoader.stats()` returns."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from flatload._stable import stable
from flatload.loader.history import LoaderHistory
from flatload.memory import segment, usage
from flatload.sharing.source import SharedPart

if TYPE_CHECKING:
    from flatload.loader.prefetcher import Prefetcher


@stable
@dataclass(frozen=True)
class LoaderStats:
    """Sizes are in bytes, as of now. Counts and times cover the loader's whole life."""

    footprint: int
    """This process and all its descendants: the sum of the next three."""
    main_bytes: int
    """Anonymous memory that isn't a worker's own, including what forked workers still share with this process."""
    worker_bytes: int
    """The private memory of this loader's workers."""
    shared_bytes: int
    """All shared memory: the next three, and any containers, caches and other loaders' batches."""
    packed_bytes: int
    prefetched_bytes: int
    """Batches that have arrived but not been delivered, and blocks that wait to be reused."""
    held_bytes: int
    """Delivered batches that the consumer still holds in the current workers' blocks."""
    workers: int
    """Worker processes that are running now."""
    batches: int
    replacements: int
    """Workers that were replaced, for growing or for dying."""
    crashes: int
    """Those of them that died."""
    shared: tuple[SharedPart, ...]
    """The containers that the latest workers read from shared memory, each with its `path` and number of `items`."""
    waiting_share: float
    """The part of each epoch's time, from 0 to 1, that the consumer spent in `iter()` and `next()`."""


def measure(history: LoaderHistory, prefetchers: "Sequence[Prefetcher]") -> LoaderStats:
    total = usage.footprint(os.getpid()) if segment.SUPPORTED else usage.Footprint({}, 0, 0)
    pids = [process.pid for one in prefetchers for process in one.workers.processes()]
    workers = min(sum(map(usage.private_bytes, pids)), total.total - total.shared)
    waiting = sum(task.size for one in prefetchers for task in one.epoch.pending)
    leased, idle = (sum(one.workers.block_bytes()[part] for one in prefetchers) for part in (0, 1))
    return LoaderStats(
        footprint=total.total,
        main_bytes=total.total - total.shared - workers,
        worker_bytes=workers,
        shared_bytes=total.shared,
        packed_bytes=sum(one.workers.packed_bytes() for one in prefetchers),
        prefetched_bytes=waiting + idle,
        held_bytes=max(leased - waiting, 0),
        workers=len(pids),
        batches=history.batches,
        replacements=history.replacements + history.crashes,
        crashes=history.crashes,
        shared=history.shared,
        waiting_share=history.waited / history.elapsed if history.elapsed else 0.0,
    )
