"""Measuring what a loader's worker processes add to the job's memory, in under a hundredth of the epochs' time.

The kernel takes 10 to 20 ms for each GiB of each process to count copied pages, which is more than a short epoch can
spare. So a *look* samples them, as finely as the time that has been earned allows, and they get rarer with time.

A look must hold few lists and tuples at a time. Hundreds could set off a full collection, which copies pages.
"""

import math
import os
import time
from collections.abc import Callable
from typing import NamedTuple

from flatload.loader.budget.controller import MemoryController
from flatload.loader.settings import LoaderSettings
from flatload.loader.stats import Statistics
from flatload.memory.pages import InheritedPages
from flatload.memory.usage import anonymous_bytes, shows_sharing, stat_fields
from flatload.sharing.report import Reading
from flatload.sharing.source import DatasetSource

_SHARE = 0.009
_FIRST_LOOK_SECONDS = 1.0
# A look reads one run of pages in this many. At the coarsest, a job of 1 GiB gets its figure to about 15 MiB.
_FINEST, _COARSEST = 15, 255
_DOUBT = 0.7 * (1 << 20)  # Times the root of the strides' sum, it is twice a total's standard error, as measured.
_AMPLE_SECONDS = 0.05
_OTHER_READS = 400  # All that a look does after its reads takes as long as this many.
_FOR_ATTRIBUTES = 0.2  # Reads, as a share of those for the total.
_WARNING_SECONDS = 4.0  # Giving pages back begins only once the workers have each copied a good part.


class Group(NamedTuple):
    """What an executor knows of its workers."""

    pids: list[int]
    fork_server: int | None
    filling: int
    """How many batches have blocks, but haven't been received."""
    leased: int
    idle: int


class _Pace:
    """Its times are on the clock of the loader's epochs."""

    due = preparing = 0.0
    read_seconds = 2.5e-6
    runs = 8192
    """How many runs of pages the latest workers inherited. Importing torch maps at least this many."""


