"""Choosing the number of workers for `num_workers="auto"`."""

from flatload._stable import stable
from flatload.distributed.ranks import local_ranks
from flatload.memory.limits import usable_cores

_MOST_WORKERS = 16
_BUDGET_PER_WORKER = 256 * 1024 * 1024  # Enough for a spawned worker's torch, or a forked one's large batches.


@stable
class AutoWorkerCount(int):
    """A `num_workers` chosen by "auto". As an int subclass, it survives a framework's rebuilding of the loader."""


def choose_workers(budget: int | None) -> AutoWorkerCount:
    cores = usable_cores() // local_ranks()
    # The training loop gets a core of its own once there are enough.
    workers = min(cores - (cores > 4), _MOST_WORKERS)
    if budget is not None:
        workers = min(workers, budget // _BUDGET_PER_WORKER)
    return AutoWorkerCount(max(workers, 1))
