"""What joins the main process to one of its children: a channel for messages, and a lifeline."""

import contextlib
import fcntl
import os
import signal
import socket
import sys
import time
from collections.abc import Iterator, Sequence
from typing import Any

from flatload.memory.segment import Descriptor
from flatload.sharing.channel import Channel, keep_private

GRACE_SECONDS = 1.0
"""How long a worker gets to finish its batch and exit by itself."""
UNWIND_SECONDS = 0.5
_UNWIND = signal.SIGRTMIN + 9  # Programs and schedulers have their own uses for the named signals.


class Link:
    """The main process's ends. `far_ends` go to the child, which passes them to `connect`."""

    def __init__(self) -> None:
        near, far = (Descriptor(end.detach()) for end in socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET))
        watched, self.lifeline = map(Descriptor, os.pipe())
        keep_private(self.lifeline)
        self.channel = Channel(near)
        self.far_ends = far, watched

    def handed_over(self) -> None:
        for end in self.far_ends:
            end.close()

    def cut(self) -> None:
        """Kill the child, if it has connected. Unlike a pid, a lifeline can't come to mean another process."""
        self.channel.close()
        self.lifeline.close()


def connect(ends: Sequence[Descriptor]) -> Channel:
    """In the child: have the kernel kill this process when the main one closes the lifeline, or dies.

    That needs neither a thread nor the GIL, so it also ends a worker that is stuck in C code.
    """
    end, watched = ends
    fcntl.fcntl(watched.fd, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(watched.fd, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(watched.fd, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)
    with contextlib.suppress(BlockingIOError):
        os.read(watched.fd, 1)
        os._exit(0)  # It was closed before the signal was set up.
    watched.detach()
    # The main process decides what Ctrl-C means. Unlike SIG_IGN, a handler isn't passed on to programs that we run.
    signal.signal(signal.SIGINT, lambda *_: None)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.set_wakeup_fd(-1)
    return Channel(end)


@contextlib.contextmanager
def unwindable() -> Iterator[None]:
    """In a worker: let `wind_down` raise SystemExit, so that the dataset releases its locks and closes its files."""
    signal.signal(_UNWIND, lambda *_: sys.exit())
    try:
        yield
    finally:
        signal.signal(_UNWIND, signal.SIG_IGN)


def wind_down(children: Sequence[Any]) -> None:
    """End child processes whose channels have been closed, as gently as a second and a half allows."""
    for seconds, sent in ((GRACE_SECONDS, _UNWIND), (UNWIND_SECONDS, signal.SIGKILL)):
        deadline = time.monotonic() + seconds
        for child in children:
            child.join(max(deadline - time.monotonic(), 0))
        children = [child for child in children if child.exitcode is None]
        for child in children:
            with contextlib.suppress(ProcessLookupError):
                os.kill(child.pid, sent)
    for child in children:
        child.join(GRACE_SECONDS)