class PeakMeter:
    """For one group of workers. It does nothing as they start, and all its readings are the kernel's."""

    def __init__(self, settings: LoaderSettings, source: DatasetSource, controller: MemoryController) -> None:
        self._lasting, self._source, self._controller, self._pid = settings.lasting, source, controller, os.getpid()
        self._statistics, self._pace = self._lasting.of(Statistics), self._lasting.of(_Pace)
        self._settled = self._statistics.elapsed + _FIRST_LOOK_SECONDS
        self._next_tick = self._statistics.elapsed + _FIRST_LOOK_SECONDS / 50
        self._inherited: InheritedPages | None = None
        self._batches, self._last, self._copying_since = 0, Reading(), math.inf

    def tick(self, get_group: Callable[[], Group]) -> None:
        """Call it for each batch. Blocks come and go, so they are counted far more often than pages are."""
        if (now := self._statistics.elapsed) < self._next_tick:
            return
        started, reading = time.thread_time(), None
        self._count_batches(group := get_group())
        self._next_tick = now + min(1000 * (time.thread_time() - started), 1)
        if now >= max(self._settled, self._pace.due):
            # Half of the time that has been earned is kept for the last look.
            reading = self._look(group, self._earned() / 2)
            # Memory that is on the move may pass through a peak, as it does just before workers give pages back.
            is_moving = not reading or abs(reading.workers - self._last.workers) > reading.total / 32 + reading.doubt
            self._pace.due = now + min(now / (8 if is_moving else 2), max(30, 1000 * (time.thread_time() - started)))
        warning = reading and self._source.warning(reading)
        self._statistics.measuring += time.thread_time() - started
        if reading:
            is_stuck = warning and reading.sharing <= self._last.sharing  # A mirror that grows may yet take over.
            self._last, self._copying_since = reading, min(self._copying_since, now) if is_stuck else math.inf
        if warning and now - self._copying_since > _WARNING_SECONDS * self._source.may_give_back:
            self._lasting.warn_once("copying", warning)

    def close(self, get_group: Callable[[], Group]) -> None:
        """Copies mostly grow until the workers end, so a group that wasn't brief always gets a last look."""
        now, started = self._statistics.elapsed, time.thread_time()
        if now >= min(self._settled, self._pace.due) and self._pid == os.getpid():
            if self._look(get_group(), self._earned()):
                self._pace.due = now + min(now / 2, 30)
            self._statistics.measuring += time.thread_time() - started

    def look_as_asked(self, group: Group) -> None:
        if self._prepare(group):
            self._read(group, time.thread_time() + _AMPLE_SECONDS)

    def _earned(self) -> float:
        return _SHARE * self._statistics.elapsed - self._statistics.measuring

    def _look(self, group: Group, seconds: float) -> Reading | None:
        """None if even the coarsest look would take longer."""
        started, processes = time.thread_time(), len(group.pids) + 1
        # Without the margin, brief groups could spend all that is earned on preparing.
        margin = 0 if group.fork_server and self._inherited else 2 * self._pace.preparing
        if self._stride(processes, started + seconds - margin) > _COARSEST:
            return None
        # Once that has been paid for, a rougher figure is better than none.
        if not self._prepare(group) or self._stride(processes, started + seconds) > 2 * _COARSEST:
            return None
        return self._read(group, started + min(seconds, _AMPLE_SECONDS))

    def _count_batches(self, group: Group) -> None:
        # Those that the training loop collects would be there without workers too.
        batch, most = self._controller.batch, self._controller.depth + 2
        self._batches = max(self._batches, min(group.leased + group.filling * batch, most * batch) + group.idle)

    def _stride(self, processes: int, deadline: float) -> float:
        """The finest at which these many can be read in time. Each run is read in two processes."""
        reads = (deadline - time.thread_time()) / self._pace.read_seconds - _OTHER_READS
        return 2 * self._pace.runs * processes * (1 + _FOR_ATTRIBUTES) / reads if reads > 0 else math.inf

    def _prepare(self, group: Group) -> bool:
        """Find the process to compare the workers with, if they were forked. False if there is nothing to measure."""
        if not group.pids or not shows_sharing():
            return False
        origin = group.fork_server or int((stat_fields(group.pids[0]) or ["", "0"])[1])
        if origin == self._pid and not self._source.forked:
            self._inherited = None
        elif origin == self._pid or self._inherited is None or self._inherited.pid != origin:
            started, self._inherited = time.thread_time(), InheritedPages(origin)
            self._pace.preparing = time.thread_time() - started
        self._pace.runs = self._inherited.runs if self._inherited else 0
        return True

    def _read(self, group: Group, deadline: float) -> Reading | None:
        """None if a process has gone."""
        source, controller, inherited, count = self._source, self._controller, self._inherited, len(group.pids)
        pids = [*group.pids, self._pid] if source.forked else group.pids
        copies, reads, strides = list[int](), 0, 0
        while inherited and (turn := len(copies)) < len(pids):
            # If reads turn out slow, the rest are fewer. An odd stride matches no allocator's.
            stride = math.ceil(min(max(self._stride(len(pids) - turn, deadline), _FINEST), 2 * _COARSEST)) | 1
            started = time.thread_time()
            # Workers copy much the same pages, so each is asked about others.
            witness = pids[0] if pids[turn] == inherited.pid else None  # After brief epochs there is no fork server.
            if (lost := inherited.lost(pids[turn], stride, stride * turn // len(pids), witness)) is None:
                return None
            copies.append(lost)
            strides += stride
            reads += (made := 2 * inherited.runs // stride + 1)
            self._pace.read_seconds = (time.thread_time() - started) / made
        sizes = list(map(anonymous_bytes, group.pids))
        common = anonymous_bytes(inherited.pid) if inherited else 0
        if not all(sizes):
            return None
        # A worker's anonymous memory rises with what it allocates, and stays level as it copies.
        workers = max(sum(sizes) - count * common + sum(copies[:count]), 0) + (0 if source.forked else common)
        self._count_batches(group)
        reading = Reading(
            workers=workers,
            main=sum(copies[count:]),
            sharing=source.own_bytes(),
            batches=self._batches,
            processes=count,
            doubt=int(_DOUBT * math.sqrt(strides)),
            interpreters=0 if source.forked else controller.baselines() + common,
            copied=source.copied(group.pids, int(reads * _FOR_ATTRIBUTES), workers),
            trainer=anonymous_bytes(self._pid),
        )
        # Otherwise the peak would be whichever coarse look had erred the most.
        self._statistics.peak = max(self._statistics.peak or reading, reading, key=lambda one: one.least_total)
        return reading
