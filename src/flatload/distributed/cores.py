"""A rank's share of the machine's cores. A launcher may have bound it to its share already."""

import os

from flatload._signals import suppress
from flatload.distributed import job, ranks
from flatload.memory.limits import affinity, core_quota
from flatload.memory.segment import SUPPORTED


def rank_cores() -> int:
    local, mine = ranks.local_ranks(), affinity()
    pool = len(mine)
    if (step := ranks.slurm_step()) and step.local_size > 1 and not ranks.number(ranks.OPEN_MPI[2], ranks.MPICH[2]):
        pool = _task_cores(mine, step.local_size) * step.local_size
    elif local > 1 and SUPPORTED and (current := job.current()) and current.launcher:
        with suppress(OSError):
            pool = max(pool, len(os.sched_getaffinity(current.launcher)))
    return max(min(len(mine), min(pool, core_quota()) // local), 1)


def _task_cores(mine: set[int], tasks: int) -> int:
    if asked := ranks.number("SLURM_CPUS_PER_TASK"):
        return min(asked, len(mine))
    if os.environ.get("SLURM_CPU_BIND_TYPE", "none").rstrip(":") in ("", "none"):
        return len(mine) // tasks
    # Tasks that are bound to one socket have the same mask.
    mask, masks = f"{sum(1 << core for core in mine):x}", os.environ.get("SLURM_CPU_BIND_LIST", "").lower().split(",")
    return len(mine) // max(sum(one.removeprefix("0x").lstrip("0") == mask for one in masks), 1)
