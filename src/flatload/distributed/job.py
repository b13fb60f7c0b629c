"""Recognising the job that this process is a rank of, from how it was launched. docs/ranks.md has the rules."""

import multiprocessing
import os
import re
import sys
from dataclasses import dataclass, field

from flatload import _launchers, _torch
from flatload.distributed import ranks
from flatload.memory.usage import kernel_text, process_tree, stat_fields


@dataclass(frozen=True)
class DistributedJob:
    key: str
    """An id that is the same in all of the job's ranks on this machine, and in no other process."""
    launcher: int | None = None
    """The pid of the ranks' parent, if that process waits for them all."""
    certain: bool = True
    """False if this process may turn out to be the only rank."""
    size: int | None = field(default_factory=ranks.launched_here)
    """The number of ranks on this machine, if their launcher gives it."""


def current() -> DistributedJob | None:
    """Return this process's job, or None if no other process can be a rank of it."""
    environ, step = os.environ, ranks.slurm_step()
    if named := environ.get("FLATLOAD_JOB"):
        # A name that a batch script made from SLURM's variables is the same in each of its steps.
        return DistributedJob(f"named {named} {step and step.name}")
    if launched := _torch.launched_as():
        index, number = launched
        parent = multiprocessing.parent_process()
        assert parent is not None and parent.pid is not None
        # The processes of one launch have consecutive numbers, unless threads start them.
        first = None if environ.get("TORCH_MP_PARALLEL_START", "0") == "1" else number - index
        size = _torch.forked_together() or ranks.launched_here()
        return DistributedJob(f"processes {identity(parent.pid)} {first}", os.getppid(), size=size)
    if "TORCHELASTIC_RUN_ID" in environ:
        agent = _launcher("TORCHELASTIC_RUN_ID", "LOCAL_RANK")
        return DistributedJob(f"torchrun {identity(agent)} {environ.get('TORCHELASTIC_RESTART_COUNT')}", agent)
    if job := _recognised(_launchers.before_schedulers):
        return job
    for rank, _, local_size in (ranks.OPEN_MPI, ranks.MPICH):
        if (ranks.number(local_size) or 0) > 1:
            daemon = _launcher(rank, local_size)
            # Open MPI's daemon may start the ranks of several jobs.
            return DistributedJob(f"mpi {identity(daemon)} {environ.get('PMIX_NAMESPACE')} {_arguments()}", daemon)
    if step and step.local_size > 1:
        return DistributedJob(f"slurm {step.name} {_arguments()}", _launcher("SLURM_PROCID", "SLURM_STEP_ID"))
    return _recognised(_launchers.after_schedulers)


def _recognised(recognisers: list[_launchers.Recogniser]) -> DistributedJob | None:
    return next(filter(None, (recognise() for recognise in recognisers)), None)


def identity(pid: int) -> str:
    """Identify a process. A pid alone may be reused, or mean another process in another container."""
    started = stat_fields(pid)[19:20]  # Another user's process may be hidden.
    return f"{os.readlink('/proc/self/ns/pid')} {pid} {started}"


def _launcher(*names: str) -> int:
    """Find the nearest ancestor that hasn't these variables as this rank has, skipping any wrapper script."""
    mine, pid = {f"{name}={os.environ[name]}" for name in names if name in os.environ}, os.getppid()
    while mine <= set(kernel_text(pid, "environ").split("\0")) and (parent := int([*stat_fields(pid), "0", "0"][1])):
        pid = parent
    return pid


def _arguments() -> list[str]:
    """Return the script's arguments, but for its rank. Tasks with others may be different jobs, as in a sweep."""
    words = sys.argv
    return [
        word
        for before, word in zip(["", *words], words, strict=False)
        if not re.fullmatch(r"-*[\w-]*rank[= ]\d+", word if "=" in word else f"{before} {word}", re.IGNORECASE)
    ]


def most_ranks(job: DistributedJob) -> int | None:
    """Return the most ranks that this machine can have, or None if that isn't known yet."""
    return job.size or (ranks.place()[1] if ranks.has_group() else ranks.number("WORLD_SIZE"))


def other_ranks(job: DistributedJob) -> set[int]:
    """Guess the other ranks' pids: the launcher's children with the same command. It misses a wrapped rank."""
    mine, tree = _command(os.getpid()), process_tree(job.launcher) if job.launcher else []
    children = {pid for pid in tree if stat_fields(pid)[1:2] == [str(job.launcher)]}
    return {pid for pid in children if _command(pid) == mine} - {os.getpid()}


def _command(pid: int) -> str:
    """Return a process's command line without its numbers, which differ between ranks."""
    return re.sub(r"\d+", "", kernel_text(pid, "cmdline"))
