"""What the recorder reads in /proc, beyond the footprint."""

import contextlib
import fcntl
import os
import re
import struct
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import psutil

from flatload.doctor.record import ProcessUsage
from flatload.memory.limits import core_quota
from flatload.memory.usage import anonymous_bytes, kernel_fields, kernel_text, memory_totals, private_bytes, stat_fields

CACHE_FILE = "/memfd:flatload-cache"

_FORKED_WITHOUT_EXEC = 0x40
_LARGE = 64 << 20
_DESCRIPTOR_KINDS = {
    "/dev/shm/torch_": "tensors in shared memory",
    "/dev/shm/": "pieces of shared memory",
    "/memfd:": "pieces of shared memory",
    "socket:": "sockets",
    "pipe:": "pipes",
    "/": "files",
    "": "other descriptors",
}
# `struct pidfd_info` as of Linux 6.15, of which we use the mask and the exit code.
_PIDFD_INFO = struct.Struct("Q52xi")
_PIDFD_GET_INFO, _PIDFD_INFO_EXIT = 0xC040FF0B, 1 << 3
_GENERATED_CODE = re.compile(r"^(\w+)-(\w+) ..xp \w+ 00:00 0 *$", re.MULTILINE)
_SHARED_MAPPING = re.compile(r"^(\w+)-(\w+) ...s \w+ \S+ \d+ +(?:/memfd:|/dev/shm/)", re.MULTILINE)


@dataclass(frozen=True)
class ProcessIdentity:
    parent: int
    started: int
    """The start time in clock ticks. Together with the pid, it identifies the process."""
    forked: bool


def identify(pid: int) -> ProcessIdentity | None:
    """Return a process's identity, or None if it has ended or is a zombie."""
    fields = stat_fields(pid)
    if not fields or fields[0] in "ZX":
        return None
    parent, flags = int(fields[1]), int(fields[6])
    # gVisor gives no flags.
    forked = flags & _FORKED_WITHOUT_EXEC if flags else kernel_text(pid, "cmdline") == kernel_text(parent, "cmdline")
    return ProcessIdentity(parent, int(fields[19]), bool(forked))


def is_running(pid: int, known: ProcessIdentity) -> bool:
    current = identify(pid)
    return current is not None and current.started == known.started


def is_spawned(pid: int) -> bool:
    """Whether multiprocessing started this process with the spawn method."""
    return "--multiprocessing-fork" in kernel_text(pid, "cmdline").split("\0")


def read_usage(pid: int, *, forked: bool) -> tuple[ProcessUsage, dict[str, int], str]:
    """Return a process's memory use, the kernel's fields that it came from, and the text of its `maps`."""
    fields, maps = memory_totals(pid) or kernel_fields(pid, "status"), kernel_text(pid, "maps")
    anonymous = fields["Anonymous"] if "Anonymous" in fields else anonymous_bytes(pid)
    dirty, mapped = fields.get("Private_Dirty", 0), fields.get("Pss_Shmem", 0)
    # Pages of shared memory, and freshly written files, count as private and dirty until a second process maps them.
    doubtful = forked and min(dirty * 2, mapped + fields.get("Pss_File", 0)) > _LARGE
    usage = ProcessUsage(
        anonymous=anonymous,
        proportional=fields.get("Pss_Anon", anonymous),
        private=private_bytes(pid) if doubtful else max(dirty - mapped, 0),
        code=_length(_GENERATED_CODE, maps),
        mapped=_length(_SHARED_MAPPING, maps),
    )
    return usage, fields, maps


def _length(pattern: re.Pattern[str], maps: str) -> int:
    return sum(int(stop, 16) - int(start, 16) for start, stop in pattern.findall(maps))


def open_files(pid: int) -> tuple[int, int]:
    """Return a process's number of open files, and its limit."""
    with contextlib.suppress(OSError, psutil.Error):
        count = os.stat(f"/proc/{pid}/fd").st_size or len(os.listdir(f"/proc/{pid}/fd"))  # Linux 6.2 added the first.
        return count, psutil.Process(pid).rlimit(psutil.RLIMIT_NOFILE)[0]
    return 0, 0


def _descriptors(pid: int) -> dict[str, str]:
    """Return what each of a process's descriptors refers to, by the descriptor's path in /proc."""
    targets = {}
    with contextlib.suppress(OSError), os.scandir(f"/proc/{pid}/fd") as links:
        for link in links:
            with contextlib.suppress(OSError):
                targets[link.path] = os.readlink(link)
    return targets


def open_files_by_kind(pid: int) -> tuple[tuple[str, int], ...]:
    targets = _descriptors(pid).values()
    kinds = {one: next(kind for start, kind in _DESCRIPTOR_KINDS.items() if one.startswith(start)) for one in targets}
    example = "".join([f" such as {one[:200]}" for one, kind in kinds.items() if kind == "files"][-1:])
    return tuple(Counter(kinds[one] + example * (kinds[one] == "files") for one in targets).most_common())


def cache_bytes(pids: Iterable[int]) -> int:
    """Return the shared memory that flatload's caches take in these processes."""
    sizes = {}
    for pid in pids:
        for path, target in _descriptors(pid).items():
            if target.startswith(CACHE_FILE):
                with contextlib.suppress(OSError):
                    stat = os.stat(path)
                    sizes[stat.st_ino] = stat.st_blocks * 512
    return sum(sizes.values())


class ExitWatch:
    """Learns how a process ended, though it isn't our child. Before Linux 6.15 only its zombie tells that."""

    def __init__(self, pid: int, identity: ProcessIdentity) -> None:
        self._pid, self._started = pid, identity.started
        self._handle: int | None = None
        with contextlib.suppress(OSError, AttributeError):  # conda's Python is built without this function.
            self._handle = os.pidfd_open(pid)

    def status(self) -> int | None:
        """Return the ended process's exit status or minus its signal, or None if that can't be seen."""
        fields = stat_fields(self._pid)
        with contextlib.suppress(OSError, ValueError):
            if len(fields) > 49 and fields[0] == "Z" and int(fields[19]) == self._started:
                return os.waitstatus_to_exitcode(int(fields[49]))
            if self._handle is not None:
                answer = fcntl.ioctl(self._handle, _PIDFD_GET_INFO, _PIDFD_INFO.pack(_PIDFD_INFO_EXIT, 0))
                known, code = _PIDFD_INFO.unpack(answer)
                return os.waitstatus_to_exitcode(code) if known & _PIDFD_INFO_EXIT else None
        return None

    def close(self) -> None:
        if self._handle is not None:
            os.close(self._handle)


def allowed_cores(pids: Iterable[int]) -> int:
    """Return the number of cores that these processes may use between them."""
    cores: set[int] = set()
    for pid in pids:
        with contextlib.suppress(OSError):
            cores |= os.sched_getaffinity(pid)
    return max(min(len(cores), core_quota()), 1)


def shm_space(pid: int) -> tuple[int, int]:
    """The used and total bytes of /dev/shm, as that process sees it."""
    with contextlib.suppress(OSError):
        space = os.statvfs(f"/proc/{pid}/root/dev/shm")
        return (space.f_blocks - space.f_bavail) * space.f_frsize, space.f_blocks * space.f_frsize
    return 0, 0


def oom_kills() -> int:
    with contextlib.suppress(OSError):
        if match := re.search(r"^oom_kill (\d+)", Path("/proc/vmstat").read_text(), re.MULTILINE):
            return int(match[1])
    return 0
