"""Choosing the number of workers for `num_workers="auto"`: at first, and under sample seeding as they run."""

import os
from dataclasses import dataclass

from flatload.distributed.cores import rank_cores
from flatload.distributed.ranks import local_ranks
from flatload.loader.settings import AutoWorkerCount
from flatload.memory.limits import headroom
from flatload.memory.usage import anonymous_bytes

MOST_WORKERS = 16
_BUDGET_PER_WORKER = 256 * 1024 * 1024  # Enough for large batches.
_LARGEST_INTERPRETER = 512 * 1024 * 1024


def worker_cores() -> int:
    cores = rank_cores()
    # The training loop gets a core of its own once there are enough.
    return max(cores - (cores > 4), 1)


def choose_workers(budget: int | None, *, forked: bool) -> AutoWorkerCount:
    workers, each = min(worker_cores(), MOST_WORKERS), _BUDGET_PER_WORKER
    if not forked:  # It imports all that this process has, and perhaps less than this process holds by now.
        each += min(anonymous_bytes(os.getpid()), _LARGEST_INTERPRETER)
        workers = min(workers, headroom().available // local_ranks() // each)
    if budget is not None:
        workers = min(workers, budget // each)
    return AutoWorkerCount(max(workers, 1))


@dataclass(frozen=True)
class WorkerLoad:
    """How a stretch of time was spent. Each figure is a multiple of its length."""

    waiting: float
    """The consumer, waiting for a batch."""
    busy: float
    """All workers together, making batches."""
    computing: float
    """All workers together, running or waiting for a core."""


def adjust_workers(workers: int, load: WorkerLoad, cores: int) -> int:
    """Add workers while the consumer waits and they would get a core. Drop one if the rest would have time to spare."""
    if load.waiting > 0.05 and load.busy > 0.7 * workers:
        # Workers that mostly wait, for a network or a disk, can outnumber the cores.
        room = round(cores * load.busy / max(load.computing, 0.01))
        return max(workers, min(2 * workers, room, MOST_WORKERS))
    return workers - (load.waiting < 0.02 and load.busy < 0.6 * (workers - 1))
