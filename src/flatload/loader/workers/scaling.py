"""Deciding how many workers a pool runs: as many as were asked for or are of use, and as fit in memory."""

import math
import time
from collections.abc import Sequence

from flatload.loader.budget.controller import MemoryController
from flatload.loader.budget.worker_count import WorkerLoad, adjust_workers, worker_cores
from flatload.loader.history import LoaderHistory
from flatload.loader.settings import LoaderSettings
from flatload.loader.workers.protocol import BUSY, DOING, STARTED
from flatload.loader.workers.slots import WorkerSlot
from flatload.memory.usage import kernel_text

_MEMORY_SECONDS = 0.02
_LOAD_SECONDS = 0.5
_LEAST_BATCHES = 2  # For each worker, in a stretch that is measured.
# A worker is added only with memory to spare, or it would soon be dropped again.
_MARGIN = 0.9


class WorkerScaler:
    def __init__(self, settings: LoaderSettings, controller: MemoryController, history: LoaderHistory) -> None:
        self._settings, self._controller, self._history = settings, controller, history
        self._useful = (settings.is_auto and history.useful_workers) or settings.num_workers
        self._cores = worker_cores() if settings.is_auto else 0
        self._next_look = 0.0
        self._mark: tuple[float, int, list[int], WorkerLoad] | None = None
        """The time, the batches so far, the workers' pids and their totals, as the present stretch began."""

    def first_count(self) -> int:
        """Under an explicit budget, one worker has to show what a worker costs before others start."""
        if self._settings.options.budget_bytes() is None:
            return self._useful
        return min(self._history.fitting_workers, self._useful)

    def reset(self) -> None:
        self._mark = None

    def count(self, slots: Sequence[WorkerSlot], workers: int, waited: float) -> int:
        """Return the number of workers to run from now on. `waited` is the consumer's total so far."""
        if (now := time.monotonic()) < self._next_look:
            return workers
        self._next_look = now + _MEMORY_SECONDS
        if self._settings.is_auto and (load := self._measure(slots, now, waited)):
            self._useful = self._history.useful_workers = adjust_workers(workers, load, self._cores)
        if (fit := self._controller.workers_that_fit()) is None:
            return workers
        if fit < math.inf:
            fit = self._history.fitting_workers = max(
                int(fit) if fit < workers else max(int(fit * _MARGIN), workers), 1
            )
        return int(min(self._useful, fit))

    def _measure(self, slots: Sequence[WorkerSlot], now: float, waited: float) -> WorkerLoad | None:
        pids, batches = [slot.handle.process.pid for slot in slots], self._history.batches
        mark = self._mark if self._mark and self._mark[2] == pids else None
        if any(slot.attempts for slot in slots):  # Waiting for a worker to start says nothing of its speed.
            return None
        if mark and (now - mark[0] < _LOAD_SECONDS or batches - mark[1] < _LEAST_BATCHES * len(slots)):
            return None
        busy = sum(map(_busy_seconds, slots))
        totals = WorkerLoad(waited, busy, sum(map(_computing_seconds, slots)))
        self._mark = now, batches, pids, totals
        if mark is None:
            return None
        changes = (value - getattr(mark[3], name) for name, value in vars(totals).items())
        return WorkerLoad(*(change / (now - mark[0]) for change in changes))


def _busy_seconds(slot: WorkerSlot) -> float:
    status = slot.handle.status
    return (status[BUSY] + (time.monotonic_ns() - status[STARTED] if status[DOING] > 0 else 0)) / 1e9


def _computing_seconds(slot: WorkerSlot) -> float:
    """The time on a core and in the queue for one. Where the kernel doesn't say, all busy time is taken to be that."""
    fields = kernel_text(slot.handle.process.pid, "schedstat").split()[:2]
    return sum(map(int, fields)) / 1e9 or _busy_seconds(slot)
