"""How the ranks of one job agree on who builds, and pass the result on.

    first rank    binds BUILDING, builds, binds READY, answers those who waited, closes BUILDING
    during that   a rank connects to BUILDING, and waits for its answer
    afterwards    a rank connects to READY, where a thread answers

Both are abstract Unix sockets. Only one process can bind a name, the kernel frees it when that process dies, and those
who were waiting hear of it at once. Such names have no permissions, so each side checks the other's user.
"""

import contextlib
import errno
import hashlib
import os
import socket
import struct
import sys
import threading
import time
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from multiprocessing import util
from typing import Any

from flatload._errors import FlatloadError
from flatload._signals import suppress
from flatload.distributed import job as jobs
from flatload.distributed.job import DistributedJob
from flatload.ipc.channel import Channel, ChannelClosedError, close_on_fork
from flatload.memory.segment import FileDescriptor
from flatload.sharing.transfer import Parcel

_BACKLOG = 1024
_LINGER_SECONDS = 20.0
_STARTING_SECONDS = 5.0


@dataclass(frozen=True)
class BuildOutcome:
    parcel: Parcel | None = None
    failure: str | None = None
    """What happened to the builder, as the end of a sentence."""


class Rendezvous:
    def __init__(self, job: DistributedJob, name: str) -> None:
        digest = hashlib.sha256(repr((os.geteuid(), job.key, name)).encode(errors="backslashreplace")).hexdigest()
        self._job = job
        self._building_at, self._ready_at = (f"\0flatload {digest} {stage}" for stage in ("building", "ready"))
        self._building: socket.socket | None = None
        self._answered: set[int] = set()
        self._open = False
        self._parts: list[weakref.ref[Any]] = []
        self._published = 0.0

    def join(self) -> BuildOutcome | None:
        """Another rank's outcome, or None if this rank must build, and then call `publish`."""
        while True:
            if outcome := _ask(self._ready_at):
                return outcome
            if building := _listen(self._building_at):
                self._building = building
                # The builder may have finished between those two steps.
                if outcome := _ask(self._ready_at):
                    self.publish(outcome, stay=False)
                return outcome
            if connection := _connect(self._building_at):
                builder = _peer(connection)[0]
                died = f"(pid {builder}) died while building. If memory ran out, it was killed: see its own output"
                return _receive(connection) or _ask(self._ready_at) or BuildOutcome(failure=died)
            time.sleep(0.001)  # The builder has bound the address but isn't listening yet, or has just closed it.

    def publish(self, outcome: BuildOutcome, *, stay: bool = True) -> None:
        """Answer the waiting ranks now, since this process may soon exit. With `stay`, answer later ranks too."""
        assert self._building is not None
        ready = _listen(self._ready_at) if stay else None
        with self._building as building, contextlib.suppress(BlockingIOError):
            building.setblocking(False)
            while True:
                self._answer(building, outcome)
        if ready:
            self._open, self._published = True, time.monotonic()
            threading.Thread(target=self._serve, args=(ready, outcome), name="flatload-node", daemon=True).start()
            # Unlike atexit, this also runs at the end of a child of multiprocessing.
            util.Finalize(None, self._linger, exitpriority=0)

    def _serve(self, ready: socket.socket, outcome: BuildOutcome) -> None:
        """Answer late ranks, until all have the result or this rank has dropped it. Then release the memory."""
        try:
            with ready:
                ready.settimeout(1.0)
                while len(self._answered) + 1 != jobs.most_ranks(self._job) and not self._is_dropped():
                    with suppress(TimeoutError):
                        self._answer(ready, outcome)
        finally:
            self._open = False

    def serve_while_alive(self, parts: Sequence[Any]) -> None:
        """Stop serving once these parts of the result have been freed, since the number of ranks may be unknown."""
        self._parts = [weakref.ref(part) for part in parts]

    def _is_dropped(self) -> bool:
        patient = self._job.certain and time.monotonic() - self._published < _LINGER_SECONDS
        return bool(self._parts) and not patient and all(part() is None for part in self._parts)

    def _answer(self, listener: socket.socket, outcome: BuildOutcome) -> None:
        with listener.accept()[0] as connection:
            pid, user = _peer(connection)
            if user != os.geteuid():
                return
            channel = Channel(FileDescriptor(connection.detach()))
        with contextlib.closing(channel), contextlib.suppress(ChannelClosedError):
            channel.send(outcome)
        self._answered.add(pid)

    def _linger(self) -> None:
        """At a successful exit, wait briefly for ranks that are still starting. After a failure, don't wait."""
        error = sys.exception() or getattr(sys, "last_value", None)
        if error is not None and not (isinstance(error, SystemExit) and not error.code):
            return
        while self._open and (waited := time.monotonic() - self._published) < _LINGER_SECONDS:
            # Only the count shows a rank that the launcher has yet to start, or any rank if there is no launcher.
            is_hidden = waited < _STARTING_SECONDS or self._job.launcher is None
            is_one_missing = is_hidden and len(self._answered) + 1 < (self._job.size or 0)
            if not is_one_missing and not jobs.other_ranks(self._job) - self._answered:
                return
            time.sleep(0.05)


def _socket() -> socket.socket:
    end = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    end.setblocking(True)  # Overrides the program's default socket timeout.
    close_on_fork(end)
    return end


def _listen(address: str) -> socket.socket | None:
    listener = _socket()
    try:
        listener.bind(address)
    except OSError as error:
        listener.close()
        if error.errno == errno.EADDRINUSE:
            return None
        raise
    listener.listen(_BACKLOG)
    return listener


def _connect(address: str) -> socket.socket | None:
    connection = _socket()
    try:
        connection.connect(address)
    except ConnectionError:
        connection.close()
        return None
    pid, user = _peer(connection)
    if user != os.geteuid():
        connection.close()
        raise FlatloadError(
            f"Process {pid} of another user holds the address where this job's ranks meet, so its data can't be "
            f"trusted. Set FLATLOAD_JOB to a name that is this job's alone."
        )
    return connection


def _peer(connection: socket.socket) -> tuple[int, int]:
    """The other end's pid and user."""
    pid, user, _ = struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return pid, user


def _ask(address: str) -> BuildOutcome | None:
    connection = _connect(address)
    return _receive(connection) if connection else None


def _receive(connection: socket.socket) -> BuildOutcome | None:
    with (
        contextlib.closing(Channel(FileDescriptor(connection.detach()))) as channel,
        contextlib.suppress(ChannelClosedError),
    ):
        outcome: BuildOutcome = channel.receive()
        return outcome
    return None
