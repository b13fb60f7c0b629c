"""In a worker process: measuring its private memory, and telling when it will pass its limit."""

from collections.abc import Callable
from typing import NamedTuple

from flatload.memory import heap
from flatload.memory.meter import PrivateMemoryMeter

_REPORT_SECONDS = 0.05


class Growth(NamedTuple):
    memory: int | None = None
    """None if it wasn't measured after this batch."""
    is_over: bool = False
    """The next batch would pass the limit."""
    is_near: bool = False
    """One of the next few would."""


_UNMEASURED = Growth()


class GrowthGuard:
    def __init__(self, *, forked: bool) -> None:
        self._meter = PrivateMemoryMeter(forked=forked)
        self._limit: float | None = None
        self._peak = 0
        self._last_peak: int | None = None
        self._next_report = 0.0

    def begin_batch(self, limit: float | None) -> None:
        self._limit, self._peak = limit, 0

    def note_peak(self) -> None:
        """Call it when the batch takes the most: with its samples, and once it is collated."""
        if self._limit is not None:
            if self._last_peak is None or self._would_outgrow(memory := self._meter.measure(self._limit)):
                heap.trim()  # Freed memory that the allocator holds is no reason to refuse a budget or end a worker.
                memory = self._meter.exact()
            self._peak = max(self._peak, memory)
        elif self._last_peak is None:
            self._peak = max(self._peak, self._meter.estimate())

    def _would_outgrow(self, memory: int, batches: int = 1) -> bool:
        """Whether more batches would pass the limit. Never for a first batch, where a replacement is no better."""
        if self._limit is None or self._last_peak is None:
            return False
        return memory + batches * max(memory - self._last_peak, 0) > self._limit

    def end_batch(self, now: float, scratch_bytes: Callable[[], int]) -> Growth:
        if not self._peak and now < self._next_report:
            return _UNMEASURED
        memory = (self._peak or self._meter.estimate()) + scratch_bytes()
        growth = Growth(memory, self._would_outgrow(memory), self._would_outgrow(memory, 3))
        self._last_peak, self._next_report = memory, now + _REPORT_SECONDS
        return growth
