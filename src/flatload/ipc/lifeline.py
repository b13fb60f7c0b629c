"""Ending a child process when its parent says so, or dies.

A lifeline is a pipe that carries no data. The kernel sends the child SIGKILL when the parent's end closes. That needs
neither a thread nor the GIL, so it also ends a child that is stuck in C code. And unlike a pid, a lifeline can't come
to mean another process.
"""

import contextlib
import fcntl
import os
import signal

from flatload.ipc.channel import close_on_fork
from flatload.memory.segment import FileDescriptor


def new_lifeline() -> tuple[FileDescriptor, FileDescriptor]:
    """Return the parent's end, and the end that the child passes to `die_with`."""
    far, near = map(FileDescriptor, os.pipe())
    close_on_fork(near)
    return near, far


def die_with(lifeline: FileDescriptor) -> None:
    """In the child: have the kernel kill this process when the parent's end closes."""
    fcntl.fcntl(lifeline.fd, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(lifeline.fd, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline.fd, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)
    with contextlib.suppress(BlockingIOError):
        os.read(lifeline.fd, 1)
        os._exit(0)  # It was closed before the signal was set up.
    lifeline.detach()
