"""Measuring the memory that processes really use.

The footprint of a process tree is its `Pss_Anon` plus the allocated size of each shared segment, once. Summed RSS
would count shared pages many times, and PSS alone misses shared memory that nobody has touched through a mapping.
"""

import contextlib
import functools
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from flatload._signals import ordinary, suppress

_FIELD = re.compile(r"^(\w+):\s+(\d+) kB$", re.MULTILINE)
_MAPPING = re.compile(r"^(\w+-\w+ .*)\n((?:[A-Z].*\n)+)", re.MULTILINE)
_SHARED_MAPPING = re.compile(r"^(\w+)-(\w+) ...s \w+ (\w+):(\w+) (\d+) +(.*)$", re.MULTILINE)
_PRIVATE = re.compile(r" ...p \w+ \w+:\w+ (.*)\n(?:.*\n)+?Private_Dirty: +(\d+).*\n(?:.*\n)*?Anonymous: +(\d+)")
_SHARED_MEMORY = ("/memfd:", "/dev/shm/", "/dev/zero", "/SYSV")
_ATTEMPTS = 3
_GONE = (FileNotFoundError, ProcessLookupError, PermissionError)


class Footprint(NamedTuple):
    anonymous: dict[int, int]
    """Each process's proportional share of anonymous memory, by pid."""
    shared: int
    file_cache: int
    """Mapped files. The kernel can drop these, so they are not part of the total."""

    @property
    def total(self) -> int:
        return sum(self.anonymous.values()) + self.shared


def exists(path: str | os.PathLike[str]) -> bool:
    """`os.path.exists` would swallow a signal handler's TimeoutError."""
    return os.access(path, os.F_OK)


@functools.cache
def shows_sharing() -> bool:
    """Whether the kernel tells which pages are shared. gVisor's calls every page private, and has no pagemap."""
    return exists("/proc/self/pagemap")


def process_tree(pid: int) -> list[int]:
    """List a process and its descendants. psutil can't where /proc lists processes that it doesn't let us read."""
    children: dict[int, list[int]] = {}
    for other in map(int, filter(str.isdigit, os.listdir("/proc"))):
        if fields := stat_fields(other):
            children.setdefault(int(fields[1]), []).append(other)
    tree = [pid] if any(pid in pids for pids in children.values()) else []
    for parent in tree:
        tree += children.pop(parent, ())
    return tree


def memory_totals(pid: int) -> dict[str, int]:
    """Return the fields of `smaps_rollup`. Before Linux 5.3, and in gVisor, they have to be added up from `smaps`."""
    if "Pss_Anon" in (totals := kernel_fields(pid, "smaps_rollup")):
        return totals
    added: Counter[str] = Counter()
    for header, body in _MAPPING.findall(kernel_text(pid, "smaps")):
        fields = _sizes(body)
        anonymous = min(fields.get("Pss", 0), fields.get("Anonymous", 0))
        rest = "Pss_Shmem" if any(name in header for name in _SHARED_MEMORY) else "Pss_File"
        added.update({**fields, "Pss_Anon": anonymous, rest: fields.get("Pss", 0) - anonymous})
    return dict(added)


def footprint(pid: int | None = None) -> Footprint:
    """Measure a process and its descendants. It costs about 7 ms per resident GiB, so never do it per batch."""
    root = pid or os.getpid()
    latest = process_tree(root)
    # A process that forks or exits meanwhile changes every other's share of the pages, so measure again.
    for _ in range(_ATTEMPTS):
        totals = {pid: memory_totals(pid) for pid in latest}
        pids, latest = latest, process_tree(root)
        if pids == latest and all(anonymous_bytes(pid) for pid in pids if totals[pid]):  # A zombie stays in the tree.
            break
    anonymous = {pid: fields["Pss_Anon"] for pid, fields in totals.items() if fields}
    shared = sum(shared_segments(pids).values())
    if not shows_sharing():
        # Each process has counted all the pages that it shares. gVisor's total for the sandbox counts them once.
        sandbox = _sizes(read_text("/proc/meminfo")).get("AnonPages", 0) - shared
        scale = min(max(sandbox, 0) / max(sum(anonymous.values()), 1), 1)
        anonymous = {pid: int(size * scale) for pid, size in anonymous.items()}
    return Footprint(anonymous, shared, sum(fields.get("Pss_File", 0) for fields in totals.values()))


