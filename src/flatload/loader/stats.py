"""What `DataLoader.stats()` returns."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from flatload._stable import allow_first_path, stable
from flatload.loader.budget.policy import PINNED_BATCHES
from flatload.loader.history import LoaderHistory
from flatload.loader.tasks import SampleError
from flatload.memory import segment, usage
from flatload.sharing.source import SharedPart

if TYPE_CHECKING:
    from flatload.loader.prefetcher import Prefetcher


@stable
@dataclass(frozen=True)
class LoaderStats:
    """The result of `DataLoader.stats()`. Sizes are current, in bytes. Counts and times cover the loader's life.

    Attributes:
        footprint: The memory of this process and all its descendants: the sum of the next three fields.
        main_bytes: All anonymous memory but `worker_bytes`, including what forked workers share with this process.
        worker_bytes: The private memory of this loader's workers.
        shared_bytes: All shared memory: the next three fields, plus containers, caches and other loaders' batches.
        packed_bytes: The data that automatic sharing has packed for the current workers.
        prefetched_bytes: Batches that have arrived but not been delivered, and idle blocks kept for reuse.
        held_bytes: Delivered batches that you still hold, in the current workers' blocks.
        workers: The number of running worker processes.
        batches: The number of batches delivered.
        replacements: The number of workers that were replaced, because they grew, died or were stuck.
        crashes: The number of those workers that died or were stuck.
        shared: The containers that the latest workers read from shared memory, each with its `path` and `items`.
        waiting_share: The fraction of the epochs' time, from 0 to 1, that was spent in `iter()` and `next()`.
        errors: The samples that `on_error` has skipped or replaced, once each, with their `index` and `message`.
        pinned_bytes: An estimate of what `pin_memory` has made torch's pinned allocator hold, which it never frees.

    Example:
        >>> stats = flatload.DataLoader(range(4)).stats()
        >>> stats.footprint == stats.main_bytes + stats.worker_bytes + stats.shared_bytes
        True
    """

    footprint: int
    main_bytes: int
    worker_bytes: int
    shared_bytes: int
    packed_bytes: int
    prefetched_bytes: int
    held_bytes: int
    workers: int
    batches: int
    replacements: int
    crashes: int
    shared: tuple[SharedPart, ...]
    waiting_share: float
    errors: tuple[SampleError, ...] = ()
    pinned_bytes: int = 0


def measure(history: LoaderHistory, prefetchers: "Sequence[Prefetcher]") -> LoaderStats:
    total = usage.footprint(os.getpid()) if segment.SUPPORTED else usage.Footprint({}, 0, 0)
    pids = [process.pid for one in prefetchers for process in one.workers.processes()]
    own = map(usage.private_bytes, pids) if usage.shows_sharing() else (total.anonymous.get(pid, 0) for pid in pids)
    workers = min(sum(own), total.total - total.shared)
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
        errors=tuple(history.errors.values()),
        pinned_bytes=(PINNED_BATCHES + 1) * history.pinned_batch,  # With the one that the consumer has.
    )


allow_first_path(LoaderStats, "flatload.loader.stats")
