"""What workers and the fork server have in common: how the training process reaches them, and how they end."""

import contextlib
import os
import signal
import sys
import time
from collections.abc import Iterator, Sequence
from typing import Any

from flatload.ipc.channel import Channel
from flatload.ipc.lifeline import die_with, new_lifeline
from flatload.memory.segment import FileDescriptor

GRACE_SECONDS = 1.0
"""How long a worker gets to finish its batch and exit by itself."""
UNWIND_SECONDS = 0.5
_UNWIND = signal.SIGRTMIN + 9  # Programs and schedulers have their own uses for the named signals.


class ChildHandle:
    """The training process's channel and lifeline to a child. The child passes `far_ends` to `connect`."""

    process: Any

    def __init__(self) -> None:
        self.channel, channel_end = Channel.pair()
        self._lifeline, lifeline_end = new_lifeline()
        self.far_ends = [channel_end, lifeline_end]

    def close_far_ends(self) -> None:
        """Close this process's copies of the child's ends. Call it once the child has its own."""
        for end in self.far_ends:
            end.close()

    def kill(self) -> None:
        """Kill the child at once, or as soon as it connects."""
        self.channel.close()
        self._lifeline.close()


def connect(ends: Sequence[FileDescriptor]) -> Channel:
    """In the child: arrange to die with the training process, and return the channel to it."""
    die_with(ends[1])
    # The training process decides what Ctrl-C means. Unlike SIG_IGN, a handler isn't passed on to programs that we run.
    signal.signal(signal.SIGINT, lambda *_: None)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.set_wakeup_fd(-1)
    return Channel(ends[0])


@contextlib.contextmanager
def unwindable() -> Iterator[None]:
    """In a worker: let `wind_down` raise SystemExit, so that the dataset releases its locks and closes its files."""
    signal.signal(_UNWIND, lambda *_: sys.exit())
    try:
        yield
    finally:
        signal.signal(_UNWIND, signal.SIG_IGN)


def wind_down(children: Sequence[Any]) -> None:
    """End child processes whose channels have been closed: wait, then raise SystemExit in them, then kill them."""
    for seconds, sent in ((GRACE_SECONDS, _UNWIND), (UNWIND_SECONDS, signal.SIGKILL)):
        deadline = time.monotonic() + seconds
        for child in children:
            child.join(max(deadline - time.monotonic(), 0))
        children = [child for child in children if child.is_alive()]
        for child in children:
            with contextlib.suppress(ProcessLookupError):
                os.kill(child.pid, sent)
    for child in children:
        child.join(GRACE_SECONDS)
