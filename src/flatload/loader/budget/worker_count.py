"""Choosing the number of workers for `num_workers="auto"`."""

from flatload._stable import stable
from flatload.distributed.ranks import local_ranks
from flatload.memory.limits import usable_cores

_MOST_WORKERS = 16
_BUDGET_PER_WORKER = 256 * 1024 * 1024  # A spawned worker's own copy of torch, or a forked one with large batches.


@stable
class AutoWorkerCount(int):
    """A `num_workers` that was "auto". Frameworks see an int, and it survives their rebuilding of the loader."""


def choose_workers(budget: int | None) -> AutoWorkerCount:
    cores = usable_cores() // local_ranks()
    # The training loop gets a core of its own once there are enough.
    workers = min(cores - (cores > 4), _MOST_WORKERS)
    if budget is not None:
        workers = min(workers, budget // _BUDGET_PER_WORKER)
    return AutoWorkerCount(max(workers, 1))
