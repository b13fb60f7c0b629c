"""Deciding how many workers a pool runs: as many as were asked for or are of use, and as fit in memory."""

import math
import time

from flatload.loader.budget.controller import MemoryController
from flatload.loader.budget.worker_count import WorkerLoad, adjust_workers, worker_cores
from flatload.loader.settings import LoaderSettings
from flatload.memory.usage import kernel_text

_MEMORY_SECONDS = 0.02
_LOAD_SECONDS = 0.5
_LEAST_BATCHES = 2  # For each worker, in a stretch that is measured.
# A worker is added only with memory to spare, or it would soon be dropped again.
_MARGIN = 0.9


class _Counts:
    useful = 0
    """How many workers "auto" last wanted."""
    fitting = 1
    """How many last fitted in the budget."""


class WorkerScaler:
    def __init__(self, settings: LoaderSettings, controller: MemoryController) -> None:
        self._settings, self._controller, self._last = settings, controller, settings.lasting.of(_Counts)
        self._useful = (settings.is_auto and self._last.useful) or settings.num_workers
        self._cores = worker_cores() if settings.is_auto else 0
        self._next_look = 0.0
        self._mark: tuple[float, int, list[int], WorkerLoad] | None = None
        """The time, the batches so far, the workers' pids and their totals, as the present stretch began."""

    def first_count(self) -> int:
        """Under an explicit budget, one worker has to show what a worker costs before others start."""
        return self._useful if self._settings.options.budget_bytes() is None else min(self._last.fitting, self._useful)

    def reset(self) -> None:
        self._mark = None

    def is_due(self) -> bool:
        return time.monotonic() >= self._next_look

    def count(self, workers: int, busy: dict[int, float], batches: int, waited: float) -> int:
        """Return the number of workers to run from now on. The other arguments are totals so far.

        Args:
            busy: The seconds that each worker has spent on batches, by pid. It is empty if they aren't to be measured.
            waited: The seconds that the consumer has waited.
        """
        self._next_look = (now := time.monotonic()) + _MEMORY_SECONDS
        if self._settings.is_auto and busy and (load := self._measure(now, busy, batches, waited)):
            self._useful = self._last.useful = adjust_workers(workers, load, self._cores)
        if (fit := self._controller.workers_that_fit()) is None:
            return workers
        if fit < math.inf:
            fit = self._last.fitting = max(int(fit) if fit < workers else max(int(fit * _MARGIN), workers), 1)
        return int(min(self._useful, fit))

    def _measure(self, now: float, busy: dict[int, float], batches: int, waited: float) -> WorkerLoad | None:
        mark = self._mark if self._mark and self._mark[2] == list(busy) else None
        if mark and (now - mark[0] < _LOAD_SECONDS or batches - mark[1] < _LEAST_BATCHES * len(busy)):
            return None
        # Where the kernel doesn't say, all busy time is taken to be computing.
        totals = WorkerLoad(waited, sum(busy.values()), sum(_computing_seconds(pid) or busy[pid] for pid in busy))
        self._mark = now, batches, list(busy), totals
        if mark is None:
            return None
        changes = (value - getattr(mark[3], name) for name, value in vars(totals).items())
        return WorkerLoad(*(change / (now - mark[0]) for change in changes))


def _computing_seconds(pid: int) -> float:
    """The time on a core and in the queue for one."""
    return sum(map(int, kernel_text(pid, "schedstat").split()[:2])) / 1e9
