"""How much memory and how many cores this process may use, on its machine and in its container."""

import math
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass

import psutil

from flatload.memory.usage import exists, read_text


@dataclass(frozen=True)
class Headroom:
    limit: int
    """The lower of RAM and the cgroup's limit."""
    available: int
    """What can still be allocated, counting file cache that the kernel would drop."""


def headroom(pid: int | str = "self", root: str = "") -> Headroom:
    """Measure a process's memory limit and free memory. `root` is a prefix for /proc and /sys, for tests."""
    machine = psutil.virtual_memory()
    limit, available = machine.total, machine.available
    for folder in _cgroups("memory", pid, root):
        # memory.high doesn't kill, but a job above it is throttled to a crawl.
        caps = [_number(folder, name) for name in ("memory.max", "memory.high", "memory.limit_in_bytes")]
        stat = dict(line.split() for line in _text(folder, "memory.stat").splitlines())
        # Under v1 this is the only sign of a limit on an ancestor that the container can't see.
        caps.append(int(stat.get("hierarchical_memory_limit", 0)))
        cap = min(filter(None, caps), default=machine.total)
        if cap < machine.total:
            used = _number(folder, "memory.current") or _number(folder, "memory.usage_in_bytes")
            prefix = "total_" if "total_inactive_file" in stat else ""
            # Active file cache, such as a dataset read twice, can be dropped too. Shared memory is on neither list.
            cache = sum(int(stat.get(f"{prefix}{age}_file", 0)) for age in ("inactive", "active"))
            cache += int(stat.get("slab_reclaimable", 0))  # Such as the inodes of millions of small files.
            limit, available = min(limit, cap), min(available, max(cap - used + cache, 0))
    return Headroom(limit, min(available, limit))


def affinity() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def core_quota(root: str = "") -> int:
    """The cores' worth of time that the cgroup allows."""
    cores = sys.maxsize
    for folder in _cgroups("cpu", "self", root):
        fields = _text(folder, "cpu.max").split()
        quota, period = fields or (_text(folder, "cpu.cfs_quota_us"), _text(folder, "cpu.cfs_period_us"))
        if quota.isdigit():
            cores = min(cores, math.ceil(int(quota) / int(period)))
    return cores


def allow_more_files() -> bool:
    """Raise the soft limit on open files to the hard limit. Return False if they were equal already."""
    process = psutil.Process()
    soft, hard = process.rlimit(psutil.RLIMIT_NOFILE)
    process.rlimit(psutil.RLIMIT_NOFILE, (hard, hard))
    return soft != hard


def _cgroups(controller: str, pid: int | str, root: str) -> Iterator[str]:
    """The process's cgroup folder for a controller, and its ancestors.

    In a container the named path often doesn't exist, and the mount point itself is the container's group.
    """
    entries = [line.split(":", 2) for line in _text(f"{root}/proc/{pid}", "cgroup").splitlines()]
    mount = f"{root}/sys/fs/cgroup"
    # A hybrid host lists a v2 line too, while the controller is still on v1.
    found = [(f"{mount}/{controller}", path) for _, names, path in entries if controller in names.split(",")]
    for base, path in found or [(mount, path) for _, names, path in entries if not names]:
        parts = [base, *filter(None, path.split("/"))]
        yield from filter(exists, ("/".join(parts[:depth]) for depth in range(len(parts), 0, -1)))


def _text(folder: str, name: str) -> str:
    return read_text(f"{folder}/{name}").strip()


def _number(folder: str, name: str) -> int:
    """The number in a file, or 0 if it is missing or says "max"."""
    text = _text(folder, name)
    return int(text) if text.isdigit() else 0
