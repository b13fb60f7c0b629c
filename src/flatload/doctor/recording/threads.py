"""What the kernel says that a thread is doing, and whom it waits for."""

import contextlib
import os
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
_COUNTS = struct.Struct("3q")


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


def batch_counts(pid: int, address: int) -> tuple[int, ...] | None:
    """Read the counters that `TrainerProbe` keeps at this address."""
    with contextlib.suppress(OSError, struct.error), open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
        return _COUNTS.unpack(os.pread(memory.fileno(), _COUNTS.size, address))
    return None
