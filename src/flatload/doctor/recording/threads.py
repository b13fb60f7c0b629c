"""What the kernel says that a thread is doing, and whom it waits for."""

import contextlib
import ctypes
import os
import re
import struct
from collections.abc import Iterable

from flatload.doctor.record import Wait
from flatload.memory.usage import kernel_text, stat_fields

# Parts of the names of the kernel's functions in which a thread can be asleep.
_WAITS: dict[str, Wait] = {
    "futex": "lock",
    "nanosleep": "sleep",
    "pipe_write": "pipe write",
    "pipe_read": "pipe read",
    "do_wait": "child",
    "lock_inode_wait": "file lock",
    "setlk": "file lock",
    "flock": "file lock",
}
_STATES: dict[str, Wait] = {"R": "running", "D": "disk", "T": "stopped", "t": "stopped"}
_COUNTS = struct.Struct("2q")
_GET_ROBUST_LIST = {"x86_64": 274, "aarch64": 100}
_FILE_MAPPING = re.compile(r"^(\w+)-(\w+) ..(.). \w+ \S+ \d+ +(/.*)$", re.MULTILINE)


def wait_of(pid: int, thread: int, job: Iterable[int]) -> tuple[Wait, tuple[int, ...]]:
    """Return what a thread waits for and, if that is a pipe, which of the job's pids have its other end."""
    state = kernel_text(pid, f"task/{thread}/stat").rpartition(") ")[2][:1]
    if state in _STATES:
        return _STATES[state], ()
    place = kernel_text(pid, f"task/{thread}/wchan")
    wait: Wait = next((wait for name, wait in _WAITS.items() if name in place), "other" if place else "unknown")
    arguments = [int(word, 16) for word in kernel_text(pid, f"task/{thread}/syscall").split()[1:7]]
    if wait == "lock" and len(arguments) == 6 and arguments[3]:  # futex's fourth argument is its timeout.
        return "timed lock", ()
    if wait in ("pipe write", "pipe read") and len(arguments) == 6:
        with contextlib.suppress(OSError):
            pipe = os.readlink(f"/proc/{pid}/fd/{arguments[0]}")
            mode = os.O_RDONLY if wait == "pipe write" else os.O_WRONLY
            return wait, tuple(other for other in job if _has_end(other, pipe, mode))
    return wait, ()


def _has_end(pid: int, pipe: str, mode: int) -> bool:
    with contextlib.suppress(OSError):
        for name in os.listdir(f"/proc/{pid}/fd"):
            with contextlib.suppress(OSError, IndexError):
                if os.readlink(f"/proc/{pid}/fd/{name}") == pipe:
                    flags = kernel_text(pid, f"fdinfo/{name}").partition("flags:")[2].split()[0]
                    if int(flags, 8) & os.O_ACCMODE in (mode, os.O_RDWR):
                        return True
    return False


def cpu_seconds(pid: int) -> float:
    """Return the CPU time of a process, with that of the children that it has waited for."""
    return sum(map(int, stat_fields(pid)[11:15])) / os.sysconf("SC_CLK_TCK")


def main_thread_nanoseconds(pid: int) -> int:
    """Return the CPU time of the main thread, finely enough to show one wake-up where the kernel keeps it."""
    fields = kernel_text(pid, "schedstat").split()
    return int(fields[0]) if fields else int(cpu_seconds(pid) * 1e9)


def native_pools(pid: int) -> dict[str, tuple[int, float]]:
    """Return the value for `ProcessRecord.pools`. Threads that have hardly run are left out."""
    ticks, pools = {}, dict[str, tuple[int, float]]()
    with contextlib.suppress(OSError):
        for thread in map(int, os.listdir(f"/proc/{pid}/task")):
            fields = kernel_text(pid, f"task/{thread}/stat").rpartition(") ")[2].split()
            ticks[thread] = sum(map(int, fields[11:13]))
    busy = [thread for thread, count in ticks.items() if thread != pid and count >= max(ticks.get(pid, 0) / 20, 5)]
    mappings = _FILE_MAPPING.findall(kernel_text(pid, "maps")) if busy else []
    for thread in busy:
        if (file := _started_by(pid, thread, mappings)) and not re.search(r"/(lib)?python[^/]*$", file):
            count, share = pools.get(file, (0, 0.0))
            pools[file] = count + 1, share + ticks[thread] / sum(ticks.values())
    return pools


def _started_by(pid: int, thread: int, mappings: list[tuple[str, ...]]) -> str:
    """Return the file that has a thread's first function, or "" if that can't be read.

    glibc keeps that function's address in the thread's descriptor, as the first code address after the robust list.
    """
    head, size = ctypes.c_ulong(), ctypes.c_size_t()
    with contextlib.suppress(OSError, KeyError, struct.error), open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
        ctypes.CDLL(None).syscall(_GET_ROBUST_LIST[os.uname().machine], thread, ctypes.byref(head), ctypes.byref(size))
        code = [(int(start, 16), int(stop, 16), file) for start, stop, mode, file in mappings if mode == "x"]
        words = struct.unpack("128Q", os.pread(memory.fileno(), 1024, head.value))
        return next((file for word in words for start, stop, file in code if start <= word < stop), "")
    return ""


def batch_counts(pid: int, address: int) -> tuple[int, ...] | None:
    """Read the counters that `TrainerProbe` keeps at this address."""
    with contextlib.suppress(OSError, struct.error), open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
        return _COUNTS.unpack(os.pread(memory.fileno(), _COUNTS.size, address))
    return None
