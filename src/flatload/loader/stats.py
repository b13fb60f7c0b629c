"""What `DataLoader.stats()` returns."""

import os
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import NamedTuple

from flatload._stable import allow_first_path, stable
from flatload.loader.tasks import SampleError
from flatload.memory import segment, usage
from flatload.memory.sizes import format_size
from flatload.sharing.report import Reading, SharingReport, judged
from flatload.sharing.source import SharedPart

_MOST_SHOWN = 3


@stable
@dataclass(frozen=True, repr=False)
class LoaderStats:
    """The result of `DataLoader.stats()`. Sizes are in bytes. Peaks, counts and times cover the loader's life.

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
        measured: Whether worker processes have been measured. Until then the peaks are 0.
        peak_added_bytes: The most memory that this loader's workers have added: the sum of the next four fields.
        peak_worker_bytes: The workers' private memory at that time, both allocated and copied.
        peak_main_copy_bytes: The pages that this process had copied or freed, whose originals the workers kept.
        peak_sharing_bytes: What automatic sharing took: its index, mirrors and packed data.
        peak_batch_bytes: The batches that were under way, and idle blocks.
        measuring_share: The fraction of the epochs' time that the loader spent measuring those.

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
    measured: bool = False
    peak_added_bytes: int = 0
    peak_worker_bytes: int = 0
    peak_main_copy_bytes: int = 0
    peak_sharing_bytes: int = 0
    peak_batch_bytes: int = 0
    measuring_share: float = 0.0

    def __repr__(self) -> str:
        def shown(name: str) -> str:
            value = getattr(self, name)
            if name.endswith(("footprint", "_bytes")):
                return format_size(value)
            if type(value) is tuple and len(value) > _MOST_SHOWN:
                return f"{repr(value[:_MOST_SHOWN])[:-1]}, and {len(value) - _MOST_SHOWN:,} more)"
            return f"{value:.1%}" if name.endswith("_share") else repr(value)

        return "LoaderStats(\n" + "".join(f"    {one.name}={shown(one.name)},\n" for one in fields(self)) + ")"


class Usage(NamedTuple):
    """What one pipeline has now. The sizes are in bytes."""

    pids: list[int]
    undelivered: int
    packed: int
    leased: int
    idle: int


@dataclass
class Statistics:
    """A loader's counters. They are only reported, and steer nothing."""

    batches: int = 0
    recycled: int = 0
    crashes: int = 0
    waited: float = 0.0
    elapsed: float = 0.0
    """The total seconds from each `iter()` to that epoch's end, or until the program leaves it."""
    pinned_bytes: int = 0
    errors: dict[str, SampleError] = field(default_factory=dict)
    """By their index as text."""
    shared: tuple[SharedPart, ...] = ()
    sharing: SharingReport | None = None
    """How the latest worker processes got the dataset."""
    peak: Reading | None = None
    measuring: float = 0.0

    def explain(self) -> SharingReport | None:
        """The report on the workers so far, if there have been any. It measures nothing."""
        return self.sharing and judged(self.sharing, self.peak)

    def report(self, usages: Sequence[Usage]) -> LoaderStats:
        total = usage.footprint(os.getpid()) if segment.SUPPORTED else usage.Footprint({}, 0, 0)
        pids, undelivered = [pid for one in usages for pid in one.pids], sum(one.undelivered for one in usages)
        own = (usage.private_bytes(pid) if usage.shows_sharing() else total.anonymous.get(pid, 0) for pid in pids)
        workers = min(sum(own), total.total - total.shared)
        peak = self.peak or Reading()
        return LoaderStats(
            footprint=total.total,
            main_bytes=total.total - total.shared - workers,
            worker_bytes=workers,
            shared_bytes=total.shared,
            packed_bytes=sum(one.packed for one in usages),
            prefetched_bytes=undelivered + sum(one.idle for one in usages),
            held_bytes=max(sum(one.leased for one in usages) - undelivered, 0),
            workers=len(pids),
            batches=self.batches,
            replacements=self.recycled + self.crashes,
            crashes=self.crashes,
            shared=self.shared,
            waiting_share=self.waited / self.elapsed if self.elapsed else 0.0,
            errors=tuple(self.errors.values()),
            pinned_bytes=self.pinned_bytes,
            measured=self.peak is not None,
            peak_added_bytes=peak.total,
            peak_worker_bytes=peak.workers,
            peak_main_copy_bytes=peak.main,
            peak_sharing_bytes=peak.sharing,
            peak_batch_bytes=peak.batches,
            measuring_share=self.measuring / self.elapsed if self.elapsed else 0.0,
        )


class EpochClock:
    """Adds one iterator's times to the statistics."""

    def __init__(self, statistics: Statistics) -> None:
        self._statistics = statistics
        self._counted_until: float | None = None

    def waited_since(self, started: float) -> None:
        now = time.monotonic()
        self._statistics.waited += now - started
        self._statistics.elapsed += now - (self._counted_until or started)
        self._counted_until = now

    def stop(self) -> None:
        """Count the time since the latest batch. A loop that breaks off has still trained on that one."""
        if self._counted_until:
            self._statistics.elapsed += time.monotonic() - self._counted_until
        self._counted_until = None


allow_first_path(LoaderStats, "flatload.loader.stats")