def read_text(path: str) -> str:
    """Read one of the kernel's files. Return "" if its process has gone or this kernel has no such file.

    This avoids pathlib, which interns each part of a path. Many readings would make Python rebuild its table of
    interned strings, which adds megabytes to a process that shared the old table with its workers.
    """
    try:
        with open(path, errors="replace") as file:
            return file.read()
    except ordinary(OSError):
        return ""


def kernel_text(pid: int, file: str) -> str:
    return read_text(f"/proc/{pid}/{file}")


def kernel_fields(pid: int, file: str) -> dict[str, int]:
    """The sizes in /proc/PID/`file`, in bytes."""
    return _sizes(kernel_text(pid, file))


def _sizes(text: str) -> dict[str, int]:
    return {name: int(size) * 1024 for name, size in _FIELD.findall(text)}


def stat_fields(pid: int) -> list[str]:
    """Return the fields of /proc/PID/stat that follow the command's name, which may contain spaces."""
    return kernel_text(pid, "stat").rpartition(")")[2].split()


def is_stopped(pid: int) -> bool:
    """Whether a signal or a debugger has stopped a process."""
    return stat_fields(pid)[:1] in (["T"], ["t"])


def anonymous_bytes(pid: int) -> int:
    """Return a process's anonymous memory, which copy-on-write doesn't raise. gVisor gives only the whole RSS."""
    status = kernel_fields(pid, "status")
    return status.get("RssAnon", status.get("VmRSS", 0)) + status.get("VmSwap", 0)


def shared_segments(pids: Iterable[int]) -> dict[tuple[int, int], int]:
    """Return the size of each piece of shared memory that these processes hold, by device and inode.

    The allocated size needs an open descriptor, so a piece that is only mapped counts at its mapped length.
    """
    mapped: dict[tuple[int, int], int] = {}
    opened: dict[tuple[int, int], int] = {}
    for pid in pids:
        with contextlib.suppress(*_GONE):
            for link in os.scandir(f"/proc/{pid}/fd"):
                with contextlib.suppress(*_GONE):
                    if os.readlink(link).startswith(_SHARED_MEMORY):
                        stat = os.stat(link)
                        opened[stat.st_dev, stat.st_ino] = stat.st_blocks * 512
            for start, stop, major, minor, inode, name in _SHARED_MAPPING.findall(kernel_text(pid, "maps")):
                if name.startswith(_SHARED_MEMORY):
                    key = os.makedev(int(major, 16), int(minor, 16)), int(inode)
                    mapped[key] = max(mapped.get(key, 0), int(stop, 16) - int(start, 16))
    return mapped | opened


def has_copied_pages(address: int) -> bool:
    """Whether this process has written to the private mapping of a file that starts at this address."""
    smaps = kernel_text(os.getpid(), "smaps")
    found = re.search(rf"^0*{address:x}-.*?^Anonymous: +(\d+).*?^Swap: +(\d+)", smaps, re.MULTILINE | re.DOTALL)
    return found is None or found.groups() != ("0", "0")


def _whole_mappings(pid: int) -> Iterator[str]:
    """A process's smaps, a few mappings at a time. All of it is over a megabyte, which a worker's heap would keep."""
    with suppress(OSError), open(f"/proc/{pid}/smaps", errors="replace") as file:
        rest = ""
        while text := file.read(4096):
            whole, _, rest = (rest + text).rpartition("VmFlags:")
            yield whole
        yield rest


def private_bytes(pid: int) -> int:
    """What ending a process would free, apart from shared segments: the pages that it allocated or copied.

    Where the kernel doesn't show sharing, this includes all that the process inherited.
    """
    if not shows_sharing():
        return memory_totals(pid).get("Anonymous", 0)
    # A page of a segment counts as private and dirty while one process maps it. Its copies are the anonymous ones.
    found = (one for piece in _whole_mappings(pid) for one in _PRIVATE.findall(piece))
    return (
        sum(min(int(dirty), int(anonymous)) if "/memfd:" in name else int(dirty) for name, dirty, anonymous in found)
        * 1024
    )
