"""This process's place in a distributed job, and the number of workers that follows from it."""

import os

import torch
import torch.distributed as dist

from flatload.memory.limits import usable_cores

_LOCAL_SIZE_VARIABLES = ("LOCAL_WORLD_SIZE", "SLURM_NTASKS_PER_NODE", "OMPI_COMM_WORLD_LOCAL_SIZE")
_MOST_WORKERS = 16
_BUDGET_PER_WORKER = 256 * 1024 * 1024  # A spawned worker's own copy of torch, or a forked one with large batches.


class ChosenCount(int):
    """A `num_workers` that was "auto". Frameworks see an int, and it survives their rebuilding of the loader."""


def _distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def rank() -> int:
    return dist.get_rank() if _distributed() else 0


def world_size() -> int:
    return dist.get_world_size() if _distributed() else 1


def local_ranks() -> int:
    """The ranks on this machine. If no launcher says, assume one for each GPU, or all of them."""
    for name in _LOCAL_SIZE_VARIABLES:
        if os.environ.get(name, "").isdigit():
            return max(int(os.environ[name]), 1)
    return min(world_size(), torch.cuda.device_count() or world_size()) if world_size() > 1 else 1


def choose_workers(budget: int | None) -> ChosenCount:
    cores = usable_cores() // local_ranks()
    # The training loop gets a core of its own once there are enough.
    workers = min(cores - (cores > 4), _MOST_WORKERS)
    if budget is not None:
        workers = min(workers, budget // _BUDGET_PER_WORKER)
    return ChosenCount(max(workers, 1))
