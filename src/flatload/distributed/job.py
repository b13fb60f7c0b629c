"""Recognising the job that this process is a rank of, from how it was launched. docs/ranks.md has the rules."""

import contextlib
import multiprocessing
import os
import re
import sys
from dataclasses import dataclass

import psutil
import torch.distributed as dist

from flatload import _torch
from flatload.memory.usage import stat_fields

_LIGHTNING = ("lightning", "pytorch_lightning", "lightning_fabric")


@dataclass(frozen=True)
class DistributedJob:
    key: str
    """An id that is the same in all of the job's ranks on this machine, and in no other process."""
    launcher: int | None = None
    """The pid of the ranks' parent, if that process waits for them all."""
    certain: bool = True
    """False if this process may turn out to be the only rank."""


def current() -> DistributedJob | None:
    """Return this process's job, or None if no other process can be a rank of it."""
    environ = os.environ
    if named := environ.get("FLATLOAD_JOB"):
        return DistributedJob(f"named {named}")
    if launched := _torch.launched_as():
        index, number = launched
        parent = multiprocessing.parent_process()
        assert parent is not None and parent.pid is not None
        # The processes of one launch have consecutive numbers, unless threads start them.
        first = None if environ.get("TORCH_MP_PARALLEL_START", "0") == "1" else number - index
        return DistributedJob(f"processes {_identity(parent.pid)} {first}", os.getppid())
    if "TORCHELASTIC_RUN_ID" in environ:
        agent = _agent()
        return DistributedJob(f"torchrun {_identity(agent)} {environ.get('TORCHELASTIC_RESTART_COUNT')}", agent)
    if any(name in sys.modules for name in _LIGHTNING):
        # Under "ddp" the process that the user started becomes rank 0, and runs its script again for each other rank.
        if environ.get("LOCAL_RANK", "0") != "0" and "NODE_RANK" in environ and _parent_runs_this_script():
            return DistributedJob(f"lightning {_identity(os.getppid())}")
        return DistributedJob(f"lightning {_identity(os.getpid())}", certain=False)
    return None


def _identity(pid: int) -> str:
    """Identify a process. A pid alone may be reused, or mean another process in another container."""
    started = stat_fields(pid)[19]
    return f"{os.readlink('/proc/self/ns/pid')} {pid} {started}"


def _agent() -> int:
    """Find torchrun's agent: the nearest ancestor without this rank's variables, skipping any wrapper script."""
    names = ("TORCHELASTIC_RUN_ID", "LOCAL_RANK")
    mine = [os.environ.get(name) for name in names]
    for ancestor in psutil.Process().parents():
        with contextlib.suppress(psutil.AccessDenied):
            if list(map(ancestor.environ().get, names)) == mine:
                continue
        return ancestor.pid
    return os.getppid()


def _parent_runs_this_script() -> bool:
    """Whether the parent runs this script with the same arguments, allowing for those that Hydra appends."""
    spec = getattr(sys.modules["__main__"], "__spec__", None)
    names = {os.path.basename(sys.argv[0]), spec and spec.name.removesuffix(".__main__")}
    with contextlib.suppress(psutil.Error):
        words = psutil.Process(os.getppid()).cmdline()
        for position, word in enumerate(words, 1):
            if os.path.basename(word) in names:
                return words[position:] == sys.argv[1:][: len(words) - position]
    return False


def most_ranks() -> int | None:
    """Return the most ranks that this machine can have, or None if that isn't known yet."""
    if dist.is_available() and dist.is_initialized() and "LOCAL_WORLD_SIZE" not in os.environ:
        return dist.get_world_size()
    size = os.environ.get("LOCAL_WORLD_SIZE", os.environ.get("WORLD_SIZE", ""))
    return int(size) if size.isdigit() else None


def other_ranks(job: DistributedJob) -> set[int]:
    """Guess the other ranks' pids: the launcher's children with the same command. It misses a wrapped rank."""
    ranks, mine = set(), _command(psutil.Process())
    with contextlib.suppress(psutil.Error):
        for child in psutil.Process(job.launcher).children() if job.launcher else ():
            with contextlib.suppress(psutil.Error):
                if _command(child) == mine:
                    ranks.add(child.pid)
    return ranks - {os.getpid()}


def _command(process: psutil.Process) -> str:
    """Return a process's command line without its numbers, which differ between ranks."""
    return re.sub(r"\d+", "", " ".join(process.cmdline()))
