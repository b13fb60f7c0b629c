"""What workers and the fork server have in common: how the training process reaches them, and how they end."""

import contextlib
import math
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import wait
from typing import Any

from flatload import _signals
from flatload.ipc.channel import Channel
from flatload.ipc.lifeline import die_with, new_lifeline
from flatload.memory.segment import FileDescriptor

GRACE_SECONDS = 1.0
"""How long a worker gets to finish its batch and exit by itself."""
UNWIND_SECONDS = 0.5
_LOOK_SECONDS = 0.05
_UNWIND = signal.SIGRTMIN + 9  # Programs and schedulers have their own uses for the named signals.


class ChildProcess:
    """A process of multiprocessing's, behind the part of its interface that doesn't lose signals.

    multiprocessing's check for an exit and its finalizers swallow a handler's exception. So handlers wait while those
    run, and the inner object is freed here as soon as its process has ended. Python's fork hooks do the same, so
    whoever forks one must do that under `deferred`.
    """

    def __init__(self, context: Any, target: Callable[..., None], *arguments: Any) -> None:
        self.exitcode: int | None = None
        self._process = context.Process(target=target, args=arguments, daemon=True)
        self._process.start()
        self.pid: int = self._process.pid

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_process"), name)

    def join(self, timeout: float | None = None) -> None:
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        # Its own children may hold the sentinel open, so that only shortens the wait.
        while self.is_alive() and (left := deadline - time.monotonic()) > 0:
            if (sentinel := self._process and self._process.sentinel) is not None and wait(
                [sentinel], min(left, _LOOK_SECONDS)
            ):
                self._look(wait_for_exit=True)

    def is_alive(self) -> bool:
        self._look(wait_for_exit=False)
        return self.exitcode is None

    def _look(self, *, wait_for_exit: bool) -> None:
        with _signals.deferred():
            if process := self._process:
                process.join(GRACE_SECONDS if wait_for_exit else 0)
                if not process.is_alive():
                    self.exitcode, self._process = process.exitcode, None
            del process

    def terminate(self) -> None:
        send_signal(self, signal.SIGTERM)

    def kill(self) -> None:
        send_signal(self, signal.SIGKILL)


def send_signal(child: Any, number: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        if child.is_alive():
            os.kill(child.pid, number)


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
    _signals.in_worker = True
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
            send_signal(child, sent)
    for child in children:
        child.join(GRACE_SECONDS)
