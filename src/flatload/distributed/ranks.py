"""This process's place in a distributed job, from torch.distributed or from its launcher's variables."""

import functools
import os
import re
from typing import NamedTuple

import torch
import torch.distributed as dist

from flatload.memory.usage import stat_fields

_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # SLURM numbers its batch, external and interactive steps from here.
# The variables that hold the rank, the number of ranks, and the number of those on this machine.
_TORCHRUN = "RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"
OPEN_MPI = "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"
MPICH = "PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS"


class SlurmStep(NamedTuple):
    name: str
    rank: int
    size: int
    local_size: int


def number(*names: str) -> int | None:
    """Return the first of these environment variables that holds a number."""
    values = (os.environ.get(name, "") for name in names)
    return next((int(value) for value in values if value.isascii() and value.isdigit()), None)


@functools.cache
def _is_under_a_terminal() -> bool:
    """Whether this process or an ancestor has a controlling terminal."""
    pid = os.getpid()
    while fields := stat_fields(pid):
        if fields[4] != "0":
            return True
        pid = int(fields[1])
    return False


def slurm_step() -> SlurmStep | None:
    """Return the step of `srun` that this process is a task of. A batch script or an interactive shell is in none."""
    step, per_node = number("SLURM_STEP_ID", "SLURM_STEPID"), os.environ.get("SLURM_STEP_TASKS_PER_NODE", "")
    if (step is None and not per_node) or (step or 0) >= _FIRST_SPECIAL_STEP:
        return None
    name = f"{number('SLURM_JOB_ID', 'SLURM_JOBID')}.{step}.{number('SLURM_RESTART_COUNT')}"
    # A step that is started from an interactive one inherits the variable, but has no terminal.
    if "SLURM_PTY_PORT" in os.environ and _is_under_a_terminal():
        return SlurmStep(name, 0, 1, 1)
    # "2(x3),1" means two tasks on each of three nodes, and one on the fourth.
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", per_node)
    counts = [int(tasks) for tasks, nodes in groups for _ in range(int(nodes or 1))]
    size, node = number("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS") or sum(counts) or 1, number("SLURM_NODEID") or 0
    local_size = counts[node] if node < len(counts) else number("SLURM_NTASKS_PER_NODE") or size
    return SlurmStep(name, number("SLURM_PROCID") or 0, size, local_size)


def has_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def rank() -> int:
    """The rank in torch.distributed's group, which is what checkpoints are kept by."""
    return dist.get_rank() if has_group() else 0


def place() -> tuple[int, int]:
    """Return the rank and the number of ranks. The innermost launcher decides, until there is a process group."""
    if has_group():
        return dist.get_rank(), dist.get_world_size()
    found = [(number(names[0]), number(names[1])) for names in (_TORCHRUN, OPEN_MPI, MPICH)]
    found += [(step.rank, step.size)] if (step := slurm_step()) else []
    return next(((rank, size) for rank, size in found if rank is not None and size and rank < size), (0, 1))


def launched_here() -> int | None:
    """Return the number of ranks on this machine, if a launcher gives it."""
    if size := number(_TORCHRUN[2], OPEN_MPI[2], MPICH[2]):
        return size
    # A step's only task may start the ranks itself.
    return step.local_size if (step := slurm_step()) and step.local_size > 1 else None


def local_ranks() -> int:
    """Count the ranks on this machine. If no launcher says, assume one per GPU, or all ranks if there is no GPU."""
    if size := launched_here():
        return size
    size = max(place()[1], number("WORLD_SIZE") or 1)  # A trainer's own launcher may set no RANK.
    if size == 1 or (not has_group() and (step := slurm_step()) and size == step.size):
        return 1
    return min(size, torch.cuda.device_count() or -(-size // (number("SLURM_STEP_NUM_NODES") or 1)))
