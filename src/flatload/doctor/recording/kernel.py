"""What the recorder reads in /proc, beyond the footprint."""

import contextlib
import os
import re
from dataclasses import dataclass
from pathlib import Path

import psutil

from flatload.doctor.record import ProcessUsage
from flatload.memory.usage import anonymous_bytes, kernel_fields, kernel_text, memory_totals, private_bytes, stat_fields

_FORKED_WITHOUT_EXEC = 0x40
_LARGE = 64 << 20
_GENERATED_CODE = re.compile(r"^(\w+)-(\w+) ..xp \w+ 00:00 0 *$", re.MULTILINE)
_SHARED_MAPPING = re.compile(r"^(\w+)-(\w+) ...s \w+ \S+ \d+ +(?:/memfd:|/dev/shm/)", re.MULTILINE)
_EXTENSION = re.compile(r"-packages/([^/.\n]+)[^\n]*\.so|/(libhdf5|libnetcdf|libgdal|libavcodec)[^/\n]*$", re.MULTILINE)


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


def libraries(maps: str) -> tuple[str, ...]:
    """The packages and system libraries whose native code is mapped."""
    return tuple(sorted({package or library for package, library in _EXTENSION.findall(maps)}))


def open_files(pid: int) -> tuple[int, int]:
    """Return a process's number of open files, and its limit."""
    with contextlib.suppress(OSError, psutil.Error):
        return len(os.listdir(f"/proc/{pid}/fd")), psutil.Process(pid).rlimit(psutil.RLIMIT_NOFILE)[0]
    return 0, 0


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
