"""This process's place in a distributed job."""

import os

import torch
import torch.distributed as dist

_LOCAL_SIZE_VARIABLES = ("LOCAL_WORLD_SIZE", "SLURM_NTASKS_PER_NODE", "OMPI_COMM_WORLD_LOCAL_SIZE")


def _distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def rank() -> int:
    return dist.get_rank() if _distributed() else 0


def world_size() -> int:
    return dist.get_world_size() if _distributed() else 1


def local_ranks() -> int:
    """Count the ranks on this machine. If no launcher says, assume one per GPU, or all ranks if there is no GPU."""
    for name in _LOCAL_SIZE_VARIABLES:
        if os.environ.get(name, "").isdigit():
            return max(int(os.environ[name]), 1)
    return min(world_size(), torch.cuda.device_count() or world_size()) if world_size() > 1 else 1
